"""When to change one model's split, add workers or give them back, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from stoker_core.protocol import Role
from stoker_fleet.config import AutopilotEntry
from stoker_fleet.operation import AUTOPILOT, Advice, Rebalance, Scale
from stoker_fleet.planning.outlook import Crew, Outlook, crew_of, predict
from stoker_fleet.planning.reasons import BACKLOG, comparison, name_of, sufficiency, trouble
from stoker_fleet.planning.roles import least_sizes
from stoker_fleet.planning.splits import Situation, split_of
from stoker_fleet.planning.workload import Workload
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import Targets

# Strain is 1 at a target. The gaps between these three keep it from undoing its own moves.
ADD_ABOVE = 1.0
MOVE_ABOVE = 0.9
RETIRE_BELOW = 0.7
ADD_DOWN_TO_LOAD = 0.75  # the rest works off the queue that builds while new workers load
LEAST_GAIN = 0.15
CONFIRM_S = 2.0  # how long a need must last
CALM_COOLDOWNS = 6  # a worker is slow to get back, so a surplus must last this many cool-downs
MAX_ADDED_AT_ONCE = 32
_UNCHANGED = 1.03


@dataclass(frozen=True)
class Room:
    spare_devices: int
    ceiling: int | None  # on the model's workers


class Verdict(NamedTuple):
    advice: Advice | None = None
    note: str | None = None


class Autopilot:
    def __init__(self, settings: AutopilotEntry, targets: Targets) -> None:
        self._settings = settings
        self._targets = targets
        self._wanted_since: dict[bool, float] = {}  # by whether it is to retire workers

    def forget(self) -> None:
        """The fleet has changed, so whatever was wanted must be found again."""
        self._wanted_since = {}

    def consider(self, situation: Situation, room: Room, now_s: float) -> Verdict:
        """Advice that has held for long enough."""
        verdict = self._judge(situation, room)
        if verdict.advice is None:
            self.forget()
            return verdict
        change = verdict.advice.change
        retires = isinstance(change, Scale) and change.workers < len(situation.everyone)
        self._wanted_since = {retires: self._wanted_since.get(retires, now_s)}
        wait_s = CALM_COOLDOWNS * self._settings.cooldown_s if retires else CONFIRM_S
        return Verdict(verdict.advice) if now_s - self._wanted_since[retires] >= wait_s else Verdict(note=verdict.note)

    def _judge(self, situation: Situation, room: Room) -> Verdict:
        load = situation.load
        if situation.workers and (load is None or load.ended):
            return Verdict(self._retire(situation, None), situation.lack if situation.requests else None)
        if load is None or situation.lack:
            return Verdict(note=situation.lack)
        now = predict(situation.crew, load)
        strain = 0.0 if load.paused else now.strain(self._targets)  # after a burst, a move would come too late
        if strain > MOVE_ABOVE and (advice := self._rebalance(situation, load, now)):
            return Verdict(advice)
        verdict, ttft_ms = Verdict(), self._targets.ttft_ms
        if strain > ADD_ABOVE:
            verdict = self._add(situation, room, load, now)
        elif strain and ttft_ms and now.load > ADD_DOWN_TO_LOAD and situation.is_behind(ttft_ms / 1000):
            verdict = _of_backlog(self._add(situation, room, load, now))
        if verdict.advice is None and (advice := self._retire(situation, (load, now))):
            return Verdict(advice, verdict.note)
        return verdict

    def _rebalance(self, situation: Situation, load: Workload, now: Outlook) -> Advice | None:
        least_prefill, least_decode = self._settings.min_prefill, self._settings.min_decode
        splits = situation.disaggregated(least_prefill, least_decode, by_autopilot=True)
        if not least_prefill and not least_decode:
            splits.append((0, 0))
        outlooks = situation.outlooks(splits, load, by_autopilot=True)
        best = min(outlooks, key=lambda outlook: outlook.score(self._targets), default=None)
        if best is None or not self._is_worth_it(now, best):
            return None
        return Advice(Rebalance(situation.model, *split_of(best)), comparison(load, now, best, self._targets))

    def _is_worth_it(self, now: Outlook, then: Outlook) -> bool:
        """Near saturation a queue's length is mostly chance, so there only a lighter load counts."""
        if now.load > MOVE_ABOVE and then.load > MOVE_ABOVE:
            return then.load < now.load * (1 - LEAST_GAIN)
        if now.overloaded or then.overloaded:
            return now.overloaded
        before, after = now.strain(self._targets), then.strain(self._targets)
        if before > 1 and after <= MOVE_ABOVE:
            return True
        # One target may be out of any split's reach, which is no reason to give up on the other.
        pairs = list(zip(now.ratios(self._targets), then.ratios(self._targets), strict=True))
        rescues = any(old > 1 and new <= MOVE_ABOVE * (1 - LEAST_GAIN) for old, new in pairs)
        return after < before * (1 - LEAST_GAIN) or (
            rescues and all(new <= max(1, _UNCHANGED * old) for old, new in pairs)
        )

    def _add(self, situation: Situation, room: Room, load: Workload, now: Outlook) -> Verdict:
        problem = (
            f"{trouble(now, self._targets)} with {name_of(now)}, and no {self._open_splits(situation)} is much better"
        )
        # Hardware that is still loading, or not started yet, is taken to be like most of the rest.
        usual = Counter(situation.hardware[worker.id] for worker in situation.workers).most_common(1)[0][0]
        loading = [worker for worker in situation.everyone if worker.state is State.LOADING]
        crew = situation.crew + Counter((usual, worker.role) for worker in loading)
        expected = then = predict(crew, load)
        if loading and expected.strain(self._targets) <= ADD_ABOVE:
            return Verdict(note=f"Waiting for {', '.join(worker.id for worker in loading)} to load.")
        allowed, bound = self._allowance(situation, room)
        if allowed <= 0:
            return Verdict(note=f"Predicted {problem}; {bound}.")
        added: list[Role] = []
        kept = 0
        for _ in range(min(allowed, MAX_ADDED_AT_ONCE)):
            options = {role: predict(crew + Counter([(usual, role)]), load) for role in now.sizes}
            role, outlook = min(options.items(), key=lambda option: option[1].score(self._targets))
            added.append(role)
            crew[usual, role] += 1
            if then.overloaded or outlook.strain(self._targets) <= MOVE_ABOVE or self._is_worth_it(then, outlook):
                then, kept = outlook, len(added)
            if outlook.strain(self._targets) <= MOVE_ABOVE and outlook.load <= ADD_DOWN_TO_LOAD:
                break
        if not kept:
            return Verdict(note=f"Predicted {problem}; nor would more workers be.")
        only_role = added[0] if len(set(added[:kept])) == 1 else None
        change = Scale(situation.model, len(situation.everyone) + kept, only_role)
        return Verdict(Advice(change, comparison(load, now, then, self._targets)))

    def _open_splits(self, situation: Situation) -> str:
        return "split that the pins allow" if any(worker.pin for worker in situation.workers) else "other split"

    def _allowance(self, situation: Situation, room: Room) -> tuple[int, str]:
        """How many workers it may add, and what stops it at that."""
        bounds = [(room.spare_devices, "no GPU is spare")]
        if (most := self._settings.max_added_workers) is not None:
            added = sum(worker.added_by == AUTOPILOT for worker in situation.everyone)
            bounds.append((most - added, f"max_added_workers is {most}"))
        if room.ceiling is not None:
            bounds.append((room.ceiling - len(situation.everyone), f"an operator scaled it down to {room.ceiling}"))
        return min(bounds)

    def _retire(self, situation: Situation, traffic: tuple[Workload, Outlook] | None) -> Advice | None:
        """As many of its own workers as one pool can spare."""
        for role in Role:
            surplus = self._surplus(situation.workers, role)
            if not surplus:
                continue
            if traffic is None:
                reason = "There is next to no traffic, so the workers that the autopilot added are not needed."
                return Advice(Scale(situation.model, len(situation.everyone) - len(surplus), role), reason)
            (load, now), count, then = traffic, 0, None
            while count < len(surplus):
                fewer = predict(situation.crew - _crew(situation, surplus[: count + 1]), load)
                if not self._is_harmless(now, fewer):
                    break
                count, then = count + 1, fewer
            if then:
                change = Scale(situation.model, len(situation.everyone) - count, role)
                return Advice(change, sufficiency(load, then))
        return None

    def _is_harmless(self, now: Outlook, fewer: Outlook) -> bool:
        """A target that is tight or missed however many workers there are must not keep them for ever."""
        return fewer.load <= RETIRE_BELOW and all(
            new <= RETIRE_BELOW or (new <= _UNCHANGED * old and (new <= MOVE_ABOVE or old > ADD_ABOVE))
            for old, new in zip(now.ratios(self._targets), fewer.ratios(self._targets), strict=True)
        )

    def _surplus(self, workers: list[WorkerStatus], role: Role) -> list[WorkerStatus]:
        pool = [worker for worker in workers if worker.role is role]
        configured = {Role.PREFILL: self._settings.min_prefill, Role.DECODE: self._settings.min_decode}.get(role, 0)
        least = max(1, configured, least_sizes(workers, by_autopilot=True)[role])
        return [worker for worker in pool if worker.added_by == AUTOPILOT and not worker.pin][
            : max(0, len(pool) - least)
        ]


def _of_backlog(verdict: Verdict) -> Verdict:
    advice, note = verdict
    return Verdict(advice and Advice(advice.change, f"{BACKLOG} {advice.reason}"), note and f"{BACKLOG} {note}")


def _crew(situation: Situation, workers: list[WorkerStatus]) -> Crew:
    return crew_of({worker.id: worker.role for worker in workers}, situation.hardware)
