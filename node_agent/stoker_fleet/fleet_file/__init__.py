"""Reads, checks and writes the fleet file. `stoker_fleet.config` has its types."""

from stoker_fleet.fleet_file.files import load_fleet

__all__ = ["load_fleet"]  # a running agent of an earlier release calls it by this name, before it upgrades to this code
