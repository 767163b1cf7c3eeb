"""Reads, checks and writes the fleet file. `stoker_fleet.config` has its types."""
