"""The life of a node agent."""

import asyncio
import os
import signal
import sys

from stoker_agent.api import control_app
from stoker_agent.node import Node
from stoker_agent.placement import node_directory, state_root
from stoker_agent.store import open_store
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.client import fleet_session
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port
from stoker_fleet.fleet_file import read_token


async def run_agent(fleet: FleetConfig, entry: NodeEntry, *, stop_with_stdin: bool = False) -> None:
    """Returns once the node is stopped, by its API or by SIGINT.

    SIGTERM is left to end the process as a crash would: the workers go on, and the next agent adopts them.
    """
    token = read_token(fleet)
    directory = node_directory(state_root(fleet), entry.id)
    loop = asyncio.get_running_loop()
    with open_store(directory) as store, listen(*host_and_port(entry.url)) as listener:
        async with fleet_session(token) as session:
            node = Node(fleet, entry, directory, store, token, session)
            store.journal(entry.id, f"agent started as process {os.getpid()}")
            loop.add_signal_handler(signal.SIGINT, node.stop_wanted.set)
            if stop_with_stdin:

                def on_end_of_input() -> None:
                    loop.remove_reader(sys.stdin)
                    node.stop_wanted.set()

                loop.add_reader(sys.stdin, on_end_of_input)
            async with serving(control_app(node, token), listener, grace_s=0.1):
                await node.run()
