"""What the console asks for before a reload or a scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from stoker_console.inputs import parse_seconds, parse_share, parse_source, parse_workers
from stoker_core.protocol import Role
from stoker_fleet.operation import Change, Reload, Scale

Value = TypeVar("Value")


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
class Form:
    title: str
    question: str
    fields: list[Field]
    change: Callable[[], Change]  # raises `ValueError`, naming the field


def reload_form(model: str) -> Form:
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


def scale_form(model: str, workers_now: int, spare_gpus: int) -> Form:
    workers = Field("Workers", f"{workers_now} now; spare GPUs: {spare_gpus}")
    role = Field("Role", "keep the proportions; or prefill, decode, mixed")

    def change() -> Scale:
        return Scale(model, workers.read(parse_workers), role.read_if_given(_parse_role))

    return Form("Scale", f"How many workers for {model}?", [workers, role], change)


def _parse_yes(typed: str) -> bool:
    if typed.lower() not in ("y", "yes", "n", "no"):
        raise ValueError(f"{typed!r} is neither yes nor no")
    return typed.lower().startswith("y")


def _parse_role(typed: str) -> Role:
    if typed.lower() not in list(Role):
        raise ValueError(f"{typed!r} is not prefill, decode or mixed")
    return Role(typed.lower())
