"""The workers table, drawn a row at a time so that only visible rows cost anything."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

from stoker_console.formatting import UNKNOWN, count, duration, percent, short_version, size
from stoker_console.ui.drawing.bars import EMPTY, HOLLOW, SOLID, meter, stacked_meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, framed, list_row, top_edge
from stoker_console.ui.drawing.lines import Line, figure, fit, fit_right, joined, space, text, width_of
from stoker_console.ui.drawing.palette import BAD, BRAND, MUTED, STRONG, TEXT, WARNING, pressure
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import Worker, kv_shares
from stoker_console.ui.panels.marks import (
    CHANGING,
    PIN_MARKS,
    ROLE_STYLES,
    figure_mark,
    progress_mark,
    role_mark,
    state_mark,
    tier_fill,
)
from stoker_core.report import Progress, WorkerReport
from stoker_fleet import known
from stoker_fleet.state import State, WorkerRates

_SHORTEST_KV_BAR_COLUMNS = 24  # before optional columns are added


@dataclass(frozen=True)
class _Column:
    heading: str
    width: int
    cell: Callable[[Worker], Line]
    numeric: bool = True
    optional: bool = False

    def fitted(self, line: Line) -> Line:
        return fit_right(line, self.width) if self.numeric else fit(line, self.width)


def _reported(value: Callable[[WorkerReport], str]) -> Callable[[Worker], Line]:
    return lambda worker: figure_mark(value(report) if (report := known.native(worker.report)) else UNKNOWN)


def _rated(value: Callable[[WorkerRates], str]) -> Callable[[Worker], Line]:
    return lambda worker: figure_mark(value(rates) if (rates := worker.native_rates) else UNKNOWN)


def _queued(worker: Worker) -> Line:
    queued = known.queued(worker.report)
    return text(count(queued), WARNING) if queued else figure_mark(count(queued))


def _busy_meter(worker: Worker) -> Line:
    return meter(worker.busy_share, 10, ROLE_STYLES[worker.status.role])


def _restarts(worker: Worker) -> Line:
    restarts = known.restarts(worker.status)
    return text(count(restarts), WARNING if restarts else TEXT)


_FIGURES = (
    _Column("RUN", 3, lambda worker: figure_mark(count(known.running(worker.report)))),
    _Column("QUEUE", 5, _queued),
    _Column("TOK/S", 5, lambda worker: figure_mark(count(worker.tokens_per_s))),
    _Column("BUSY", 4, _rated(lambda rates: percent(rates.busy_share))),
    _Column("", 10, _busy_meter, optional=True),
    _Column("KV SIZE", 7, _reported(lambda report: size(report.kv.tiers.device.capacity_bytes or None)), optional=True),
    _Column("HOST", 4, _reported(lambda report: tier_fill(report.kv.tiers.host)), optional=True),
    _Column("DISK", 4, _reported(lambda report: tier_fill(report.kv.tiers.disk)), optional=True),
    _Column("KV IN/S", 7, _rated(lambda rates: size(round(rates.received_bytes_per_s))), optional=True),
    _Column("KV OUT/S", 8, _rated(lambda rates: size(round(rates.sent_bytes_per_s))), optional=True),
    _Column("RAM", 7, lambda worker: text(size(known.memory_bytes(worker.status))), optional=True),
    _Column("RESTARTS", 8, _restarts, optional=True),
    _Column("DEVICE", 6, _reported(lambda report: report.device or UNKNOWN), optional=True),
)
_SERVER_FIGURES = (  # where every worker is external, and most of the above would be n/a
    *_FIGURES[:3],
    _Column("PROMPT/S", 8, lambda worker: figure_mark(count(worker.prompt_tokens_per_s)), optional=True),
    _Column("OUTPUT/S", 8, lambda worker: figure_mark(count(worker.output_tokens_per_s)), optional=True),
    _Column("PREEMPTED", 9, lambda worker: figure_mark(count(known.preemptions(worker.report))), optional=True),
    _Column("RESTARTS", 8, _restarts, optional=True),
)


class WorkerRows:
    def __init__(self, fleet: FleetFigures, width: int) -> None:
        self._workers = fleet.workers
        self.width = width
        self._shows_reusable = not fleet.all_external
        self._gap = 1 if width < 100 else 2
        self._identity = _identity_columns(fleet, width)
        figures = _SERVER_FIGURES if fleet.all_external else _FIGURES
        self._figures = [column for column in figures if not column.optional]
        self._rest_width = width - FRAME_COLUMNS - self._total_width(self._identity)
        for column in figures[len(self._figures) :]:
            if self._rest_width - self._total_width([*self._figures, column]) < _SHORTEST_KV_BAR_COLUMNS:
                break
            self._figures.append(column)
        self._kv_width = self._rest_width - self._total_width(self._figures)
        self._drawn: dict[str, Line] = {}
        self.head = self._head()

    def rows(
        self, workers: Sequence[Worker], shown: range, selected: int | None, is_marked: Callable[[Worker], bool]
    ) -> list[Line]:
        """Blank past the last worker. The right edge has the scroll position."""
        thumb, lines = _thumb(shown, len(workers)), []
        for index in shown:
            body: Line = []
            chosen = marked = False
            if index < len(workers):
                body, chosen, marked = self._row(workers[index]), index == selected, is_marked(workers[index])
            elif index == 0:
                body = text("no worker matches the filter" if self._workers else "no workers", MUTED)
            line = list_row(body, self.width, chosen, marked)
            lines.append(line[:-1] + text("┃", BRAND) if index - shown.start in thumb else line)
        return lines

    def _head(self) -> list[Line]:
        """The top edge and the column headings."""
        legend = [
            figure(SOLID, "held"),
            figure(HOLLOW, "reusable") if self._shows_reusable else [],
            figure(EMPTY, "free"),
        ]
        headings = self._cells([*self._identity, *self._figures], lambda column: text(column.heading, MUTED))
        headings += fit(text("KV CACHE", MUTED), self._kv_width - 4) + text("HELD", MUTED)
        return [top_edge((self._title(), joined(legend, self.width, "  ")), self.width), framed(headings, self.width)]

    def _row(self, worker: Worker) -> Line:
        """Kept, since every key draws the visible rows again."""
        if worker.status.id not in self._drawn:
            line = self._cells(self._identity, lambda column: column.cell(worker))
            if worker.reporting and not worker.failing:
                line += self._cells(self._figures, lambda column: column.cell(worker))
                line += _replacement(worker, self._kv_width) or self._kv_bar(worker)
            else:
                line += _why_idle(worker, self._rest_width)
            self._drawn[worker.status.id] = line
        return self._drawn[worker.status.id]

    def _title(self) -> Line:
        states = Counter("stale" if worker.node.stale else worker.status.state for worker in self._workers)
        styles = {"ready": MUTED, "down": BAD, "stalled": BAD}
        tallies = [text(f"{amount:,} {state}", styles.get(state, WARNING)) for state, amount in sorted(states.items())]
        if replacing := sum(bool(worker.incoming) for worker in self._workers):
            tallies.append(text(f"{replacing:,} being replaced", CHANGING))
        pins = Counter(worker.status.pin for worker in self._workers)
        tallies += [text(f"{mark} {pins[pin]:,} {pin}", MUTED) for pin, mark in PIN_MARKS.items() if pins[pin]]
        return joined([text("Workers", STRONG), *tallies], self.width - FRAME_COLUMNS)

    def _cells(self, columns: Sequence[_Column], content: Callable[[_Column], Line]) -> Line:
        return [segment for column in columns for segment in column.fitted(content(column)) + space(self._gap)]

    def _total_width(self, columns: Sequence[_Column]) -> int:
        return sum(column.width + self._gap for column in columns)

    def _kv_bar(self, worker: Worker) -> Line:
        kv = kv_shares([worker.report]) if worker.report else None
        if kv is None:
            return text(UNKNOWN, MUTED)
        style = pressure(kv.held) if kv.crowded else ROLE_STYLES[worker.status.role]
        held = fit_right(text(percent(kv.held), style if kv.crowded else TEXT), 5)
        return stacked_meter(kv.held, kv.reusable, max(0, self._kv_width - 5), style) + held


def _thumb(shown: range, total: int) -> range:
    height, hidden = len(shown), total - len(shown)
    if hidden <= 0:
        return range(0)
    length = max(1, height * height // total)
    top = round((height - length) * min(1, shown.start / hidden))
    return range(top, top + length)


def _identity_columns(fleet: FleetFigures, width: int) -> list[_Column]:
    def named(heading: str, name: Callable[[Worker], str], most_columns: int) -> _Column:
        longest = max((cell_len(each[:most_columns]) for each in set(map(name, fleet.workers))), default=0)
        columns = max(len(heading), min(longest, most_columns))
        return _Column(heading, columns, lambda worker: text(name(worker)), numeric=False)

    node = named("NODE", lambda worker: worker.status.node, width // 9)
    columns = [
        named("WORKER", lambda worker: worker.status.id, width // 6),
        replace(node, cell=lambda worker: text(worker.status.node, MUTED)),
        _Column("ROLE", 9 if any(worker.status.pin for worker in fleet.workers) else 7, role_mark, numeric=False),
        _Column("STATE", 10, state_mark, numeric=False),
    ]
    if fleet.view.watch_only:  # its one node is where the console runs, not where the servers do
        columns[:2] = [named("WORKER", lambda worker: worker.status.id, width // 4)]
    if fleet.servers and (width >= 110 or fleet.view.watch_only):
        columns.insert(-2, named("ENGINE", lambda worker: _engine(worker, width), 18))
    if fleet.all_external and width >= 160:
        columns.insert(-2, named("URL", lambda worker: known.server_url(worker.status) or UNKNOWN, width // 6))
    if (
        width >= 100
        and not fleet.view.watch_only
        and len({worker.status.version for worker in fleet.workers} - {None}) > 1
    ):
        columns.insert(2, named("VERSION", lambda worker: short_version(worker.status.version), 8))
    if len(fleet.models) > 1 and width >= 110:
        columns.insert(2, named("MODEL", lambda worker: worker.status.model, width // 8))
    return columns


def _engine(worker: Worker, width: int) -> str:
    words = (known.engine_words(worker.status) or UNKNOWN) if worker.status.external else "stoker"
    return words if width >= 120 else words.partition(" ")[0]


def _replacement(worker: Worker, width: int) -> Line:
    if incoming := worker.incoming:
        version = f"{short_version(incoming.version)} " if width >= 30 else ""
        lead = text(f"→ {version}", CHANGING)
        return lead + progress_mark(incoming.progress, min(20, width - width_of(lead) - 17))
    return []


def _why_idle(worker: Worker, width: int) -> Line:
    node, status = worker.node, worker.status
    if node.stale:
        if node.age_s is None:
            return text("connecting to its node" if node.error is None else "its node is unreachable", MUTED)
        return text(f"was {status.state} {duration(node.age_s)} ago", MUTED)
    if worker.incoming and not status.error:
        return _replacement(worker, width)
    if status.state is State.LOADING:
        return _progress((status.report and status.report.loading) or Progress("starting"), width)
    if not status.error:
        return text("no reason given", MUTED)
    return text(status.error.removeprefix("restarts halted: ") if status.state is State.DOWN else status.error, BAD)


def _progress(progress: Progress, width: int) -> Line:
    phase = fit(text(progress.phase, WARNING), 12)
    if not progress.total_bytes:
        return phase + (text(size(progress.done_bytes), MUTED) if progress.done_bytes else [])
    share = progress.done_bytes / progress.total_bytes
    amounts = text(f" of {size(progress.total_bytes)}", MUTED)
    bar_width = max(0, min(40, width - width_of(phase) - 16))
    return phase + meter(share, bar_width, WARNING) + fit_right(text(percent(share)), 5) + amounts
