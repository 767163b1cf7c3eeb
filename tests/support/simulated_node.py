"""One node of a simulated fleet in a process of its own, so that a signal reaches only its agent: FILE NODE."""

import asyncio
import sys
from pathlib import Path

from stoker_agent.agent import serve_node, stop_on_interrupt
from stoker_agent.incidents import deputy
from stoker_agent.placement import node_directory, state_root
from stoker_agent.simulation.costs import GPU_TYPES
from stoker_agent.simulation.fabric import Fabric
from stoker_agent.simulation.machine import SimulatedMachine
from stoker_core.launch import configure_logging
from stoker_fleet.fleet_file.files import load_fleet


async def main(file, node_id):
    fleet = load_fleet(Path(file))
    entry, directory = next(n for n in fleet.nodes if n.id == node_id), node_directory(state_root(fleet), node_id)
    machine = SimulatedMachine(node_id, directory, GPU_TYPES["h100"], Fabric(fleet.simulation.slowdown), [])
    await serve_node(fleet, entry, machine.attach, stop_on_interrupt(False))


if __name__ == "__main__":
    configure_logging()
    deputy.LEADERLESS_S = 3.0  # so that a test need not wait long for that incident
    asyncio.run(main(*sys.argv[1:]))
