"""Each split of a model's workers, with the latency predicted for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, count, duration, percent, ratio
from stoker_console.ui.drawing.bars import HOLLOW, SOLID, meter
from stoker_console.ui.drawing.lines import Line, figure, fit, fit_right, joined, space, split_width, text, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.lead import Split
from stoker_console.ui.panels.marks import ROLE_STYLES, split_mark
from stoker_core.protocol import Role
from stoker_fleet.forecast import Forecast, SplitForecast
from stoker_fleet.operation import Rebalance
from stoker_fleet.planning.splits import NOT_FORECAST
from stoker_fleet.view import Targets

_SHAPES = {Role.PREFILL: SOLID, Role.DECODE: HOLLOW, Role.MIXED: "▣"}
_MOST_UNPREDICTED_SPLITS = 64  # a larger fleet's are evenly spaced
_VALUE_COLUMNS = 8
_VERDICT_COLUMNS = 12
_TAG_COLUMNS = 11
_WIDEST_BAR_COLUMNS = 41


@dataclass(frozen=True)
class Choice:
    split: Split
    predicted: SplitForecast | None
    current: bool
    best: bool


def list_choices(forecast: Forecast | None, now: Split) -> list[Choice]:
    """With no predictions, the splits are still offered."""
    predicted = {_split(each): each for each in forecast.splits} if forecast else {}
    workers = sum(now)
    sizes = range(1, workers, 1 + workers // _MOST_UNPREDICTED_SPLITS)
    splits = set(predicted) or {Split(0, 0, workers), *(Split(n, workers - n, 0) for n in sizes)}
    best = _split(forecast.best) if forecast and forecast.best else None
    ordered = sorted(splits | {now}, key=lambda split: (split.mixed, split.prefill)) if workers else []
    return [Choice(split, predicted.get(split), split == now, split == best) for split in ordered]


def predicted_effects(forecast: Forecast, change: Rebalance) -> list[str]:
    """For a preview that has no room for the table of splits."""
    now, asked = forecast.current, (change.prefill, change.decode)
    then = next((each for each in forecast.splits if (each.prefill, each.decode) == asked), None)
    if now is None or then is None:
        return [f"No prediction: {forecast.caveat}"] if forecast.caveat else []
    ttft = " → ".join(_latency(each.ttft_p90_s, each.overloaded) for each in (now, then))
    gaps = " → ".join(_latency(each.inter_token_p90_s, each.overloaded) for each in (now, then))
    effects = [f"Predicted p90 TTFT: {ttft}", f"Predicted p90 inter-token latency: {gaps}"]
    return [*effects, "That split would not keep up with this traffic"] if then.overloaded else effects


def traffic_lines(forecast: Forecast, width: int) -> list[Line]:
    unmeasured = forecast.caveat == NOT_FORECAST and not forecast.requests_per_s
    figures = [
        figure(count(None if unmeasured else forecast.requests_per_s), "requests/s", STRONG),
        figure(ratio(forecast.input_output_ratio), "input:output tokens", STRONG),
    ]
    together = joined(figures, 2 * width)
    return [together] if width_of(together) <= width else figures


def load_lines(forecast: Forecast, width: int) -> list[Line]:
    def line(role: Role) -> Line:
        share, style = forecast.pool_load[role], ROLE_STYLES[role]
        busy = fit_right(text(percent(share), STRONG), 5) + text(" busy", MUTED)
        return fit(text(role, style), 8) + meter(share, max(0, width - 18), style) + busy

    return [line(role) for role in Role if role in forecast.pool_load]


def targets_line(targets: Targets, width: int) -> Line:
    named = [("TTFT", targets.ttft_ms), ("inter-token", targets.inter_token_ms)]
    listed = ", ".join(f"{name} {duration(ms / 1000)}" for name, ms in named if ms)
    return joined([text(f"│ targets: {listed}" if listed else "the fleet file sets no targets", MUTED)], width)


def splits_table(choices: Sequence[Choice], targets: Targets, width: int) -> list[Line]:
    label_width = max((width_of(split_mark(choice.split)) for choice in choices), default=5)
    room = width - max(label_width, 5) - 2 * _VALUE_COLUMNS - _VERDICT_COLUMNS - _TAG_COLUMNS - 10
    picture_width = min(sum(choices[0].split), 32, room // 3) if choices and room >= 36 else 0
    bar_width = min((room - (picture_width + 2 if picture_width else 0)) // 2, _WIDEST_BAR_COLUMNS)
    steady = [choice.predicted for choice in choices if choice.predicted and not choice.predicted.overloaded]
    ttft = _Scale(targets.ttft_ms, max((each.ttft_p90_s for each in steady), default=0), bar_width)
    gaps = _Scale(targets.inter_token_ms, max((each.inter_token_p90_s for each in steady), default=0), bar_width)

    def row(choice: Choice) -> list[Line]:
        predicted = choice.predicted
        floor = bool(predicted and predicted.overloaded)
        tags = [text(" now ", BADGE) if choice.current else [], text(" best ", GOOD + BADGE) if choice.best else []]
        return [
            split_mark(choice.split),
            _picture(choice.split, picture_width),
            ttft.cell(predicted.ttft_p90_s if predicted else None, floor),
            gaps.cell(predicted.inter_token_p90_s if predicted else None, floor),
            _verdict(predicted),
            tags[0] + tags[1],
        ]

    second = "INTER-TOKEN p90" if bar_width >= 6 else " ITL p90"
    return table(["SPLIT", "", "TTFT p90", second, "", ""], [row(choice) for choice in choices], width)


@dataclass(frozen=True)
class _Scale:
    """A target is the middle of the bar. Without one, the slowest split that keeps up fills it."""

    target_ms: float | None
    slowest_s: float
    width: int

    def cell(self, seconds: float | None, floor: bool) -> Line:
        if seconds is None:
            return fit_right(text(UNKNOWN, MUTED), _VALUE_COLUMNS)
        if self.target_ms:
            share = seconds * 1000 / self.target_ms
            style = BAD if share > 1 else MUTED if floor else WARNING if share > 0.8 else GOOD
            half = (self.width - 1) // 2
            bar = meter(share, half, style) + text("│", MUTED) + meter(share - 1, half, style)
        else:
            style = MUTED if floor else TEXT
            bar = meter(seconds / self.slowest_s if self.slowest_s else 1, self.width, style)
        value = fit_right(text(_latency(seconds, floor), style), _VALUE_COLUMNS)
        return value + (space() + bar if self.width >= 5 else [])


def _latency(seconds: float, floor: bool) -> str:
    return ("≥" if floor else "") + duration(seconds)


def _verdict(predicted: SplitForecast | None) -> Line:
    if predicted and predicted.overloaded:
        return text("× overloaded", BAD)
    if predicted is None or predicted.meets_targets is None:
        return []
    return text("✓ on target", GOOD) if predicted.meets_targets else text("▲ misses", WARNING)


def _picture(split: Split, width: int) -> Line:
    widths = split_width(width, split) if sum(split) else [0, 0, 0]
    return [
        part
        for (role, shape), cells in zip(_SHAPES.items(), widths, strict=True)
        for part in text(shape * cells, ROLE_STYLES[role])
    ]


def _split(forecast: SplitForecast) -> Split:
    return Split(forecast.prefill, forecast.decode, forecast.mixed)
