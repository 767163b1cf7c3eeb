"""Speculation: acceptance by position, tokens per step and the net gain."""

from collections.abc import Container, Sequence

from stoker_console.formatting import UNKNOWN, count
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.chart import Bar, chart
from stoker_console.ui.drawing.lines import Line, beside, figure, fit_centre, joined, space, text, wrapped
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, STRONG, TEAL, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.panels.marks import ROLE_STYLES
from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS, SpeculationReport
from stoker_fleet.speculation import Drafting, drafting_of, length_words, speculating
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetView

NONE_DRAFTS = "No worker speculates. Add --speculate ngram to `stoker up`, or speculate to a model in the fleet file."
_HEADINGS = ("WORKER", "ROLE", "LENGTH", "ACCEPTED", "TOK/STEP", "GAIN")
_WIDE_COLUMNS = 110
_WIDEST_BAR_COLUMNS = 12
_LABEL_ROWS = 2
_FEWEST_CHART_ROWS, _MOST_CHART_ROWS = 6, 16
_FEWEST_LIST_ROWS = 5
_MOST_FAILURES = 2
_EVEN_GAIN = 0.02  # within it, a gain or a loss is noise

Row = tuple[WorkerStatus, SpeculationReport]


def speculation_body(
    view: FleetView, rows: Sequence[Row], selected: int, marked: Container[int], width: int, height: int
) -> list[Line]:
    """The upper boxes are of the selected worker's model."""
    title, inner = text("Speculation", STRONG), width - FRAME_COLUMNS
    if not rows:
        empty = "No worker matches the filter." if speculating(view) else NONE_DRAFTS
        return box(wrapped(empty, inner, MUTED), width, height, (title, []))
    worker, report = rows[selected]
    drafting = drafting_of(view, worker.model)
    failed = [text(f"× {each.id}: {said.off_reason}", BAD) for each, said in speculating(view) if said.failed]
    summary = summary_lines(drafting, inner) + failed[:_MOST_FAILURES]
    lines = box(summary, width, FRAME_ROWS + len(summary), (title, text(worker.model, MUTED)))
    chart_rows = min(_MOST_CHART_ROWS, (height - len(lines)) * 3 // 5, height - len(lines) - _FEWEST_LIST_ROWS)
    if chart_rows >= _FEWEST_CHART_ROWS:
        top = text("Accepted, by position in the draft", STRONG), text("since the workers started", MUTED)
        lines += box(
            _positions(drafting.acceptance_by_position, inner, chart_rows - FRAME_ROWS), width, chart_rows, top
        )
    top = text("Workers", STRONG), []
    return lines + list_box(worker_table(rows, inner), selected, width, height - len(lines), top, _note(report), marked)


def summary_lines(drafting: Drafting, width: int) -> list[Line]:
    lengths = ", ".join(map(length_words, drafting.orders))
    now = [
        _gain(drafting.net_gain) + text(" net gain (estimated)", MUTED),
        figure(_per_step(drafting.tokens_per_step), "tokens a step", STRONG),
        text("length ", MUTED) + text(lengths, STRONG),
    ]
    ever = [
        text(", ".join(drafting.proposers)),
        figure(_accepted(drafting.accepted_tokens, drafting.drafted_tokens), "accepted"),
        figure(f"{drafting.drafted_tokens:,}", "drafted"),
    ]
    return [joined(now, width), joined(ever, width)]


def worker_table(rows: Sequence[Row], width: int) -> list[Line]:
    wide = width >= _WIDE_COLUMNS

    def cells(worker: WorkerStatus, report: SpeculationReport) -> list[Line]:
        length = f"auto: {report.length}" if report.order == AUTO else length_words(report.order)
        figures = [
            text(worker.id),
            text(worker.role, ROLE_STYLES[worker.role]),
            text("× failed", BAD) if report.failed else text(length),
            text(_accepted(report.accepted_tokens, report.drafted_tokens)),
            text(_per_step(report.tokens_per_step)),
            _gain(report.net_gain),
            text(count(report.drafted_tokens)),
        ]
        return [*figures, text(worker.model), text(report.proposer), _note(report)] if wide else figures

    headings = (*_HEADINGS, "DRAFTED", *(("MODEL", "PROPOSER", "") if wide else ()))
    return table(headings, [cells(*row) for row in rows], width, right=range(3, 7))


def _positions(shares: Sequence[float], width: int, height: int) -> list[Line]:
    if not (shares := shares[:MAX_DRAFT_TOKENS]):
        return [text("Nothing has been drafted yet.", MUTED)]
    columns = max(2, min(_WIDEST_BAR_COLUMNS, width // len(shares)))

    def column(position: int, share: float) -> list[Line]:
        bar = chart([Bar(share)] * (columns - 1), height - _LABEL_ROWS, 1.0, TEAL, None)
        labels = text(f"{share:.0%}", STRONG), text(str(position), MUTED)
        return [row + space() for row in (*bar, *(fit_centre(label, columns - 1) for label in labels))]

    return beside(*(column(position, share) for position, share in enumerate(shares, 1)))


def _note(report: SpeculationReport) -> Line:
    return text(report.off_reason, BAD if report.failed else MUTED) if report.off_reason else []


def _gain(gain: float | None) -> Line:
    if gain is None:
        return text(UNKNOWN, MUTED)
    style = GOOD if gain > 1 + _EVEN_GAIN else WARNING if gain < 1 - _EVEN_GAIN else STRONG
    return text(f"{gain:.2f}x", style + STRONG)


def _per_step(tokens: float | None) -> str:
    return UNKNOWN if tokens is None else f"{tokens:.2f}"


def _accepted(accepted: int, drafted: int) -> str:
    return f"{accepted / drafted:.0%}" if drafted else UNKNOWN
