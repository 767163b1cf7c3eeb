"""What the console asks for before a reload, a scaling or a change to the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from stoker_console.inputs import parse_percent, parse_seconds, parse_share, parse_source, parse_workers
from stoker_core.cache_report import TierName
from stoker_core.protocol import Role
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.operation import Change, Reload, Scale
from stoker_fleet.sizes import parse_size
from stoker_fleet.split import Split
from stoker_fleet.state import WorkerStatus

Value = TypeVar("Value")
Asked = TypeVar("Asked")


@dataclass
class Field:
    label: str
    hint: str
    typed: str = ""

    def read(self, parse: Callable[[str], Value]) -> Value:
        try:
            return parse(self.typed.strip())
        except ValueError as error:
            raise ValueError(f"{self.label}: {error}") from None

    def read_if_given(self, parse: Callable[[str], Value]) -> Value | None:
        return self.read(parse) if self.typed.strip() else None


@dataclass(frozen=True)
class Form(Generic[Asked]):
    title: str
    question: str
    fields: list[Field]
    change: Callable[[], Asked]  # raises `ValueError`, naming the field


def reload_form(model: str) -> Form[Change]:
    usual = Reload(model, "")
    source = Field("Source", "a Hugging Face id or a folder")
    share = Field("Canary share", "none; or such as 10%")
    canary = Field("Canary for", f"{usual.canary_s:g} seconds")
    swap = Field("Always swap", "no: load beside the old weights where they fit")
    drain = Field("Drain for", f"{usual.drain_s:g} seconds, then a swap is called off")

    def change() -> Reload:
        if canary.typed.strip() and not share.typed.strip():
            raise ValueError(f"{canary.label}: it needs a canary share")
        return Reload(
            model,
            source.read(parse_source),
            share.read_if_given(parse_share),
            canary.read_if_given(parse_seconds) or usual.canary_s,
            swap.read_if_given(_parse_yes) or False,
            drain.read_if_given(parse_seconds) or usual.drain_s,
        )

    return Form("Reload", f"New weights for {model}", [source, share, canary, swap, drain], change)


def scale_form(model: str, workers_now: int, spare_gpus: int) -> Form[Change]:
    workers = Field("Workers", f"{workers_now} now; spare GPUs: {spare_gpus}")
    role = Field("Role", "keep the proportions; or prefill, decode, mixed")

    def change() -> Scale:
        return Scale(model, workers.read(parse_workers), role.read_if_given(_parse_role))

    return Form("Scale", f"How many workers for {model}?", [workers, role], change)


def split_form(model: str, others: Sequence[str], now: Split | None) -> Form[tuple[str, float]]:
    """It gives the other model, or "" to end the split, and that model's share."""
    usual = now.to if now else others[0] if len(others) == 1 else ""
    share = Field("Share", f"0% to 100%, or off; now {now.words if now else 'off'}")
    to = Field("To", usual or f"one of {', '.join(others)}")

    def parse_other(typed: str) -> str:
        if (typed or usual) not in others:
            raise ValueError(f"give one of {', '.join(others)}")
        return typed or usual

    def change() -> tuple[str, float]:
        return ("", 0.0) if share.typed.strip().lower() == "off" else (to.read(parse_other), share.read(parse_percent))

    return Form("Split", f"How much of {model} should another model take?", [share, to], change)


def cache_form(verb: CacheVerb, worker: WorkerStatus | None) -> Form[CacheChange]:
    """Of one worker, or of the whole fleet."""
    target, usual = worker.id if worker else None, CacheChange(verb)
    others = ", or cluster" if verb is CacheVerb.FLUSH and not worker else ""
    tier = Field("Tier", f"device, host and disk; or one of them{others}")
    size = Field("Size", "such as 8GiB; for disk, a node's; 0 is off")
    keep = Field("Keep", f"{usual.keep_share:.0%} of what each tier holds")

    def resize() -> CacheChange:
        name = tier.read(_parse_tier)
        owner = worker.node if worker and name is TierName.DISK else target  # a node's workers share one cap
        return CacheChange(verb, owner, name, size.read(parse_size))

    def drop() -> CacheChange:
        name = tier.read_if_given(_parse_tier)
        return CacheChange(verb, target, name, keep_share=keep.read_if_given(parse_share) or usual.keep_share)

    title = verb.capitalize()
    question = f"{title} the cache of {target or 'every worker'}"
    if verb is CacheVerb.RESIZE:
        tier.hint = "device, host or disk"
        return Form(title, question, [tier, size], resize)
    return Form(title, question, [tier, keep] if verb is CacheVerb.TRIM else [tier], drop)


def _parse_tier(typed: str) -> TierName:
    if typed.lower() not in list(TierName):
        raise ValueError(f"{typed!r} is not device, host, disk or cluster" if typed else "give device, host or disk")
    return TierName(typed.lower())


def _parse_yes(typed: str) -> bool:
    if typed.lower() not in ("y", "yes", "n", "no"):
        raise ValueError(f"{typed!r} is neither yes nor no")
    return typed.lower().startswith("y")


def _parse_role(typed: str) -> Role:
    if typed.lower() not in list(Role):
        raise ValueError(f"{typed!r} is not prefill, decode or mixed")
    return Role(typed.lower())
