"""The list of requests."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from stoker_console.formatting import count, duration, percent
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, Captions, box, list_row
from stoker_console.ui.drawing.lines import Line, fit, fit_centre, fit_right, space, text, window, wrapped
from stoker_console.ui.drawing.palette import BAD, MUTED, TEXT, WARNING
from stoker_console.ui.figures.requests import slowest_phase, workers_of
from stoker_console.ui.panels.marks import utc_clock
from stoker_console.ui.panels.requests.marks import outcome_mark, phase_bar, phase_legend, phase_mark
from stoker_fleet.tracing import SHORT_ID_CHARS, RequestRecord

_GAP_COLUMNS = 2
_LEAST_BAR_COLUMNS = 14
_LONG_WAIT_S, _VERY_LONG_WAIT_S = 1.0, 5.0


class _Column(NamedTuple):
    heading: str
    width: int
    rank: int  # columns of a higher rank need a wider screen
    cell: Callable[[RequestRecord], Line]
    right: bool = False


def _wait(record: RequestRecord) -> Line:
    wait_s = record.longest_wait_s
    return text(duration(wait_s), BAD if wait_s >= _VERY_LONG_WAIT_S else WARNING if wait_s >= _LONG_WAIT_S else TEXT)


def _cached(record: RequestRecord) -> Line:
    known = record.ttft_s is not None and record.prompt_tokens
    return text(percent(record.cached_tokens / record.prompt_tokens if known else None), MUTED)


def short_id(record: RequestRecord) -> str:
    """The gateway's own ids are told apart by their start; a client's may not be."""
    return record.id[:SHORT_ID_CHARS] if record.id == record.key else record.id


_COLUMNS = (
    _Column("UTC", 8, 3, lambda record: text(utc_clock(record.arrived_at), MUTED)),
    _Column("STATE", 11, 0, lambda record: outcome_mark(record.outcome)),
    _Column("WAIT", 6, 0, _wait, right=True),
    _Column("IN", 8, 0, lambda record: phase_mark(slowest_phase(record))),
    _Column("TTFT", 6, 2, lambda record: text(duration(record.ttft_s)), right=True),
    _Column("TOOK", 6, 0, lambda record: text(duration(record.elapsed_s)), right=True),
    _Column("PROMPT", 6, 4, lambda record: text(count(record.prompt_tokens)), right=True),
    _Column("CACHED", 6, 5, _cached, right=True),
    _Column("OUT", 4, 1, lambda record: text(count(record.output_tokens)), right=True),
    _Column("WORKERS", 24, 2, lambda record: text(" → ".join(workers_of(record)))),
    _Column("TENANT", 9, 6, lambda record: text(record.tenant, MUTED)),
    _Column("MODEL", 21, 7, lambda record: text(record.model, MUTED)),
)


def request_rows(records: Sequence[RequestRecord], width: int, id_width: int) -> list[Line]:
    """The headings, then a row for each."""
    columns = [_Column("REQUEST", id_width, 0, lambda record: text(short_id(record))), *_COLUMNS]

    def room(rank: int) -> int:
        return width - sum(column.width + _GAP_COLUMNS for column in columns if column.rank <= rank)

    rank = max((c.rank for c in columns if room(c.rank) >= max(_LEAST_BAR_COLUMNS, width // 6)), default=0)
    shown, bar_width = [column for column in columns if column.rank <= rank], max(room(rank), 0)

    def row(cells: list[Line], bar: Line) -> Line:
        fitted = [(fit_right if c.right else fit)(cell, c.width) for c, cell in zip(shown, cells, strict=True)]
        return [segment for cell in fitted for segment in cell + space(_GAP_COLUMNS)] + bar

    headings = row([text(column.heading, MUTED) for column in shown], text("PHASES", MUTED))
    return [headings, *(row([c.cell(record) for c in shown], phase_bar(record, bar_width)) for record in records)]


def requests_box(
    records: Sequence[RequestRecord], selected: int, marks: Container[object], size: tuple[int, int], top: Captions
) -> list[Line]:
    width, height = size
    inner = width - FRAME_COLUMNS
    shown = window(len(records), selected, height - FRAME_ROWS - 1)
    id_width = max(SHORT_ID_CHARS, min(max(len(short_id(record)) for record in records), inner // 7))
    headings, *rows = request_rows([records[index] for index in shown], inner, id_width)
    position = text(f"{selected + 1} of {len(records)}", MUTED)
    drawn = box([headings], width, height, top, (phase_legend(inner), position))
    for index, row in zip(shown, rows, strict=True):
        drawn[2 + index - shown.start] = list_row(row, width, index == selected, records[index].key in marks)
    return drawn


def empty_box(sentences: Sequence[str], width: int, height: int, top: Captions) -> list[Line]:
    inner = width - FRAME_COLUMNS
    lines = [
        fit_centre(line, inner)
        for index, sentence in enumerate(sentences)
        for line in wrapped(sentence, min(inner, 72), MUTED if index else TEXT)[:4]
    ]
    return box([*[space()] * ((height - FRAME_ROWS - len(lines)) // 2), *lines], width, height, top)
