"""One worker, as its agent runs and watches it."""

import asyncio
import time
from collections import deque

import aiohttp
import msgspec
from msgspec.structs import replace

from stoker_agent.store import PendingRestart
from stoker_agent.supervisor import NodeContext, Program, Supervisor
from stoker_core.errors import StokerError
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Availability, Duty, Role
from stoker_core.report import WorkerReport
from stoker_fleet.agent_link import LINK_ERRORS
from stoker_fleet.control import RoleChange
from stoker_fleet.state import SERVING_STATES, State, WorkerRates, WorkerStatus

POLL_TIMEOUT_S = 2.0
SILENT_AFTER_S = 7.0
RESTART_STALLED_AFTER_S = 30.0
_SILENT_WHILE_LOADING_S = 60.0  # importing torch from a slow disk holds up the listener
_RATE_WINDOW_S = 10.0
_RATE_SPACING_S = 0.5


class ManagedWorker:
    def __init__(self, spec: WorkerSpec, node_id: str, node: NodeContext, session: aiohttp.ClientSession) -> None:
        self._spec = spec
        self._node_id = node_id
        self._node = node
        self._session = session
        self._role = node.store.role(spec.id, spec.role)
        # A new neighbour changes the shares, which is no reason to restart a worker that is serving.
        settings = replace(spec, role=Role.MIXED, peer_index=0, peer_count=1, threads=1, sole_reader=False)
        program = Program(spec.id, "stoker_engine", self._spec_now, settings, spec.host)
        self.supervisor = Supervisor(program, node)
        self._polling = asyncio.Lock()
        self._stalled_since_s: float | None = None
        self._replaced_incarnation = 0
        self._heard_pid: int | None = None
        self._heard_s = 0.0
        self._last_report: WorkerReport | None = None
        self._history: deque[tuple[float, WorkerReport]] = deque()

    @property
    def changing(self) -> bool:
        """Worth watching closely."""
        return self._state() in (State.LOADING, State.DRAINING) or self._pending_restart() is not None

    async def poll(self) -> None:
        """Read the worker's report, and give it the duty it should have."""
        async with self._polling:
            process, record = self.supervisor.process, self.supervisor.record
            if process is None or record is None:
                return
            try:
                report = await self._call("GET", f"{record.url}/v1/report")
                if Duty(report.role, report.availability) != self._duty():
                    report = await self._call("PUT", f"{record.url}/v1/duty", msgspec.json.encode(self._duty()))
            except LINK_ERRORS:
                return
            if process is self.supervisor.process:
                self._hear(process.pid, report)

    async def tend(self) -> None:
        """Poll, then carry out a restart that is due. Only the agent's own loop calls this."""
        await self.poll()
        record, state, now_s = self.supervisor.record, self._state(), time.monotonic()
        if state is State.STALLED and self._stalled_since_s is None:
            self._node.store.journal(self._spec.id, f"stalled: {self._stall_reason()}")
            self._node.on_change()
        self._stalled_since_s = (self._stalled_since_s or now_s) if state is State.STALLED else None
        if record is None or record.incarnation == self._replaced_incarnation:
            return
        if restart := self._pending_restart():
            report = self._report()
            not_told_yet = state in SERVING_STATES and report and report.availability is not Availability.DRAINING
            if (state is State.DRAINING or not_told_yet) and time.time() < restart.deadline:
                return
            reason = "as asked"
        elif self._stalled_since_s and now_s - self._stalled_since_s > RESTART_STALLED_AFTER_S:
            reason = f"after {RESTART_STALLED_AFTER_S:g} s of stall"
        else:
            self._node.store.forget_restart(self._spec.id)
            return
        self._node.store.journal(self._spec.id, f"restarting {reason}")
        self._replaced_incarnation = record.incarnation
        await self.supervisor.restart()

    def check_incarnation(self, incarnation: int | None) -> None:
        record = self.supervisor.record
        if incarnation is not None and record and incarnation != record.incarnation:
            raise StokerError(f"{self._spec.id} has restarted since; look again and repeat the change")

    def ask_restart(self, drain_s: float) -> None:
        if record := self.supervisor.record:
            restart = PendingRestart(record.incarnation, time.time() + drain_s)
            self._node.store.set_pending_restart(self._spec.id, restart)

    def change_role(self, change: RoleChange) -> None:
        """Record the wish; the next poll carries it out, now or whenever the worker answers again."""
        self.check_incarnation(change.incarnation)
        if change.role is not self._role:
            self._node.store.set_role(self._spec.id, self._spec.role, change.role)
            self._node.store.journal(self._spec.id, f"role changed from {self._role} to {change.role}")
            self._role = change.role

    def status(self) -> WorkerStatus:
        process, record, report, state = self.supervisor.process, self.supervisor.record, self._report(), self._state()
        errors = {
            State.DOWN: self.supervisor.error,
            State.STALLED: self._stall_reason(),
        }
        return WorkerStatus(
            id=self._spec.id,
            node=self._node_id,
            model=self._spec.model,
            role=report.role if report else self._role,
            state=state,
            url=record.url if record and process else None,
            pid=process.pid if process else None,
            incarnation=record.incarnation if record else 0,
            restarts=record.incarnation - 1 if record else 0,
            error=errors.get(state),
            memory_bytes=process.memory_bytes if process else None,
            report=report,
            rates=self._rates() if state in SERVING_STATES else None,
            cordoned=self._held() is not Availability.OPEN,
            restart_pending=self._pending_restart() is not None,
        )

    def _held(self) -> Availability:
        """The stricter of the worker's own hold and its node's."""
        holds = map(self._node.store.availability, (self._spec.id, self._node_id))
        return max(holds, key=list(Availability).index)

    def _pending_restart(self) -> PendingRestart | None:
        restart, record = self._node.store.pending_restart(self._spec.id), self.supervisor.record
        return restart if restart and record and restart.incarnation == record.incarnation else None

    def _duty(self) -> Duty:
        return Duty(self._role, Availability.DRAINING if self._pending_restart() else self._held())

    def _spec_now(self) -> WorkerSpec:
        return replace(self._spec, role=self._role, availability=self._held())

    def _stall_reason(self) -> str:
        report = self._report()
        if report and report.stalled_s and self._silent_s() <= SILENT_AFTER_S:
            return f"{report.running} running, and no progress for {report.stalled_s:.0f} s"
        return f"it has not answered for {self._silent_s():.0f} s"

    def _report(self) -> WorkerReport | None:
        process = self.supervisor.process
        return self._last_report if process and process.pid == self._heard_pid else None

    def _state(self) -> State:
        if self.supervisor.process is None:
            return State.DOWN if self.supervisor.error else State.LOADING
        if not self.supervisor.process.alive:
            return State.DOWN
        report = self._report()
        if report is None or report.loading:
            return State.STALLED if self._silent_s() > _SILENT_WHILE_LOADING_S else State.LOADING
        if report.stalled_s or self._silent_s() > SILENT_AFTER_S:
            return State.STALLED
        if report.availability is Availability.OPEN:
            return State.READY
        has_work = report.running or report.queued or report.kv.leases
        return State.DRAINING if report.availability is Availability.DRAINING and has_work else State.CORDONED

    def _silent_s(self) -> float:
        return time.monotonic() - max(self._heard_s, self.supervisor.started_s)

    async def _call(self, method: str, url: str, body: bytes | None = None) -> WorkerReport:
        async with asyncio.timeout(POLL_TIMEOUT_S), self._session.request(method, url, data=body) as response:
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=WorkerReport)

    def _hear(self, pid: int, report: WorkerReport) -> None:
        before, now_s = self._report(), time.monotonic()
        self._heard_pid, self._heard_s, self._last_report = pid, now_s, report
        if before is None or before.loading:
            self._history.clear()
            if not report.loading:
                self._node.store.journal(self._spec.id, f"ready as {report.role}")
        if before is None or before.loading or (before.role, before.availability) != (report.role, report.availability):
            self._node.on_change()
        if not self._history or now_s - self._history[-1][0] >= _RATE_SPACING_S:
            self._history.append((now_s, report))
        while now_s - self._history[0][0] > _RATE_WINDOW_S:
            self._history.popleft()

    def _rates(self) -> WorkerRates | None:
        if len(self._history) < 2:
            return None
        (then_s, then), (now_s, now) = self._history[0], self._history[-1]
        span_s = now_s - then_s
        return WorkerRates(
            busy_share=min(1.0, (now.busy_s - then.busy_s) / span_s),
            prefill_tokens_per_s=(now.prefilled_tokens - then.prefilled_tokens) / span_s,
            output_tokens_per_s=(now.generated_tokens - then.generated_tokens) / span_s,
            sent_bytes_per_s=(now.kv.sent_bytes - then.kv.sent_bytes) / span_s,
            received_bytes_per_s=(now.kv.received_bytes - then.kv.received_bytes) / span_s,
        )
