"""The first screen."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from stoker_console.ui.panels.details import details_page
from stoker_console.ui.panels.overview import Layout, above_workers, below_workers, screen_layout
from stoker_console.ui.panels.workers import WorkerRows
from stoker_console.ui.screens.base import FOOTER_ROWS, Desk, FleetScreen
from stoker_console.ui.screens.page import Page
from stoker_console.ui.widgets.lines import LinesView
from stoker_console.ui.widgets.worker_table import WorkerTable
from stoker_fleet.action import Verb


class OverviewScreen(FleetScreen):
    TAB = "Fleet"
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
        self._above, self._table, self._below = LinesView(), WorkerTable(), LinesView()

    def compose(self) -> ComposeResult:
        yield from (self._above, self._table, self._below)
        yield Footer(show_command_palette=False)

    def draw(self) -> None:
        fleet, layout = self.desk.fleet, self._layout_now()
        rows = WorkerRows(fleet, layout.width)
        self._above.show(above_workers(fleet, self.session, rows, layout))
        self._table.show(rows, layout.workers)
        self._below.show(below_workers(fleet, self._table.selected, layout))

    def on_worker_table_selection_moved(self) -> None:
        self._below.show(below_workers(self.desk.fleet, self._table.selected, self._layout_now()))

    def action_look_closer(self) -> None:
        if incidents := self.desk.fleet.view.open_incidents:
            self.desk.go("Incidents", incidents[0].id)
        else:
            self.action_describe()

    def action_logs(self) -> None:
        if worker := self._table.selected:
            self.desk.go("Logs", worker.status.id)

    def action_change_role(self) -> None:
        if worker := self._table.selected:
            self.desk.controls.change_role(worker.status.id)

    def action_change_state(self, verb: str) -> None:
        if worker := self._table.selected:
            self.desk.controls.act(Verb(verb), worker.status.id)

    def action_change_model(self) -> None:
        if worker := self._table.selected:
            self.desk.controls.move_away(worker.status.id)

    def action_describe(self) -> None:
        if worker := self._table.selected:
            self.app.push_screen(Page("Worker", lambda width: details_page(worker, width)))

    def _layout_now(self) -> Layout:
        return screen_layout(self.desk.fleet, self.app.size.width, self.app.size.height - FOOTER_ROWS)
