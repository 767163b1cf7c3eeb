"""The life of a node agent."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web

from stoker_agent.access import check_bound_address, check_own_token
from stoker_agent.accounts.desk import AccountDesk
from stoker_agent.api import control_app
from stoker_agent.cache.control import CacheControl
from stoker_agent.checkup import Checkup
from stoker_agent.draft_control import DraftControl
from stoker_agent.duty import DutyFactory, Post
from stoker_agent.gpu_guard import GpuGuard
from stoker_agent.host.machine import Hooks, Machine
from stoker_agent.host.real_machine import RealMachine
from stoker_agent.incidents.watch import IncidentWatch
from stoker_agent.lead.ledger import open_ledger
from stoker_agent.lead.office import Office
from stoker_agent.lead.routes import refusing_routes
from stoker_agent.lead.seat import seated
from stoker_agent.logs.shelf import LogShelf
from stoker_agent.models.peers import peers_of
from stoker_agent.models.store import DiskModelStore
from stoker_agent.node import Node
from stoker_agent.placement import node_directory, state_root
from stoker_agent.queue.duty import QueueDuty
from stoker_agent.recorder.recorder import Recorder
from stoker_agent.request_desk import RequestDesk
from stoker_agent.split_control import SplitControl
from stoker_agent.store import open_store
from stoker_agent.token_desk import TokenDesk
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port
from stoker_fleet.fleet_file.files import read_token
from stoker_fleet.session import fleet_session

Work = Callable[[], Coroutine[None, None, None]]

_DUTIES: tuple[DutyFactory, ...] = (
    RequestDesk,
    LogShelf,
    GpuGuard,
    IncidentWatch,
    Recorder,
    Checkup,
    DraftControl,
    SplitControl,
)
_LEADS_DUTIES: tuple[DutyFactory, ...] = (AccountDesk, QueueDuty)


async def run_agent(
    fleet: FleetConfig, entry: NodeEntry, *, stop_with_stdin: bool = False, more_duties: tuple[DutyFactory, ...] = ()
) -> None:
    """Returns once the node is stopped, by its API or by SIGINT.

    SIGTERM is left to end the process as a crash would: the workers go on, and the next agent adopts them.
    """

    def machine_for(hooks: Hooks) -> Machine:
        root, peers = state_root(fleet) / "models", peers_of(fleet, entry)
        return RealMachine(DiskModelStore(root, entry.id, hooks.on_change, journal=hooks.journal, peers=peers))

    await serve_node(fleet, entry, machine_for, stop_on_interrupt(stop_with_stdin), more_duties)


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
    fleet: FleetConfig,
    entry: NodeEntry,
    machine_for: Callable[[Hooks], Machine],
    stop: asyncio.Event,
    more_duties: tuple[DutyFactory, ...] = (),
) -> None:
    """One whole agent. Its API sets `stop` too, so each needs its own."""
    token = read_token(fleet)
    check_own_token(fleet, token)
    directory = node_directory(state_root(fleet), entry.id)
    with open_store(directory) as store, listen(*host_and_port(entry.url)) as listener:
        check_bound_address(fleet, entry.id, listener.getsockname()[0])
        async with fleet_session(token, fleet.tls) as session:
            node = Node(fleet, entry, directory, store, token, session, machine_for, stop)
            cache = CacheControl(fleet, entry, node, session)
            cache.check_room_to_start()
            store.journal(entry.id, f"agent started as process {os.getpid()}")
            post = Post(fleet, node, directory, FleetClient(fleet, session), session)
            duties = [duty_at(post) for duty_at in (*_DUTIES, *more_duties)]
            duties += [Office(post, _LEADS_DUTIES)] if fleet.store else [duty_at(post) for duty_at in _LEADS_DUTIES]
            duties.append(tokens := TokenDesk(post))
            with _named_lead(post) as (leading, routes):
                app = control_app(node, cache, token, tokens)
                app.add_routes([*routes, *(route for duty in duties for route in duty.routes())])
                async with serving(app, listener, grace_s=0.1, tls=fleet.tls):
                    work = [cache.keep_budgets, cache.keep_resizing, *(duty.run for duty in duties), *leading]
                    await node.run(partial(_run_together, work))


async def _run_together(duties: list[Work]) -> None:
    async with asyncio.TaskGroup() as tasks:
        for duty in duties:
            tasks.create_task(duty())


@contextmanager
def _named_lead(post: Post) -> Iterator[tuple[list[Work], list[web.RouteDef]]]:
    """The work and routes of the lead that the fleet file names. With a `store`, the `Office` has them."""
    if post.fleet.store:
        yield [], []
        return
    post.node.store.note_sqlite_lead(post.fleet.lead)
    if not post.leads:
        yield [], refusing_routes(f"by its own fleet file, {post.node.id} is not the lead: {post.fleet.lead} is")
    else:
        with seated(post, partial(open_ledger, post.directory)) as (lead, routes):
            yield [post.client.follow, *([lead.run] if lead else [])], routes
