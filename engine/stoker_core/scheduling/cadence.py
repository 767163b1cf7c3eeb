"""How many plans a worker has in flight, and what they share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from stoker_core.cost import StepShape
from stoker_core.scheduling.sequence import Sequence


class Cadence(Protocol):
    @property
    def depth(self) -> int:
        """Plans in flight, at most."""

    @property
    def plans_ahead(self) -> bool:
        """Whether a stream's next step may be planned before its token is known."""

    def streams_per_plan(self, running: Collection[Sequence]) -> int: ...

    def timed_shape(self, own: StepShape, in_flight: Iterable[StepShape]) -> StepShape:
        """The work that a step's time is put down to."""

    def timed_from_s(self, planned_s: float, last_ended_s: float) -> float: ...


@dataclass(frozen=True)
class Pipelined:
    """Streams are dealt among as many plans as there are stages, so that each has one to work on."""

    depth: int = 1
    plans_ahead = False

    def streams_per_plan(self, running: Collection[Sequence]) -> int:
        if self.depth == 1:
            return len(running)
        return -(-sum(each.pending <= 1 and not each.fetching for each in running) // self.depth)

    def timed_shape(self, own: StepShape, in_flight: Iterable[StepShape]) -> StepShape:
        """A plan takes as long as all that is in the pipeline with it would, with the stages working side by side."""
        return sum(in_flight, own)

    def timed_from_s(self, planned_s: float, last_ended_s: float) -> float:
        return planned_s


class Overlapped:
    """Every stream is in the next plan too, which is queued on the device while this one runs."""

    depth = 2
    plans_ahead = True

    def streams_per_plan(self, running: Collection[Sequence]) -> int:
        return len(running)

    def timed_shape(self, own: StepShape, in_flight: Iterable[StepShape]) -> StepShape:
        return own

    def timed_from_s(self, planned_s: float, last_ended_s: float) -> float:
        return max(planned_s, last_ended_s)


ONE_AT_A_TIME = Pipelined()
