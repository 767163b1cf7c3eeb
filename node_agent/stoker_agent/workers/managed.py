"""One worker, as its agent runs it: its role, its holds, and when it is restarted."""

import asyncio
import logging
import math
import time
from contextlib import suppress

import aiohttp
from msgspec.structs import replace

from stoker_agent.host.polling import CHANGING_POLL_S, POLL_S
from stoker_agent.host.supervisor import NodeContext
from stoker_agent.store import PendingRestart
from stoker_agent.workers import succession
from stoker_agent.workers.generations import Generations
from stoker_agent.workers.kinds import WorkerKind
from stoker_agent.workers.process import WorkerProcess
from stoker_core.cache_report import TierBudget
from stoker_core.errors import StokerError
from stoker_core.launch import each_device
from stoker_core.protocol import Availability, Duty, Role
from stoker_core.report import WorkerReport
from stoker_fleet.config import AGENT_ID
from stoker_fleet.event import by
from stoker_fleet.operation import AUTOPILOT
from stoker_fleet.orders import Assign
from stoker_fleet.state import SERVING_STATES, Pin, State, WorkerStatus

log = logging.getLogger(__name__)

_STRICTNESS = list(Availability)
RESTART_STALLED_AFTER_S = 30.0
RESTART_CORDONED_AFTER_S = 900.0  # a cordon keeps a stalled process for whoever wants to debug it


class ManagedWorker:
    def __init__(
        self,
        kind: WorkerKind,
        node_id: str,
        node: NodeContext,
        session: aiohttp.ClientSession,
        budget: TierBudget | None = None,
    ) -> None:
        """The store must have its record."""
        self.kind = kind
        spec = self._spec = kind.spec
        self._node_id = node_id
        self._node = node
        self._role = node.store.role(spec.id, spec.role)
        self._device = None if spec.device == "auto" else spec.device
        self.generations = Generations(kind, self._duty, node, session, budget)
        self._wake = asyncio.Event()
        self._was_stalled = False
        self._stalled_since_s: float | None = None
        self._stalled_at = 0.0  # the same, as Unix time
        self._replaced_incarnation = 0

    async def run(self) -> None:
        """Until it has retired. Cancelling it leaves its processes running."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                await self.poll()
                try:
                    await self.generations.advance(tasks)
                except StokerError as error:
                    log.warning("%s: %s", self._spec.id, error)
                if self.generations.record.retired:
                    return
                if process := self.generations.shown:
                    await self._restart_if_due(process)
                    process.supervisor.trim_log()
                pause_s = max(CHANGING_POLL_S if self._is_changing() else POLL_S, self._node.machine.least_poll_s)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause_s):
                        await self._wake.wait()

    async def poll(self) -> None:
        await self.generations.poll()
        if (process := self.generations.shown) and process.report:
            self._device = process.report.device or self._device

    async def stop(self) -> None:
        await self.generations.stop()

    def devices_among(self, gpu_count: int) -> list[str]:
        """Where it runs, or would by the worker's own rule if it has yet to say."""
        return each_device(self._device) or [f"cuda:{number}" for number in self.kind.gpus_among(gpu_count)]

    @property
    def started_at(self) -> float:
        """Unix time; never, while it has no process."""
        shown = self.generations.shown
        if shown is None or shown.supervisor.process is None:
            return math.inf
        return time.time() - (time.monotonic() - shown.supervisor.started_s)

    def halt(self, reason: str | None) -> None:
        """With a reason it is cordoned, and a process that ends is not replaced. None lifts that."""
        if reason != self.generations.halt:
            self.generations.halt = reason
            self._wake.set()

    def check_incarnation(self, incarnation: int | None) -> None:
        if incarnation is not None and self._incarnation() not in (0, incarnation):
            raise StokerError(f"{self._spec.id} has restarted since; look again and repeat the change")

    def ask_restart(self, drain_s: float) -> None:
        self._refuse("be restarted", self.kind.restart_refusal())
        if incarnation := self._incarnation():
            self._node.store.set_pending_restart(self._spec.id, PendingRestart(incarnation, time.time() + drain_s))
            self._wake.set()

    def change_role(self, role: Role, actor: str) -> None:
        """Record the wish; the next poll carries it out, now or whenever the worker answers again."""
        pin = self.generations.record.pin
        if role is self._role:
            return
        shown = self.generations.shown
        self._refuse(f"become {role}", self.kind.role_refusal(role, shown.report if shown else None))
        if actor != AUTOPILOT:
            self.set_pin(pin or Pin.MOVED)
        elif pin:
            raise StokerError(f"an operator has {pin} {self._spec.id}")
        self._node.store.set_role(self._spec.id, self._spec.role, role)
        self._node.store.journal(self._spec.id, f"role changed from {self._role} to {role}{by(actor)}", actor)
        self._role = role

    def set_pin(self, pin: Pin | None) -> None:
        self.generations.save(replace(self.generations.record, pin=pin))

    def assign(self, order: Assign, origin: str) -> None:
        if self.generations.record.retiring:
            raise StokerError(f"{self._spec.id} is retiring")
        self._refuse("be reloaded", self.kind.reload_refusal())
        self.generations.save(succession.assign(self.generations.record, order, origin))
        self._wake.set()

    def set_retiring(self, retiring: bool) -> None:
        self.generations.save(replace(succession.call_off(self.generations.record), retiring=retiring))
        self._wake.set()

    def status(self) -> WorkerStatus:
        record, shown = self.generations.record, self.generations.shown
        status = WorkerStatus(
            id=self._spec.id,
            node=self._node_id,
            model=record.current.model,
            role=self._role,
            state=State.LOADING,
            incarnation=self._incarnation(),
            cordoned=self._held() is not Availability.OPEN,
            drained=self._held() is Availability.DRAINING,
            restart_pending=self._pending_restart() is not None,
            version=record.current.version.id if record.current.version else None,
            replacement=self.generations.replacement,
            leaving=len(record.leaving),
            retiring=record.retiring,
            pin=record.pin,
            added_by=record.addition.actor if record.addition else None,
            device=self._device,
            restart_at=self._stalled_at + self._patience_s() if self._stalled_since_s else None,
            external=self.kind.is_external,
        )
        status = _with_process(status, shown) if shown else status
        if status.report is None and (progress := self.generations.fetching):
            status = replace(status, report=WorkerReport(self._role, loading=progress))
        return replace(status, halted=True, error=halt) if (halt := self.generations.halt) else status

    def _refuse(self, change: str, reason: str | None) -> None:
        if reason:
            raise StokerError(f"{self._spec.id} cannot {change}: {reason}")

    def _is_changing(self) -> bool:
        """Worth watching closely."""
        record, shown = self.generations.record, self.generations.shown
        unsettled = shown is None or shown.state in (State.LOADING, State.DRAINING) or 0 < shown.serving_s < POLL_S
        return bool(unsettled or record.succession or record.leaving or record.retiring or self._pending_restart())

    async def _restart_if_due(self, process: WorkerProcess) -> None:
        if not process.incarnation or self._incarnation() == self._replaced_incarnation:
            return
        state, now_s = process.state, time.monotonic()
        # An adopted server is never restarted, but an adapter that has stopped answering is.
        stuck = state is State.STALLED and (self.kind.owns_server or process.is_silent)
        if state is State.STALLED and not self._was_stalled:
            self._node.store.journal(self._spec.id, f"stalled: {process.stall_reason}")
        self._was_stalled = state is State.STALLED
        if stuck and self._stalled_since_s is None:
            self._stalled_since_s, self._stalled_at = now_s, time.time()
            self._node.on_change()
            await process.save_stacks()
            self._node.on_change()
        self._stalled_since_s = self._stalled_since_s if stuck else None
        if restart := self._pending_restart():
            report = process.report
            not_told_yet = state in SERVING_STATES and report and not report.availability.sheds_streams
            if (state is State.DRAINING or not_told_yet) and time.time() < restart.deadline:
                return
            reason, actor = "as asked", None  # the journal has who did
        elif self._stalled_since_s and now_s - self._stalled_since_s > self._patience_s():
            reason, actor = f"after {self._patience_s():g} s of stall", AGENT_ID
            process.supervisor.crashes += 1
        else:
            self._node.store.forget_restart(self._spec.id)
            return
        self._node.store.journal(self._spec.id, f"restarting {reason}", actor)
        self._replaced_incarnation, self._stalled_since_s = self._incarnation(), None
        self._was_stalled = False
        await process.supervisor.restart()

    def _patience_s(self) -> float:
        kept = self._node.store.availability(self._spec.id) is Availability.CORDONED
        return RESTART_CORDONED_AFTER_S if kept else RESTART_STALLED_AFTER_S

    def _incarnation(self) -> int:
        shown = self.generations.shown
        return self.generations.record.earlier_incarnations + (shown.incarnation if shown else 0)

    def _held(self) -> Availability:
        """The stricter of the worker's own hold and its node's. A halt is a cordon too."""
        holds = [self._node.store.availability(subject) for subject in (self._spec.id, self._node_id)]
        holds += [Availability.CORDONED] if self.generations.halt else []
        return max(holds, key=_STRICTNESS.index)

    def _pending_restart(self) -> PendingRestart | None:
        restart = self._node.store.pending_restart(self._spec.id)
        return restart if restart and restart.incarnation == self._incarnation() else None

    def _duty(self) -> Duty:
        return Duty(self._role, Availability.DRAINING if self._pending_restart() else self._held())


def _with_process(status: WorkerStatus, shown: WorkerProcess) -> WorkerStatus:
    process, report, state = shown.supervisor.process, shown.report, shown.state
    return replace(
        status,
        role=report.role if report else status.role,
        state=state,
        url=shown.url,
        device=(report.device if report else None) or status.device,
        pid=process.pid if process else None,
        restarts=max(0, shown.incarnation - 1),
        crashes=shown.supervisor.crashes,
        error={State.DOWN: shown.outage or shown.supervisor.error, State.STALLED: shown.stall_reason}.get(state),
        memory_bytes=_resident_bytes(report) or (process.memory_bytes if process and not status.external else None),
        report=report,
        rates=shown.rates,
        stacks_file=str(stacks_file) if (stacks_file := shown.supervisor.stacks.file) else None,
    )


def _resident_bytes(report: WorkerReport | None) -> int:
    """Of its ranks on this host, if they run on the CPU."""
    ranks = report.ranks if report else ()
    return sum(rank.used_bytes for rank in ranks if (rank.host, rank.device) == (ranks[0].host, "cpu"))
