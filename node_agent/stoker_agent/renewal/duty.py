"""Drains what a change ends, and then starts the agent anew in the same process. The next agent adopts the rest.

Once asked, it needs no client. What it drained is on disk, so the next agent opens that again even after a crash.
"""

import asyncio
import dataclasses
import logging
import os
import secrets
import sys
import threading
import time
from contextlib import suppress

import msgspec
import psutil
from aiohttp import web
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.placement import has_groups
from stoker_agent.renewal.difference import check_reachable, entry_of, plan_node
from stoker_agent.renewal.own_file import OwnFile, check_can_start, check_installed_code
from stoker_core.errors import StokerError
from stoker_core.protocol import Availability
from stoker_fleet import renewal as wire
from stoker_fleet.config import GATEWAY_ID
from stoker_fleet.event import by
from stoker_fleet.file_stamp import digest_of_file
from stoker_fleet.gateway_notice import GatewayNotice, read_notice, save_notice
from stoker_fleet.renewal import GatewayDrain, NodePlan, Progress, Renewal
from stoker_fleet.saved import read_saved, save
from stoker_fleet.state import State

log = logging.getLogger(__name__)

_HOLDS_VERSION = 1
_POLL_S = 0.1
_LAST_ANSWER_S = 0.1  # for the call that asked to get its answer


class _Holds(msgspec.Struct, frozen=True):
    """What a renewal drained."""

    workers: dict[str, Availability]  # as each was before
    gateway: bool
    version: int = _HOLDS_VERSION


def reap_inherited_children() -> None:
    """After an exec, workers are still this process's children, and would stay as zombies when they end."""

    def reap(pid: int) -> None:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)

    for child in psutil.Process().children():
        threading.Thread(target=reap, args=(child.pid,), daemon=True).start()


class RenewalDuty:
    def __init__(self, file: OwnFile, post: Post) -> None:
        self._file, self._post, self._node = file, post, post.node
        self._node.fleet_file = file.stamp
        self._holds_file = post.directory / "renewal.json"
        self._progress = Progress(secrets.token_hex(8))
        self._asked: asyncio.Queue[tuple[Renewal, NodePlan]] = asyncio.Queue(maxsize=1)
        self._busy = True  # until the last agent's holds are lifted
        try:
            self._tell_gateway(self._gateway_drained())
        except StokerError as error:
            log.warning("%s", error)

    def routes(self) -> list[web.RouteDef]:
        return [
            endpoint(wire.PLAN_PATH, Renewal, self._plan),
            endpoint(wire.START_PATH, Renewal, self._start),
            endpoint(wire.PROGRESS_PATH, None, self._report),
            endpoint(wire.GATEWAY_DRAIN_PATH, GatewayDrain, self._drain_gateway),
        ]

    async def run(self) -> None:
        while True:
            self._lift_holds()
            self._busy = False
            try:
                await self._renew(*await self._asked.get())
            except (StokerError, OSError) as error:
                self._progress = replace(self._progress, error=str(error))
                self._node.store.journal(self._node.id, f"nothing was changed: {error}")

    async def _report(self, _: None) -> Progress:
        return self._progress

    async def _plan(self, renewal: Renewal) -> NodePlan:
        node, old = self._node, self._post.fleet
        if renewal.text is None:
            self._file.check_unedited()
            urls, workers = {each.id: each.url for each in old.nodes}, [] if renewal.keep_workers else [*node.workers]
            return NodePlan(node.id, True, urls, restarts=workers, ends_gateway=node.gateway is not None)
        new = self._file.load(renewal.text)
        check_reachable(old, new, node.id)
        await asyncio.to_thread(check_can_start, old, new, node.id)
        entry = entry_of(new, node.id)
        gpu_order = await asyncio.to_thread(node.machine.gpu_order) if entry and has_groups(new, entry) else ()
        plan = plan_node(old, new, node.id, node.store.workers, gpu_order)
        return replace(plan, needed=renewal.text != self._file.text)

    async def _start(self, renewal: Renewal) -> Progress:
        plan = await self._plan(renewal)
        if self._busy:
            raise StokerError(f"{self._node.id} is in the middle of another change, or of starting")
        self._busy, self._progress = True, replace(self._progress, error=None)
        self._asked.put_nowait((renewal, plan))
        return self._progress

    async def _drain_gateway(self, order: GatewayDrain) -> object:
        if self._node.gateway is None:
            raise StokerError(f"{self._node.id} has no gateway")
        if self._busy:
            raise StokerError(f"{self._node.id} is in the middle of another change, or of starting")
        self._tell_gateway(order.drained)
        what = "drain" if order.drained else "resume"
        self._node.store.journal(GATEWAY_ID, f"{what} asked for{by(order.actor)}", order.actor)
        return {}

    async def _renew(self, renewal: Renewal, plan: NodePlan) -> None:
        node = self._node
        await asyncio.sleep(_LAST_ANSWER_S)
        if renewal.text is None:
            await check_installed_code(self._file.path)
            what = "upgrade"
        else:
            what = f"{'removal by' if plan.leaves else 'apply of'} fleet file {digest_of_file(renewal.text)}"
        changes = f": {'; '.join(plan.changes)}"[:1000] if plan.changes else ""
        node.store.journal(node.id, f"{what} asked for{by(renewal.actor)}{changes}", renewal.actor)
        await self._drain(renewal, plan)
        if renewal.text is not None:
            self._file.replace(renewal.text)
        if plan.leaves:
            node.is_removed = True
            node.stop_wanted.set()
            await asyncio.Event().wait()
        arguments = sys.orig_argv[1:]
        if not any(argument.partition("=")[0] == "--node" for argument in arguments):
            arguments.append(f"--node={node.id}")  # it may have been the old file's only node
        async with node.standing_aside():
            if renewal.text is None:
                self._disown({*plan.restarts, GATEWAY_ID})
            os.execv(sys.executable, [sys.executable, *arguments])

    def _disown(self, names: set[str]) -> None:
        """The next agent replaces a survivor whose settings it does not know."""
        for record in self._node.store.processes().values():
            if record.name.partition("+")[0] in names:
                self._node.store.save_process(dataclasses.replace(record, settings=""))

    async def _drain(self, renewal: Renewal, plan: NodePlan) -> None:
        node, store, ending = self._node, self._node.store, {*plan.restarts, *plan.stops}
        view = await self._post.client.refresh()
        workers = [worker for each in view.nodes for worker in each.workers]
        # A model's last workers have nowhere to send their streams. Those pause, and go on in the new processes.
        covered = {worker.model for worker in workers if worker.state is State.READY and worker.id not in ending}
        drained = [worker.id for worker in workers if worker.id in ending and worker.model in covered]
        others = [each.status.gateway for each in view.nodes if each.status and each.id != node.id]
        balanced = plan.ends_gateway and any(gateway and gateway.state is State.READY for gateway in others)
        holds = _Holds({each: store.availability(each) for each in drained}, balanced and not self._gateway_drained())
        save(self._holds_file, msgspec.json.encode(holds))
        for worker_id in drained:
            store.set_availability(worker_id, Availability.DRAINING)
        if holds.gateway:
            self._tell_gateway(drained=True)
            await asyncio.sleep(renewal.settle_s)
        deadline_s = time.monotonic() + renewal.drain_s
        while busy := await self._still_busy(drained, plan.ends_gateway):
            if time.monotonic() > deadline_s:
                if renewal.force:
                    return
                remedy = "give a longer --drain-timeout, or --force to cut them"
                raise StokerError(f"{', '.join(busy)} still had requests after {renewal.drain_s:g} s; {remedy}")
            await asyncio.sleep(_POLL_S)

    async def _still_busy(self, drained: list[str], with_gateway: bool) -> list[str]:
        node = self._node
        await node.poll()
        states = {each: worker.status().state for each, worker in node.workers.items() if each in drained}
        busy = [each for each, state in states.items() if state in (State.READY, State.DRAINING)]
        report = node.gateway.status().report if with_gateway and node.gateway else None
        return [*busy, "the gateway"] if report and report.active + report.waiting else busy

    def _lift_holds(self) -> None:
        try:
            if holds := read_saved(self._holds_file, _Holds, _HOLDS_VERSION):
                for worker_id in holds.workers.keys() & self._node.workers.keys():
                    self._node.store.set_availability(worker_id, holds.workers[worker_id])
                if holds.gateway:
                    self._tell_gateway(drained=False)
                self._holds_file.unlink()
        except (StokerError, OSError) as error:
            self._node.store.journal(self._node.id, f"what was drained for a change stays so: {error}")

    def _gateway_drained(self) -> bool:
        with suppress(StokerError):
            notice = read_notice(self._post.directory)
            return notice is not None and notice.drained
        return False

    def _tell_gateway(self, drained: bool) -> None:
        if self._node.gateway:
            urls = {node.id: node.url for node in self._post.fleet.nodes}
            save_notice(self._post.directory, GatewayNotice(urls, drained, self._post.fleet.targets.inter_token_ms))
