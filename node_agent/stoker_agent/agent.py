"""The life of a node agent."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from aiohttp import web

from stoker_agent.accounts.desk import AccountDesk
from stoker_agent.api import control_app
from stoker_agent.cache.control import CacheControl
from stoker_agent.checkup import Checkup
from stoker_agent.draft_control import DraftControl
from stoker_agent.duty import DutyFactory, Post
from stoker_agent.gpu_guard import GpuGuard
from stoker_agent.incidents.watch import IncidentWatch
from stoker_agent.lead.lead import Lead
from stoker_agent.lead.ledger import open_ledger
from stoker_agent.lead.routes import lead_routes, refusing_routes
from stoker_agent.logs import LogShelf
from stoker_agent.machine import Hooks, Machine
from stoker_agent.models.store import DiskModelStore
from stoker_agent.node import Node
from stoker_agent.placement import node_directory, state_root
from stoker_agent.queue.duty import QueueDuty
from stoker_agent.real_machine import RealMachine
from stoker_agent.recorder.recorder import Recorder
from stoker_agent.request_desk import RequestDesk
from stoker_agent.store import open_store
from stoker_core.auth import is_readonly
from stoker_core.errors import StokerError
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.client import FleetClient, fleet_session
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port
from stoker_fleet.fleet_file import read_token
from stoker_fleet.operation import AutopilotMode, LeadStatus

_DUTIES: tuple[DutyFactory, ...] = (
    RequestDesk,
    LogShelf,
    GpuGuard,
    IncidentWatch,
    Recorder,
    Checkup,
    AccountDesk,
    QueueDuty,
    DraftControl,
)


async def run_agent(fleet: FleetConfig, entry: NodeEntry, *, stop_with_stdin: bool = False) -> None:
    """Returns once the node is stopped, by its API or by SIGINT.

    SIGTERM is left to end the process as a crash would: the workers go on, and the next agent adopts them.
    """

    def machine_for(hooks: Hooks) -> Machine:
        root = state_root(fleet) / "models"
        return RealMachine(DiskModelStore(root, entry.id, hooks.on_change, journal=hooks.journal))

    await serve_node(fleet, entry, machine_for, stop_on_interrupt(stop_with_stdin))


def stop_on_interrupt(stop_with_stdin: bool) -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_end_of_input() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_signal_handler(signal.SIGINT, stop.set)
    if stop_with_stdin:
        loop.add_reader(sys.stdin, on_end_of_input)
    return stop


async def serve_node(
    fleet: FleetConfig, entry: NodeEntry, machine_for: Callable[[Hooks], Machine], stop: asyncio.Event
) -> None:
    """One whole agent. Its API sets `stop` too, so each needs its own."""
    token = read_token(fleet)
    if is_readonly(token):
        raise StokerError(f"{fleet.token_file} holds a read-only token, and an agent needs the fleet's own")
    directory = node_directory(state_root(fleet), entry.id)
    with open_store(directory) as store, listen(*host_and_port(entry.url)) as listener:
        async with fleet_session(token) as session:
            node = Node(fleet, entry, directory, store, token, session, machine_for, stop)
            cache = CacheControl(fleet, entry, node, session)
            cache.check_room_to_start()
            store.journal(entry.id, f"agent started as process {os.getpid()}")
            post = Post(fleet, node, directory, FleetClient(fleet, session), session)
            duties = [duty_at(post) for duty_at in _DUTIES]
            with _leading(node, post.client, directory) as (lead, routes):
                app = control_app(node, cache, token)
                app.add_routes([*routes, *(route for duty in duties for route in duty.routes())])
                async with serving(app, listener, grace_s=0.1):
                    work = [cache.keep_budgets, cache.keep_resizing, *(duty.run for duty in duties)]
                    if post.leads:
                        work += [post.client.follow, *([lead.run] if lead else [])]
                    await node.run(partial(_run_together, work))


async def _run_together(duties: list[Callable[[], Coroutine[None, None, None]]]) -> None:
    async with asyncio.TaskGroup() as tasks:
        for duty in duties:
            tasks.create_task(duty())


@contextmanager
def _leading(node: Node, client: FleetClient, directory: Path) -> Iterator[tuple[Lead | None, list[web.RouteDef]]]:
    """Records that cannot be read cost the fleet its operations, and not this node its workers."""
    lead, refusal = None, f"by its own fleet file, {node.id} is not the lead: {client.config.lead} is"
    with ExitStack() as stack:
        if node.id == client.config.lead:
            try:
                lead = Lead(client, stack.enter_context(open_ledger(directory)), node.announce, node.store.journal)
                node.lead_status = lead.status
            except StokerError as error:
                refusal = f"{node.id} runs no operations: {error}"
                status = LeadStatus(AutopilotMode.OFF, [], [], str(error))
                node.lead_status = lambda: status
                node.store.journal(node.id, refusal)
        yield lead, lead_routes(lead) if lead else refusing_routes(refusal)
