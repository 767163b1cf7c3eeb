"""How fast KV moves between each two workers."""

from collections.abc import Hashable
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.formatting import duration
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import MUTED, STRONG, WARNING
from stoker_console.ui.figures.requests import missing_gateways, trace_reports, typical_s
from stoker_console.ui.figures.transfers import Cell, Grid
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.requests.grid import DETAIL_ROWS, details_box, fits, grid_box, grid_height
from stoker_console.ui.panels.requests.paths import paths_box
from stoker_console.ui.panels.requests.table import empty_box
from stoker_console.ui.polled import Polled
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.subject import subject_bindings
from stoker_core.words import counted
from stoker_fleet.action import Verb
from stoker_fleet.incident import IncidentKind
from stoker_fleet.tracing import ANY, WINDOW_S, TransferPath
from stoker_fleet.view import STALE_AFTER_S

_LEAST_PAUSE_S = 1.5  # its figures cover a minute
_PATHS_A_SECOND = 1000  # more of them are asked for less often
_OTHER_ROWS = 5 + DETAIL_ROWS  # the header, an incident, the news and the footer
_LEAST_PATHS_ROWS = 5
_MOST_WORKERS = 200  # of each kind, that could fit any terminal
_SORTS = {
    "time": lambda total: -typical_s(total),
    "failures": lambda total: -total.failed,
    "pulls": lambda total: -total.count,
    "name": lambda total: total.sender,
}


class TransfersScreen(ListScreen[str]):
    """Until the operator moves it, the cursor is on the worst sender or receiver."""

    TAB = "Transfers"
    ALIASES = ("xfer", "grid", "paths")
    INCIDENT_KINDS = (IncidentKind.SLOW_TRANSFER,)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "go_to_node", "node", tooltip="the node at the slower end", id="transfers.node"),
        Binding("right", "across(1)", "receiver", key_display="←→", tooltip="another receiver", id="transfers.right"),
        Binding("left", "across(-1)", show=False, id="transfers.left"),
        Binding("n", "regroup", "group", tooltip="by node or by worker", id="transfers.regroup"),
        *subject_bindings("transfers", "the slower end, or the marked senders")[::-1],
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[TransferPath](lambda total: total.sender, self._words, _SORTS)
        self._polled = Polled[list[TransferPath]](self)
        self._grid = Grid([])
        self._built_from: tuple[object, ...] = ()
        self._node_ids: dict[str, str] = {}  # by worker
        self._senders: list[str] = []
        self._by_node: bool | None = None  # None: if the workers do not fit
        self._receiver = ANY
        self._moved = False

    def reveal(self, subject: str) -> None:
        """A worker's or a node's row or column."""
        self._moved, self.selected, self._receiver = True, subject, subject

    def text_to_copy(self) -> str | None:
        return self._grid.end_at_fault(self._cursor)

    def selected_identity(self) -> Hashable | None:
        return None if self.selected == ANY else self.selected

    def draw(self) -> None:
        every_s = max(_LEAST_PAUSE_S, len(self._polled.value or ()) // _PATHS_A_SECOND)
        self._polled.keep_fresh(None, self._fetch, every_s)
        self._build()
        grid = self._grid
        totals = [total for sender in grid.senders if (total := grid.at((sender, ANY)))]
        self._senders = [total.sender for total in self._listing.arrange(totals)]
        if not self._moved:
            self.selected, self._receiver = grid.worst or (ANY, ANY)
        elif grid.senders:
            self.selected = self._as_shown(self.selected, grid.senders)
            self._receiver = self._as_shown(self._receiver, grid.receivers)
        super().draw()

    def row_keys(self) -> list[str]:
        return [ANY, *self._senders] if self._grid.senders else [self.selected or ANY]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        if not self._grid.senders:
            return empty_box(self._why_empty(), width, height, (text("KV transfers", STRONG), []))
        spare = height - DETAIL_ROWS - grid_height(self._grid.senders)
        paths = paths_box(self._grid, width, spare) if spare >= _LEAST_PATHS_ROWS else []
        size = (width, height - DETAIL_ROWS - len(paths))
        grid = grid_box(self._grid, self._senders, self._cursor, self._listing.marks, size, self._warning())
        return grid + paths + details_box(self._grid, self._cursor, self._node(), width)

    def action_move(self, rows: int) -> None:
        self._moved = True
        super().action_move(rows)

    def action_across(self, step: int) -> None:
        columns = [ANY, *self._grid.receivers]
        at = columns.index(self._receiver) if self._receiver in columns else 0
        self._moved, self._receiver = True, columns[max(0, min(at + step, len(columns) - 1))]
        self.draw()

    def action_regroup(self) -> None:
        self._by_node, self._moved = not self._grid.by_node, False
        self.draw()

    def action_go_to_node(self) -> None:
        if node_id := self._node():
            self.desk.go("Nodes", node_id)
        elif end := self._grid.end_at_fault(self._cursor):
            self.desk.controls.tell(f"{end} has left the fleet", "warning")

    def action_change_state(self, verb: str) -> None:
        end = self._grid.end_at_fault(self._cursor)
        if subjects := sorted(map(str, self._listing.marks)) or ([end] if end else []):
            self.desk.controls.act(Verb(verb), subjects)
        else:
            self.desk.controls.tell("Select a sender or a receiver first", "warning")

    @property
    def _cursor(self) -> Cell:
        return self.selected or ANY, self._receiver

    async def _fetch(self) -> list[TransferPath]:
        return await self.desk.source.requests.transfers()

    def _build(self) -> None:
        """Only when something has changed, since a key press must not pay for it."""
        fleet, paths, (width, height) = self.desk.fleet, self._polled.value, self.app.size
        made_of = (fleet if paths is None else paths, self._by_node, width, height)
        if self._built_from and made_of[0] is self._built_from[0] and made_of[1:] == self._built_from[1:]:
            return
        self._built_from = made_of
        if paths is None:
            paths = [path for report in trace_reports(fleet.view) for path in report.paths]
        self._node_ids = {worker.id: node.id for node in fleet.view.nodes for worker in node.workers}
        hopeless = max(len({path.sender for path in paths}), len({path.receiver for path in paths})) > _MOST_WORKERS
        if self._by_node is False or (self._by_node is None and not hopeless):
            self._grid = Grid(paths)
            if self._by_node is False or fits(self._grid, width, height - _OTHER_ROWS):
                return
        self._grid = Grid(paths, self._node_ids)

    def _as_shown(self, name: str | None, names: list[str]) -> str:
        """A worker's node stands for it, and a node's first worker for the node."""
        if name in names:
            return str(name)
        node_id = self._node_ids.get(name or "")
        return next((each for each in names if each == node_id or self._node_ids.get(each) == name), ANY)

    def _words(self, total: TransferPath) -> str:
        return f"{total.sender} {self._node_ids.get(total.sender, '')}"

    def _node(self) -> str | None:
        end = self._grid.end_at_fault(self._cursor)
        return end if self._grid.by_node and end in self._node_ids.values() else self._node_ids.get(end or "")

    def _warning(self) -> Line:
        polled, view = self._polled, self.desk.fleet.view
        if polled.value is None:
            reports = trace_reports(view)
            shown, known = sum(len(each.paths) for each in reports), sum(each.path_count for each in reports)
            sample = f"{shown} of {known:,} paths" if shown < known else ""
            if polled.error:
                return text(f"no gateway answers: {sample or 'all'} as last reported", WARNING)
            return text(f"a sample: {sample}", MUTED) if sample else []
        if polled.error or polled.age_s > STALE_AFTER_S + len(polled.value) // _PATHS_A_SECOND:
            return text(f"no answer: {duration(max(polled.age_s, 1))} old", WARNING)
        missing = missing_gateways(view)
        return text(f"{counted(missing, 'gateway')} missing", WARNING) if missing else []

    def _why_empty(self) -> list[str]:
        if self._polled.error:
            return ["Transfers are not known", self._polled.error]
        when = "A request's KV moves when one worker computes its prompt and another generates its answer."
        return [f"No KV has moved in the last {WINDOW_S} s", when]
