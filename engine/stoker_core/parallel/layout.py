"""A worker's ranks. Rank r is in pipeline stage r // tp, and holds slice r % tp of that stage's layers."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

MAX_RANKS = 64
Degree = Annotated[int, Meta(ge=1, le=MAX_RANKS)]


class Layout(Struct, frozen=True):
    tp: Degree = 1  # ranks in a stage
    pp: Degree = 1  # stages
    ep: Degree = 1  # groups of a stage's ranks; each holds some of the experts, and its ranks slice those

    @classmethod
    def asked(cls, tp: int, pp: int, ep: int) -> "Layout":
        """`ep` alone brings its own ranks, which then slice the attention too."""
        return cls(ep if tp == 1 else tp, pp, ep)

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def sampling_rank(self) -> int:
        """The first of the last stage. It has the logits, and a draft's weights and KV."""
        return self.ranks - self.tp

    @property
    def degrees(self) -> dict[str, int]:
        """Those above 1."""
        return {name: degree for name in self.__struct_fields__ if (degree := getattr(self, name)) > 1}

    @property
    def problem(self) -> str | None:
        """What is wrong with it, whatever the model."""
        if self.tp % self.ep:
            return f"ep {self.ep} does not divide tp {self.tp}: experts are dealt among a stage's ranks"
        return f"{self} has {self.ranks} ranks, and the most is {MAX_RANKS}" if self.ranks > MAX_RANKS else None

    def __str__(self) -> str:
        return " ".join(f"{name.upper()}{degree}" for name, degree in self.degrees.items()) or "TP1"


@dataclass(frozen=True)
class Place:
    layout: Layout
    rank: int
    layers: range

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp

    @property
    def index(self) -> int:
        """Within its stage."""
        return self.rank % self.layout.tp

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1


def slice_of(size: int, parts: int, index: int, unit: int = 1) -> range:
    """Part `index` of `size`, cut only at multiples of `unit`, and as evenly as that allows."""
    units = -(-size // unit)
    start, end = (min(size, -(-units * part // parts) * unit) for part in (index, index + 1))
    return range(start, end)
