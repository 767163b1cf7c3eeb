"""One generation of a worker: its process, and what that last said."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from stoker_agent.host.polling import SILENT_AFTER_S, call
from stoker_agent.host.supervisor import NodeContext, Program, Supervisor
from stoker_core.protocol import Availability, Duty
from stoker_core.report import WAITING_PHASE, Progress, WorkerReport
from stoker_core.speculation.settings import DraftLength, DraftOrder
from stoker_fleet.cache_history import CacheRecorder, sample_between
from stoker_fleet.client.agent_link import LINK_ERRORS
from stoker_fleet.state import SERVING_STATES, State, WorkerRates

_SILENT_WHILE_LOADING_S = 60.0  # importing torch from a slow disk holds up the listener
STUCK_LOADING_S = 600.0
_RATE_WINDOW_S = 10.0
_RATE_SPACING_S = 0.5


class WorkerProcess:
    def __init__(
        self, program: Program, duty: Callable[[], Duty], node: NodeContext, session: aiohttp.ClientSession
    ) -> None:
        self._worker_id = program.name
        self._duty = duty
        self._node = node
        self._session = session
        self.supervisor = Supervisor(program, node)
        self._polling = asyncio.Lock()
        self._told: Duty | None = None
        self._heard_pid: int | None = None
        self._heard_s = 0.0
        self._unanswered = False  # its last poll
        self._last_report: WorkerReport | None = None
        self._history: deque[tuple[float, WorkerReport]] = deque()
        self._cache = CacheRecorder()
        self._rates: WorkerRates | None = None
        self._ready_s = 0.0
        self._progressed_s = 0.0
        self._running_before_stall = 0  # gateways take its streams away as soon as it is called stalled

    @property
    def incarnation(self) -> int:
        return self.supervisor.record.incarnation if self.supervisor.record else 0

    @property
    def url(self) -> str | None:
        record = self.supervisor.record
        return record.url if record and self.supervisor.process else None

    @property
    def report(self) -> WorkerReport | None:
        process = self.supervisor.process
        return self._last_report if process and process.pid == self._heard_pid else None

    @property
    def progress(self) -> Progress:
        return (self.report.loading or Progress("joining")) if self.report else Progress("starting")

    @property
    def serving_s(self) -> float:
        return time.monotonic() - self._ready_s if self.state in SERVING_STATES else 0.0

    @property
    def state(self) -> State:
        if self.supervisor.process is None:
            return State.DOWN if self.supervisor.error else State.LOADING
        if not self.supervisor.process.alive:
            return State.DOWN
        report = self.report
        if self.outage:
            return State.DOWN
        if report is None or report.loading:
            return State.STALLED if self._silent_s() > _SILENT_WHILE_LOADING_S or self._is_stuck() else State.LOADING
        if report.stalled_s or self._silent_s() > SILENT_AFTER_S:
            return State.STALLED
        if report.availability is Availability.OPEN:
            return State.READY
        emptying = report.availability is Availability.DRAINING and _has_work(report)
        return State.DRAINING if emptying or report.availability is Availability.RETIRING else State.CORDONED

    @property
    def is_silent(self) -> bool:
        return self._silent_s() > SILENT_AFTER_S

    @property
    def outage(self) -> str | None:
        """Why an external server cannot serve, though its adapter answers."""
        return _outage(self.report) if self.report and not self.is_silent else None

    @property
    def unneeded(self) -> bool:
        """Of one that is retiring: stopping it now would cut no stream."""
        report = self.report
        if self.supervisor.process is None or self.state in (State.DOWN, State.STALLED):
            return True
        if report is None:  # it may have been adopted in the middle of its work
            return False
        let_go = report.availability is Availability.RETIRING and not report.gateways and not _has_work(report)
        return let_go or report.loading is not None

    @property
    def stall_reason(self) -> str:
        report = self.report
        if report and report.stalled_s and self._silent_s() <= SILENT_AFTER_S:
            running = max(report.running, self._running_before_stall)
            stall = f"{running} running, and no progress for {report.stalled_s:.0f} s"
            return f"{report.culprit.partition(':')[0]}; {stall}" if report.culprit else stall
        if self._is_stuck():
            return f"no progress in {self.progress.phase} for {STUCK_LOADING_S:g} s"
        return f"{'rank 0' if report and report.ranks else 'it'} has not answered for {self._silent_s():.0f} s"

    @property
    def rates(self) -> WorkerRates | None:
        return self._rates if self.state in SERVING_STATES else None

    async def poll(self) -> None:
        """Read its report, and give it the duty it should have."""
        async with self._polling:
            process, url = self.supervisor.process, self.url
            if process is None:
                return
            try:
                report = await self._call("GET", f"{url}/v1/report")
                duty = self._duty()
                # An adapter reports its server's role, which hides a change that it has yet to make.
                if Duty(report.role, report.availability) != duty or (report.external and self._told != duty):
                    self._told = None
                    report = await self._call("PUT", f"{url}/v1/duty", duty)
                    self._told = duty
            except LINK_ERRORS:
                self._unanswered = True
                return
            self._unanswered = False
            if process is self.supervisor.process:
                self._hear(process.pid, report)

    async def save_stacks(self) -> None:
        if process := self.supervisor.process:
            await self.supervisor.stacks.save(process, self.stall_reason)

    async def allow_loading(self) -> None:
        with suppress(*LINK_ERRORS):
            await self._call("POST", f"{self.url}/v1/load")

    async def give_draft_length(self, tokens: DraftLength) -> None:
        """One that misses it is given it again, since its report will still differ."""
        speculation = self.report.speculation if self.report else None
        if speculation and speculation.order != tokens and self.state in SERVING_STATES:
            with suppress(*LINK_ERRORS):
                await self._call("PUT", f"{self.url}/v1/speculation", DraftOrder(tokens))

    def _is_stuck(self) -> bool:
        loading = self.report.loading if self.report else None
        return (
            loading is not None
            and loading.phase != WAITING_PHASE
            and time.monotonic() - self._progressed_s > STUCK_LOADING_S
        )

    def _silent_s(self) -> float:
        """An agent that was itself held up, and asked nothing, has no silence to blame on its workers."""
        return time.monotonic() - max(self._heard_s, self.supervisor.started_s) if self._unanswered else 0.0

    async def _call(self, method: str, url: str, body: object = None) -> WorkerReport:
        return await call(self._session, method, url, WorkerReport, body)

    def _hear(self, pid: int, report: WorkerReport) -> None:
        before, now_s = self.report, time.monotonic()
        self._heard_pid, self._heard_s, self._last_report = pid, now_s, report
        if before is None or before.loading:
            self._history.clear()
            self._cache.lose_track()
        if _outage(report) and not (before and _outage(before)):
            self._node.store.journal(self._worker_id, f"down: {_outage(report)}")
        if _serves(report) and not (before and _serves(before)):
            self._ready_s = now_s
            self._node.store.journal(self._worker_id, f"ready as {report.role}")
        if before is None or _outline(before) != _outline(report):
            self._node.on_change()
        if before is None or before.loading != report.loading:
            self._progressed_s = now_s
        if not report.stalled_s:
            self._running_before_stall = report.running
        if not report.loading:
            self._cache.hear(time.time(), report.kv)
        if not self._history or now_s - self._history[-1][0] >= _RATE_SPACING_S:
            self._history.append((now_s, report))
        while now_s - self._history[0][0] > _RATE_WINDOW_S:
            self._history.popleft()
        self._rates = self._measure_rates()

    def _measure_rates(self) -> WorkerRates | None:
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
            cache=sample_between(then.kv, now.kv, span_s, second=0),
            cache_history=self._cache.samples,
            stage_idle_shares=_stage_idle_shares(then, now, span_s),
            background_share=min(1.0, (now.background.busy_s - then.background.busy_s) / span_s),
        )


def _stage_idle_shares(then: WorkerReport, now: WorkerReport, span_s: float) -> tuple[float, ...]:
    if now.layout is None or len(then.ranks) != len(now.ranks):
        return ()
    firsts = list(zip(then.ranks, now.ranks, strict=True))[:: now.layout.tp]
    return tuple(round(min(1.0, max(0.0, 1 - (late.busy_s - early.busy_s) / span_s)), 3) for early, late in firsts)


def _outage(report: WorkerReport) -> str | None:
    return report.external.outage if report.external else None


def _serves(report: WorkerReport) -> bool:
    return not (report.loading or _outage(report))


def _has_work(report: WorkerReport) -> bool:
    return bool(report.running or report.queued or report.kv.leases)


def _outline(report: WorkerReport) -> object:
    """The part that readers should hear of at once."""
    return report.loading, report.role, report.availability, report.gateways, _outage(report)
