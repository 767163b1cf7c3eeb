"""The first screen."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from textual import events
from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import SORTS, Worker, searched_words
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.details import details_page
from stoker_console.ui.panels.overview import Overview, screen_layout
from stoker_console.ui.screens.base import FOOTER_ROWS, Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.external import Ability
from stoker_fleet.abilities import refusal
from stoker_fleet.action import Verb

_RESORT_S = 10.0
_WHEEL_ROWS = 3


class OverviewScreen(ListScreen[str]):
    """The selection is a worker's id. A mark is for one of its processes, so it does not outlive a restart."""

    TAB = "Fleet"
    ALIASES = ("workers", "overview")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "look_closer", "open", tooltip="the top incident, or else the worker", id="fleet.open"),
        Binding("l", "logs", "logs", tooltip="the worker's logs", id="worker.logs"),
        Binding("r", "change_role", "role", tooltip="change the worker's role", id="worker.role"),
        Binding("C", "change_state('cordon')", "cordon", tooltip="cordon or uncordon it", id="worker.cordon"),
        Binding("D", "change_state('drain')", "drain", tooltip="drain it", id="worker.drain"),
        Binding("R", "change_state('restart')", "restart", tooltip="restart it", id="worker.restart"),
        Binding("P", "change_state('pin')", "pin", tooltip="pin it in its role, or unpin it", id="worker.pin"),
        Binding("M", "change_model", show=False, tooltip="move it to another model", id="worker.move"),
        Binding("d", "describe", show=False, tooltip="all the worker's details", id="worker.details"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        sorts = {name: self._calm(key) for name, key in SORTS.items()}
        self.listing = self._listing = Listing(lambda worker: worker.identity, searched_words, sorts)
        self._shown: list[Worker] = []
        self._ids: list[str] = []
        self._arranged_for: tuple[object, ...] = ()
        self._as_last_sorted: dict[str, Worker] = {}
        self._sorted_at = 0.0
        self._overview: Overview | None = None
        self._drawn_for: tuple[object, ...] = ()
        self._first = 0  # the index of the top row
        self._body_y = 0

    def row_keys(self) -> list[str]:
        fleet, listing = self.desk.fleet, self._listing
        if (wanted := (fleet, listing.filter, listing.sort, listing.reverse)) != self._arranged_for:
            self._take_figures_to_sort_by(fleet, anew=wanted[1:] != self._arranged_for[1:])
            self._shown = listing.arrange(sorted(fleet.workers, key=lambda worker: not worker.failing))
            self._ids, self._arranged_for = [worker.status.id for worker in self._shown], wanted
        return self._ids

    def body(self, index: int, width: int, height: int) -> list[Line]:
        fleet = self.desk.fleet
        wanted = (fleet, width, height, self.session.readonly)
        if self._overview is None or wanted != self._drawn_for:
            self._overview, self._drawn_for = Overview(fleet, self.session, screen_layout(fleet, width, height)), wanted
        rows = self._overview.layout.workers
        self._first = max(0, min(max(self._first, index - rows + 1), index, len(self._shown) - rows))
        self._body_y = self.app.size.height - FOOTER_ROWS - height
        return self._overview.lines(self._shown, self._first, index, self._listing.is_marked)

    def reveal(self, subject: str) -> None:
        """A worker, or a node's first."""
        workers = self.desk.fleet.workers
        if worker := next((each for each in workers if subject in (each.status.id, each.node.id)), None):
            self.selected, self._listing.filter = worker.status.id, ""

    def selected_identity(self) -> Hashable | None:
        return worker.identity if (worker := self._worker()) else None

    def text_to_copy(self) -> str | None:
        return self.selected

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        worker, view = self._worker(), self.desk.fleet.view
        if worker is None:
            return True
        if action == "change_state":  # marked workers are judged by their preview
            return bool(self._listing.marks) or not refusal(view, worker.status, Verb(str(parameters[0])))
        if action == "change_role":
            return not refusal(view, worker.status, Ability.ROLE)
        return not (action == "change_model" and worker.status.external)

    def on_click(self, event: events.Click) -> None:
        if self._overview is None:
            return
        row = event.screen_y - self._body_y - self._overview.first_worker_row
        if 0 <= row < min(self._overview.layout.workers, len(self._ids) - self._first):
            self.selected = self._ids[self._first + row]
            self.draw()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(_WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-_WHEEL_ROWS)

    def action_look_closer(self) -> None:
        if incidents := self.desk.fleet.view.open_incidents:
            self.desk.go("Incidents", incidents[0].id)
        else:
            self.action_describe()

    def action_logs(self) -> None:
        if self.selected:
            self.desk.go("Logs", self.selected)

    def action_change_role(self) -> None:
        if self.selected:
            self.desk.controls.change_role(self.selected)

    def action_change_state(self, verb: str) -> None:
        marked = [worker.status.id for worker in self.desk.fleet.workers if self._listing.is_marked(worker)]
        if marked and Verb(verb) is not Verb.PIN:
            self.desk.controls.act(Verb(verb), marked)
        elif self.selected:
            self.desk.controls.act(Verb(verb), [self.selected])

    def action_change_model(self) -> None:
        if self.selected:
            self.desk.controls.move_away(self.selected)

    def action_describe(self) -> None:
        if worker := self._worker():
            self.app.push_screen(Page("Worker", lambda width: details_page(worker, width)))

    def _worker(self) -> Worker | None:
        return next((worker for worker in self._shown if worker.status.id == self.selected), None)

    def _calm(self, key: Callable[[Worker], Any]) -> Callable[[Worker], Any]:
        """Rows that moved with every report could not be read."""
        return lambda worker: key(self._as_last_sorted.get(worker.status.id, worker))

    def _take_figures_to_sort_by(self, fleet: FleetFigures, anew: bool) -> None:
        if anew or abs(fleet.view.at - self._sorted_at) >= _RESORT_S:
            self._as_last_sorted = {worker.status.id: worker for worker in fleet.workers} if self._listing.sort else {}
            self._sorted_at = fleet.view.at
