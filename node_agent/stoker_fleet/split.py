"""A share of one name's new requests, sent to another model. Every agent remembers it, and gateways follow."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.operation import Actor

SPLITS_PATH = "/v1/splits"


class Split(Struct, frozen=True):
    """A model has none until the fleet file or an operator gives it one."""

    model: str
    to: str  # "" once it is switched off
    percent: float
    serial: int = 0  # the highest one holds; the fleet file's is 0
    origin: str = ""  # what the fleet file said at the time; once that is edited, this no longer holds

    @property
    def words(self) -> str:
        return f"{self.percent:g}% to {self.to}" if self.to else "off"

    @property
    def shares(self) -> dict[str, float]:
        """By model, of the sides that may take requests."""
        shares = {self.model: 1 - self.percent / 100, self.to: self.percent / 100}
        return {side: share for side, share in shares.items() if share}


class SplitChange(Struct, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(max_length=4096)]
    to: Annotated[str, Meta(max_length=4096)]  # "" switches it off
    percent: Annotated[float, Meta(ge=0, le=100)]
    serial: Annotated[int, Meta(ge=1, le=2**53)]
    actor: Actor = ""


def latest_splits(heard: Iterable[Split], own: Iterable[Split] | None) -> dict[str, Split]:
    """By model. `own` are one node's: a split made under any other fleet file than that node's does not hold."""
    if own is not None:
        origins = {split.model: split.origin for split in own}
        heard = (split for split in heard if split.origin == origins.get(split.model, ""))
    return {split.model: split for split in sorted(heard, key=lambda each: (each.serial, each.to, each.percent))}


def split_problem(model: str, to: str, models: Collection[str], targets: Mapping[str, str]) -> str | None:
    """Why that split cannot be. `targets` says where each model is split to now."""
    for name in (model, to) if to else (model,):
        if name not in models:
            return f"there is no model {name!r}; use one of {', '.join(models)}"
    if to == model:
        return f"{model} cannot be split to itself"
    if onward := targets.get(to):
        return f"{to} is itself split to {onward}, and splits do not chain"
    if to and (source := next((name for name, target in targets.items() if target == model), None)):
        return f"{source} is split to {model}, and splits do not chain"
    return None


def check_splits(targets: Mapping[str, str], models: Collection[str]) -> None:
    """Of a fleet file. Raises `ValueError`."""
    for model, to in targets.items():
        if problem := split_problem(model, to, models, targets):
            raise ValueError(f"the split of {model}: {problem}")
