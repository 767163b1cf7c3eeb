"""One request: its figures, a waterfall of its spans, and why it went where it did."""

from collections.abc import Sequence

from stoker_console.formatting import duration, size
from stoker_console.route_words import BECAUSE, describe_bid
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_row
from stoker_console.ui.drawing.lines import (
    Line,
    clip,
    figure,
    fit,
    fit_right,
    hanging,
    joined,
    space,
    spread,
    text,
    window,
)
from stoker_console.ui.drawing.palette import BAD, BRAND, FAINT, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.requests import Suspect, slowest_span
from stoker_console.ui.panels.marks import utc_clock
from stoker_console.ui.panels.requests.marks import PHASE_GLYPHS, PHASE_STYLES, outcome_mark, phase_mark
from stoker_core.words import counted, noun_for
from stoker_fleet.tracing import Outcome, RequestRecord, Span

SUSPECTS_ROWS = FRAME_ROWS + 2

_LABEL_COLUMNS = 10
_TIME_COLUMNS = 7
_LEAST_SPAN_ROWS = 5


def summary(record: RequestRecord, width: int) -> list[Line]:
    times = [
        figure(duration(record.ttft_s), "to the first token"),
        figure(duration(record.longest_wait_s), "longest wait"),
        figure(duration(record.elapsed_s), "so far" if record.outcome is Outcome.RUNNING else "in all"),
    ]
    tokens = [
        figure(f"{record.prompt_tokens:,}", noun_for(record.prompt_tokens, "prompt token")),
        figure(f"{record.cached_tokens:,}", "cached") if record.ttft_s is not None else [],
        figure(f"{record.output_tokens:,}", "out"),
        text(record.tenant, MUTED),
        text(record.model, MUTED),
    ]
    lines = [joined(times + tokens, width)] if width >= 150 else [joined(times, width), joined(tokens, width)]
    style = BAD if record.outcome is Outcome.FAILED else WARNING
    return lines + (hanging(text("× ", style), record.error, width, style)[:2] if record.error else [])


def waterfall(record: RequestRecord, width: int) -> tuple[Line, list[list[Line]]]:
    """The scale, and the lines of each span."""
    where_width = min(max((len(_where(span)) for span in record.spans), default=0), width // 3) + 1
    lead_width = _LABEL_COLUMNS + where_width + _TIME_COLUMNS + 2
    bar_width, slowest = max(width - lead_width, 1), slowest_span(record)
    headings = fit(text("PHASE", MUTED), _LABEL_COLUMNS) + fit(text("WHERE", MUTED), where_width)
    scale = spread(text("0", MUTED), text(duration(record.elapsed_s), MUTED), bar_width)
    blocks = []
    for index, span in enumerate(record.spans):
        took = text(duration(record.end_of(span) - span.start_s), STRONG if index == slowest else TEXT)
        lead = fit(phase_mark(span.phase), _LABEL_COLUMNS) + fit(clip(text(_where(span)), where_width - 1), where_width)
        note = _note(span)
        style = WARNING if span.note and "failed" in span.note else MUTED
        notes = hanging(space(_LABEL_COLUMNS) + text("└ ", FAINT), note, width, style)[:2] if note else []
        blocks.append([lead + fit_right(took, _TIME_COLUMNS) + space(2) + _bar(record, span, bar_width), *notes])
    return headings + fit_right(text("TOOK", MUTED), _TIME_COLUMNS) + space(2) + scale, blocks


def routing(record: RequestRecord, width: int, rows: int = 6) -> list[Line]:
    """The reason, and the bids if they fit in `rows`."""

    def labelled(label: str, content: str, plain: bool = False) -> list[Line]:
        return hanging(fit(text(label, MUTED), _LABEL_COLUMNS), content, width, TEXT if plain else MUTED)[:2]

    if (route := record.route) is None:
        return labelled("routed", "The reason is recorded with a request's first token.")
    lines = labelled("routed", f"to {route.chosen.worker} because {BECAUSE[route.reason]}", plain=True)
    for label, bid in (("chosen", route.chosen), ("next best", route.runner_up)):
        if bid is None or len(longer := lines + labelled(label, describe_bid(bid))) > rows:
            break
        lines = longer
    return lines


def timeline_rows(record: RequestRecord, width: int) -> int:
    """The height at which `timeline_box` leaves nothing out."""
    inner = width - FRAME_COLUMNS
    spans = sum(map(len, waterfall(record, inner)[1]))
    return FRAME_ROWS + len(summary(record, inner)) + 2 + spans + 1 + len(routing(record, inner))


def timeline_box(
    record: RequestRecord, width: int, height: int, selected: int | None = None, warning: Line | None = None
) -> list[Line]:
    """Short of rows, the gaps go first, then the bids, and then the spans scroll."""
    inner, room = width - FRAME_COLUMNS, height - FRAME_ROWS
    above, (scale, blocks) = summary(record, inner), waterfall(record, inner)
    spans = [line for block in blocks for line in block]
    below = routing(record, inner, room - len(above) - 1 - len(spans))
    spare = room - len(above) - 1 - len(spans) - len(below)
    gap: list[Line] = [[]]
    above, below = [*above, *gap * (spare > 1), scale], gap * (spare > 0) + below
    focus = sum(map(len, blocks[: slowest_span(record) if selected is None else selected]))
    shown = window(len(spans), focus, max(room - len(above) - len(below), min(_LEAST_SPAN_ROWS, room - len(above))))
    title = text("Request ", MUTED) + clip(text(record.id, STRONG), inner - 38)
    state = text(f"{utc_clock(record.arrived_at)} UTC  ", MUTED) + outcome_mark(record.outcome)
    more = text(counted(len(spans) - len(shown), "more line"), MUTED) if len(shown) < len(spans) else []
    drawn = box(
        [*above, *spans[shown.start : shown.stop], *below], width, height, (title, state), (warning or [], more)
    )
    if selected is not None and focus in shown and (row := 1 + len(above) + focus - shown.start) < height - 1:
        drawn[row] = list_row(spans[focus], width, selected=True)
    return drawn


def suspects_box(suspects: Sequence[Suspect], chosen: int, width: int) -> list[Line]:
    """Where Enter leads."""
    node_width = min(max(len(suspect.node or "gone") for suspect in suspects), width // 4) + 2
    lines = [
        (text("⏎ ", BRAND) if index == chosen else space(2))
        + fit(clip(text(each.node or "gone", STRONG if index == chosen else MUTED), node_width - 2), node_width)
        + text(each.why, TEXT if index == chosen else MUTED)
        for index, each in enumerate(suspects)
    ]
    hint = text("←→ the other end", MUTED) if len(suspects) > 1 else []
    return box(lines, width, SUSPECTS_ROWS, (text("Where that time went", STRONG), hint))


def _where(span: Span) -> str:
    return f"{span.sender} → {span.worker}" if span.sender else span.worker or "gateway"


def _note(span: Span) -> str:
    moved = f"{size(span.moved_bytes)} moved" if span.moved_bytes else ""
    return "; ".join(filter(None, (span.note, moved)))


def _bar(record: RequestRecord, span: Span, width: int) -> Line:
    per_s = width / record.elapsed_s if record.elapsed_s > 0 else 0.0
    first = max(0, min(round(span.start_s * per_s), width - 1))
    cells = max(1, min(round(record.end_of(span) * per_s), width) - first)
    bar = text(PHASE_GLYPHS[span.phase] * cells, PHASE_STYLES[span.phase])
    return text("·" * first, FAINT) + bar + text("·" * (width - first - cells), FAINT)
