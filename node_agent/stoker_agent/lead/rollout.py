"""Replaces the version behind a served name, and puts the old one back if that goes wrong."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from stoker_agent.lead.crew import WATCH_S
from stoker_agent.lead.placing import Placing, Target, Wanted, fetch, fetch_steps
from stoker_agent.lead.probing import probe
from stoker_agent.lead.run import Run, together
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet import canary
from stoker_fleet.operation import Probe, Step, StepState
from stoker_fleet.stored import Version

MAX_CRASHES = 2  # of the new version's workers together; one may be bad luck
_SWAPPING_SHARE = 0.25
_CANARY = "compare the canary"
_CANARY_WATCH_S = 0.5


class Canary(Struct):
    workers: int  # the first of the targets
    share: float
    duration_s: float
    passed: bool = False


class Rollout(Struct, tag=True):
    model: str
    old: Version
    previous: Version | None  # of `old`
    wanted: Wanted
    targets: list[Target]
    drain_s: float
    trial: Canary | None = None
    new: Version | None = None  # once gateways may know of it

    @property
    def swaps_at_once(self) -> int:
        return max(1, math.floor(len(self.targets) * _SWAPPING_SHARE))

    def steps(self) -> list[Step]:
        steps = [Step(target.worker, target.text) for target in self.targets]
        if self.trial:
            steps.insert(self.trial.workers, Step(self.model, _CANARY))
        return [*fetch_steps((target.node for target in self.targets), self.wanted), *steps]

    async def carry_out(self, run: Run) -> None:
        new = await fetch(run, (target.node for target in self.targets), self.wanted)
        if new.id == self.old.id and all(worker.version == new.id for worker in run.crew.workers(self.model)):
            for step in run.operation.steps:
                if step.state is StepState.WAITING:
                    step.note = f"it already serves version {new.id}"
            return
        self.new = new
        run.save()
        rolling = asyncio.ensure_future(self._roll(run, new))
        await together([rolling, self._watch_for_crashes(run, new, rolling)])
        await run.crew.publish(self.model, new, self.previous if new.id == self.old.id else self.old)

    async def undo(self, run: Run) -> None:
        if self.new is None:
            return
        # Past the canary, the old version may have too few workers left to take all the traffic at once.
        share = 0.0 if self.trial and not self.trial.passed else None
        await run.crew.publish(self.model, self.old, self.previous, self.new, share)
        workers = {worker.id: worker for worker in run.crew.workers(self.model)}
        begun = {step.subject for step in run.operation.steps if step.note}  # called off, failed, or on a lost node
        changed = [t for t in self.targets if t.worker in workers and workers[t.worker].version != self.old.id]
        pending = [t for t in self.targets if t.worker in workers and t.worker in begun and t not in changed]
        back = Placing(run, self.model, self.old, self.drain_s, back=True)
        await together([back.roll(changed, self.swaps_at_once), *map(back.place, pending)])
        await run.crew.publish(self.model, self.old, self.previous)

    async def _roll(self, run: Run, new: Version) -> None:
        placing, rest, placed = Placing(run, self.model, new, self.drain_s), self.targets, False
        if trial := self.trial:
            first, rest = rest[: trial.workers], rest[trial.workers :]
            if not trial.passed:
                await run.crew.publish(self.model, self.old, self.previous, new, trial.share)
            placed = await placing.roll(first, self.swaps_at_once)
            await run.step(self.model, _CANARY, lambda step: self._compare(run, step, trial, new))
            trial.passed = True
        await run.crew.publish(self.model, self.old, self.previous, new)
        if not (await placing.roll(rest, self.swaps_at_once) or placed):
            raise StokerError("none of its workers could take it")

    async def _compare(self, run: Run, step: Step, trial: Canary, new: Version) -> None:
        # A release of its own, so that the gateways count both versions over the same span.
        release = await run.crew.publish(self.model, self.old, self.previous, new, trial.share)
        run.show(step, Progress("comparing"))
        requests = run.crew.client.requests
        probes = {each.id: asyncio.ensure_future(probe(requests, self.model, each.id)) for each in (self.old, new)}
        try:
            await self._judge(run, trial, release.serial, new, probes)
        finally:
            for each in probes.values():
                each.cancel()
            await asyncio.wait(probes.values())

    async def _judge(
        self, run: Run, trial: Canary, serial: int, new: Version, probes: Mapping[str, asyncio.Future[Probe]]
    ) -> None:
        end_s = time.monotonic() + trial.duration_s
        while True:
            await asyncio.sleep(_CANARY_WATCH_S)
            reports = [gateway.report for gateway in run.crew.view().gateways if gateway.report]
            traffic = [t for report in reports for t in report.versions if (t.model, t.serial) == (self.model, serial)]
            answers = {version_id: each.result() for version_id, each in probes.items() if each.done()}
            before, after = (replace(canary.side(v.id, traffic), probe=answers.get(v.id)) for v in (self.old, new))
            run.operation.canary = [before, after]
            over = time.monotonic() >= end_s
            targets = run.crew.config.targets
            fault = canary.early_verdict(before, after) or (canary.verdict(before, after, targets) if over else None)
            run.operation.canary_fault = fault or (None if over else canary.suspicion(before, after, targets))
            if fault:
                raise StokerError(f"the canary failed: {fault}")
            if over:
                return

    async def _watch_for_crashes(self, run: Run, new: Version, rolling: asyncio.Future[None]) -> None:
        def so_far() -> Counter[str]:
            return Counter(
                {w.id: w.crashes for w in run.crew.workers(self.model) if w.version == new.id and w.id in sound}
            )

        sound = {target.worker for target in self.targets if not target.broken}
        earlier = so_far()
        while not rolling.done() and new.id != self.old.id:
            if (crashes := so_far() - earlier).total() >= MAX_CRASHES:
                raise StokerError(f"version {new.id} has crashed {crashes.total()} times, on {', '.join(crashes)}")
            await asyncio.wait([rolling], timeout=WATCH_S)
