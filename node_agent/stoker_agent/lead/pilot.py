"""Joins the planner to a running fleet: forecasts on demand, and the autopilot's loop."""

import asyncio
import logging
import time
from collections import defaultdict

from msgspec.structs import replace

from stoker_agent.lead.external_rules import is_external
from stoker_agent.lead.helm import Helm
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.config import FleetConfig
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import AUTOPILOT, Advice, AutopilotMode, OperationState, Rebalance
from stoker_fleet.planning.autopilot import Autopilot, Room, Verdict
from stoker_fleet.planning.hardware import survey
from stoker_fleet.planning.roles import assign, dividable
from stoker_fleet.planning.splits import NOT_FORECAST, Situation, forecast
from stoker_fleet.planning.workload import HISTORY_S
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView, Targets

log = logging.getLogger(__name__)

TICK_S = 1.0
MAX_CPU_SHARE = 0.05  # of one core; on a fleet so large that a look takes longer, the looks get rarer
FAILURE_COOLDOWNS = 6
_NO_TARGETS = "The fleet file sets no latency targets, so there is nothing to hold."


class Pilot:
    def __init__(self, config: FleetConfig, helm: Helm) -> None:
        self._config = config
        self._helm = helm
        self._autopilots = defaultdict[str, Autopilot](lambda: Autopilot(config.autopilot, config.targets))
        self._verdicts: dict[str, Verdict] = {}
        self._judged_after: dict[str, int | None] = {}  # the newest operation that each verdict knew of
        self._refusals: dict[str, tuple[float, str]] = {}  # until when each is heeded, in Unix time
        self._thinking_s = 0.0

    async def run(self) -> None:
        while True:
            self._thinking_s = 0.0
            await self.look()
            await asyncio.sleep(max(TICK_S, self._thinking_s / MAX_CPU_SHARE))

    async def look(self) -> None:
        """One turn of the autopilot, over every model."""
        for model in (entry.name for entry in self._config.models):
            try:
                self._verdicts[model] = await self._steer(model)
            except Exception as error:
                verdict = Verdict(note=f"Its last look failed: {error!r}")
                if verdict != self._verdicts.get(model):
                    log.exception("the autopilot could not judge %s", model)
                self._verdicts[model] = verdict

    async def forecast(self, model: str, change: Rebalance | None = None) -> Forecast:
        """`change` is among the splits even if it leaves some workers mixed."""
        view = self._helm.view()
        shapes = await self._helm.shapes(model, view.at - HISTORY_S)
        asked = (change.prefill, change.decode) if change else None
        return await asyncio.to_thread(
            lambda: forecast(Situation(_heard(view), model, shapes, view.at), self._config.targets, asked)
        )

    def advice(self, model: str) -> tuple[Advice | None, str | None]:
        verdict = self._verdicts.get(model, Verdict())
        is_outdated = verdict.advice and self._judged_after.get(model) != self._newest_operation()
        return Verdict() if is_outdated or self._helm.mode is AutopilotMode.OFF else verdict

    def choose_roles(self, change: Rebalance, *, by_autopilot: bool) -> dict[str, Role]:
        """Only those that must change. Raises `StokerError` if there are too few workers, or pins forbid it."""
        everyone = [worker for worker in _heard(self._helm.view()) if worker.model == change.model]
        workers, hardware = dividable(everyone, change.model), survey(everyone).hardware
        roles = assign(workers, hardware, change.prefill, change.decode, by_autopilot=by_autopilot)
        return {worker.id: roles[worker.id] for worker in workers if roles[worker.id] is not worker.role}

    async def _steer(self, model: str) -> Verdict:
        autopilot = self._autopilots[model]
        if self._helm.mode is AutopilotMode.OFF:
            autopilot.forget()
            return Verdict()
        if is_external(self._config, model):
            return Verdict(note=NOT_FORECAST)
        if self._config.targets == Targets():
            return Verdict(note=_NO_TARGETS)
        view = self._helm.view()
        if hindrance := self._hindrance(model, view):
            autopilot.forget()
            return Verdict(note=hindrance)
        newest = self._newest_operation()
        verdict = await self._consider(model, view)
        if self._newest_operation() != newest:  # an operator got in first
            return Verdict()
        self._judged_after[model] = newest
        if verdict.advice is None or self._helm.mode is not AutopilotMode.ACT:
            return verdict
        autopilot.forget()
        try:
            await self._helm.begin(verdict.advice.change, verdict.advice.reason)
        except StokerError as error:
            note = f"Its {verdict.advice.change.kind} was refused: {error}"
            self._refusals[model] = (view.at + self._config.autopilot.cooldown_s, note)
            return Verdict(note=note)
        return Verdict()

    async def _consider(self, model: str, view: FleetView) -> Verdict:
        since = view.at - HISTORY_S
        workers, autopilot = _heard(view), self._autopilots[model]
        quiet = all(sample.second < since for sample in view.traffic)
        if quiet and not any(worker.added_by == AUTOPILOT for worker in workers):
            autopilot.forget()
            return Verdict()
        shapes = await self._helm.shapes(model, since)
        nodes = [node.status for node in view.nodes if node.status and not node.stale and not node.status.cordoned]
        ranks = max((len(each.report.ranks) for each in workers if each.report and each.model == model), default=0)
        room = Room(sum(len(node.spare_devices) // (ranks or 1) for node in nodes), self._helm.worker_ceiling(model))

        def think() -> Verdict:
            began_s = time.thread_time()
            verdict = autopilot.consider(Situation(workers, model, shapes, view.at), room, view.at)
            self._thinking_s += time.thread_time() - began_s
            return verdict

        return await asyncio.to_thread(think)

    def _newest_operation(self) -> int | None:
        return max((operation.id for operation in self._helm.operations()), default=None)

    def _hindrance(self, model: str, view: FleetView) -> str | None:
        for operation in reversed(self._helm.operations()):
            if model not in operation.models:
                continue
            if operation.ended_at is None:
                return f"Waiting for operation {operation.id} to end."
            went_wrong = operation.actor == AUTOPILOT and operation.state is not OperationState.DONE
            rest_s = self._config.autopilot.cooldown_s * (FAILURE_COOLDOWNS if went_wrong else 1)
            if view.at < operation.ended_at + rest_s:
                return f"Cooling down for {rest_s:g} s after operation {operation.id}."
        until, note = self._refusals.get(model, (0.0, None))
        return note if view.at < until else None


def _heard(view: FleetView) -> list[WorkerStatus]:
    """A silent node's workers still count towards a model's size, but serve nothing and can be given no role."""
    return [replace(w, state=State.DOWN) if node.stale else w for node in view.nodes for w in node.workers]
