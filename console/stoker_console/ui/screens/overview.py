"""The first screen."""

from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer

from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.details import details_page
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.notices import notices_page
from stoker_console.ui.panels.overview import Layout, above_workers, below_workers, screen_layout
from stoker_console.ui.panels.workers import WorkerRows
from stoker_console.ui.screens.page import Page
from stoker_console.ui.widgets.lines import LinesView
from stoker_console.ui.widgets.worker_table import WorkerTable
from stoker_fleet.action import Verb
from stoker_fleet.view import FleetView

_FOOTER_ROWS = 1
_FLEET_CHANGING_ACTIONS = {"change_role", "act"}


class OverviewScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r,enter", "change_role", "role", id="worker.role"),
        Binding("C", "act('cordon')", "cordon", id="worker.cordon"),
        Binding("D", "act('drain')", "drain", id="worker.drain"),
        Binding("R", "act('restart')", "restart", id="worker.restart"),
        Binding("d", "describe", "details", show=False, id="worker.details"),
        Binding("e", "events", "events", show=False, id="fleet.events"),
        Binding("p", "freeze", "freeze", show=False, id="view.freeze"),
        Binding("escape", "thaw", show=False, id="view.thaw"),
    ]

    class RoleChangeWanted(Message):
        def __init__(self, worker_id: str) -> None:
            super().__init__()
            self.worker_id = worker_id

    class ActionWanted(Message):
        def __init__(self, verb: Verb, worker_id: str) -> None:
            super().__init__()
            self.verb = verb
            self.worker_id = worker_id

    def __init__(self, view: FleetView, session: Session) -> None:
        super().__init__()
        self._session = session
        self._latest = view
        self._fleet = FleetFigures(view)
        self._frozen = False
        self._above, self._table, self._below = LinesView(), WorkerTable(), LinesView()

    def compose(self) -> ComposeResult:
        yield from (self._above, self._table, self._below)
        yield Footer(show_command_palette=False)

    def show(self, view: FleetView) -> None:
        self._latest = view
        if not self._frozen:
            self._fleet = FleetFigures(view)
        self._draw()

    def on_mount(self) -> None:
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def on_worker_table_selection_moved(self) -> None:
        self._below.show(below_workers(self._fleet, self._table.selected, self._layout_now()))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self._session.readonly and action in _FLEET_CHANGING_ACTIONS)

    def action_change_role(self) -> None:
        if worker := self._table.selected:
            self.post_message(self.RoleChangeWanted(worker.status.id))

    def action_act(self, verb: str) -> None:
        if worker := self._table.selected:
            self.post_message(self.ActionWanted(Verb(verb), worker.status.id))

    def action_describe(self) -> None:
        if worker := self._table.selected:
            self.app.push_screen(Page("Worker", lambda width: details_page(worker, width)))

    def action_events(self) -> None:
        fleet = self._fleet
        self.app.push_screen(Page("Warnings and events (UTC)", lambda width: notices_page(fleet, width)))

    def action_freeze(self) -> None:
        self._frozen = not self._frozen
        self.show(self._latest)

    def action_thaw(self) -> None:
        self._frozen = False
        self.show(self._latest)

    def _layout_now(self) -> Layout:
        return screen_layout(self._fleet, self.app.size.width, self.app.size.height - _FOOTER_ROWS)

    def _draw(self) -> None:
        fleet, layout = self._fleet, self._layout_now()
        session = replace(self._session, frozen_for_s=self._latest.at - fleet.view.at if self._frozen else None)
        rows = WorkerRows(fleet, layout.width)
        self._above.show(above_workers(fleet, session, rows, layout))
        self._table.show(rows, layout.workers)
        self._below.show(below_workers(fleet, self._table.selected, layout))
