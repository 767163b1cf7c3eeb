"""Which layouts of a model fit some devices, and which to prefer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from stoker_core.errors import StokerError
from stoker_core.parallel.footprint import Footprint, Setup, footprint
from stoker_core.parallel.layout import MAX_RANKS, Layout
from stoker_core.parallel.manifest import LayoutError

WANTED_TOKENS = 262_144  # a worker should hold one context of so many, or of the model's own if that is shorter
_LEAST_SUGGESTED_RANKS = 2
_ENDLESS_BYTES = 2**60
_THIN_EXPERT_COLUMNS = 1024  # a thinner slice of an expert multiplies poorly, so experts are then dealt out whole


@dataclass(frozen=True)
class Option:
    footprint: Footprint
    blocks: int  # 0 if it does not fit
    replicas: int

    @property
    def layout(self) -> Layout:
        return self.footprint.layout

    @property
    def kv_tokens(self) -> int:
        """Of one replica."""
        return self.blocks * self.footprint.kv_format.block_size


def options(setup: Setup, devices: int, device_bytes: int) -> list[Option]:
    """Every layout that divides the model and takes at most so many devices, best first."""
    found = []
    for layout in _candidates(setup, devices):
        with suppress(LayoutError):
            found.append(option(setup, layout, devices, device_bytes))
    wanted_tokens = min(setup.config.context_tokens, WANTED_TOKENS)

    def merit(each: Option) -> tuple[int, ...]:
        layout = each.layout
        return (
            -min(each.kv_tokens, wanted_tokens),
            0 if each.blocks else each.footprint.short_bytes(device_bytes),
            devices % layout.ranks,  # left idle
            layout.ranks,  # replicas need no collectives
            layout.pp,  # stages add to each token's latency
            _expert_merit(setup, layout),
        )

    return sorted(found, key=merit)


def option(setup: Setup, layout: Layout, devices: int, device_bytes: int) -> Option:
    found = footprint(setup, layout, device_bytes)
    return Option(found, found.blocks_within(device_bytes), devices // layout.ranks)


def require_fit(setup: Setup, layout: Layout, devices: int, device_bytes: int) -> Option:
    """Raises `StokerError` with the cause, and with a layout for so many devices that works."""
    try:
        if layout.ranks > devices:
            raise LayoutError(f"it needs {layout.ranks} GPUs, and there {'is' if devices == 1 else 'are'} {devices}")
        chosen = option(setup, layout, devices, device_bytes)
        if not chosen.blocks:
            raise LayoutError(shortfall(chosen.footprint, device_bytes))
    except LayoutError as error:
        remedy = _remedy(setup, layout, devices, device_bytes)
        raise StokerError(f"the layout {layout} cannot run this model: {error}. {remedy}") from error
    return chosen


def require_divides(setup: Setup, layout: Layout) -> None:
    """For before the devices are known."""
    if layout.ranks > 1 or layout.problem:
        require_fit(setup, layout, max(layout.ranks, _LEAST_SUGGESTED_RANKS), _ENDLESS_BYTES)


def shortfall(found: Footprint, device_bytes: int) -> str:
    fullest = max(found.fullest_ranks, key=lambda rank: rank.fixed_bytes)
    return (
        f"it does not fit: rank {fullest.place.rank} needs {_gib(fullest.weight_bytes)} for weights and "
        f"{_gib(fullest.fixed_bytes - fullest.weight_bytes)} of overhead, and has {_gib(device_bytes)}"
    )


def flags_of(layout: Layout) -> str:
    return " ".join(f"--{name} {degree}" for name, degree in layout.degrees.items()) or "--tp 1"


def fewest_devices(setup: Setup, more_than: int, device_bytes: int) -> Option | None:
    """A layout on the first power of two that is enough."""
    whole_bytes = footprint(setup, Layout(), device_bytes).weight_bytes
    for devices in (2**power for power in range(MAX_RANKS.bit_length())):
        layouts = [each for each in _candidates(setup, devices) if each.ranks == devices]
        layouts.sort(key=lambda each: (each.pp, _expert_merit(setup, each)))
        for layout in layouts if devices > more_than and devices * device_bytes > whole_bytes else ():
            with suppress(LayoutError):
                if (found := option(setup, layout, devices, device_bytes)).blocks:
                    return found
    return None


def _remedy(setup: Setup, asked: Layout, devices: int, device_bytes: int) -> str:
    fitting = [each for each in options(setup, devices, device_bytes) if each.blocks]
    if fitting:
        nearest = min(fitting, key=lambda each: abs(each.layout.ranks - asked.ranks)).layout
        return f"{nearest} works: {flags_of(nearest)}"
    if setup.device_type == "cuda" and (larger := fewest_devices(setup, devices, device_bytes)):
        return f"It takes {larger.layout.ranks} such GPUs, as {larger.layout}: {flags_of(larger.layout)}"
    return "No layout fits here"


def _expert_merit(setup: Setup, layout: Layout) -> int:
    mixture = setup.config.mixture
    return -layout.ep if mixture and mixture.width // layout.tp < _THIN_EXPERT_COLUMNS else layout.ep


def _candidates(setup: Setup, devices: int) -> Iterator[Layout]:
    """Those that leave no device idle, or take a power of two; with experts dealt out whole or not at all."""
    for ranks in range(1, min(devices, MAX_RANKS) + 1):
        if devices % ranks == 0 or ranks.bit_count() == 1:
            for tp in (tp for tp in range(1, ranks + 1) if ranks % tp == 0):
                yield Layout(tp, ranks // tp)
                if tp > 1 and setup.config.mixture:
                    yield Layout(tp, ranks // tp, tp)


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.0f} MiB"
