"""Nodes and their GPUs."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.nodes import SORTS, gpus_of, searched_words
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.nodes.layout import nodes_body
from stoker_console.ui.panels.nodes.page import node_page
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_fleet.abilities import refusal
from stoker_fleet.action import Verb
from stoker_fleet.incident import IncidentKind
from stoker_fleet.view import NodeView


class NodesScreen(ListScreen[str]):
    TAB = "Nodes"
    ALIASES = ("gpus",)
    INCIDENT_KINDS = (IncidentKind.GPU_FAULT, IncidentKind.LOST_NODE, IncidentKind.LEAD_DOWN)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d,enter", "describe", "details", tooltip="all about the node and its GPUs", id="node.details"),
        Binding("l", "logs", "logs", tooltip="the node's logs", id="node.logs"),
        Binding("C", "change_state('cordon')", "cordon", tooltip="cordon or uncordon the node", id="node.cordon"),
        Binding("D", "change_state('drain')", "drain", tooltip="drain it", id="node.drain"),
        Binding("R", "change_state('restart')", "restart", tooltip="restart its workers", id="node.restart"),
        Binding("P", "change_lead", "promote", show=False, tooltip="promote it: hand it the lead", id="node.promote"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[NodeView](lambda node: node.id, searched_words, SORTS)
        self._shown: list[NodeView] = []

    def row_keys(self) -> list[str]:
        self._shown = self._listing.arrange(self.desk.fleet.view.nodes)
        return [node.id for node in self._shown]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return nodes_body(self.desk.fleet.view, self._shown, index, self._listing.marks, width, height)

    def reveal(self, subject: str) -> None:
        """A node, or the one with that worker or GPU."""
        for node in self.desk.fleet.view.nodes:
            if subject in (node.id, *(worker.id for worker in node.workers), *(gpu.uuid for gpu in gpus_of(node))):
                self.selected, self._listing.filter = node.id, ""
                return

    def text_to_copy(self) -> str | None:
        return " ".join(self._marked()) or self.selected

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        view = self.desk.fleet.view
        workers = [worker for worker in view.workers if worker.node in (self._marked() or [self.selected or ""])]
        if action != "change_state" or not workers:
            return True
        return not all(refusal(view, worker, Verb(str(parameters[0]))) for worker in workers)

    def action_describe(self) -> None:
        if opened := next((node for node in self._shown if node.id == self.selected), None):

            def lines(width: int) -> list[Line]:
                view = self.desk.fleet.view
                return node_page(next((node for node in view.nodes if node.id == opened.id), opened), view.at, width)

            self.app.push_screen(Page("Node", lines))

    def action_logs(self) -> None:
        if self.selected:
            self.desk.go("Logs", self.selected)

    def action_change_state(self, verb: str) -> None:
        if chosen := self._marked() or list(filter(None, [self.selected])):
            self.desk.controls.act(Verb(verb), chosen)

    def action_change_lead(self) -> None:
        if self.selected:
            self.desk.controls.promote(self.selected)

    def _marked(self) -> list[str]:
        return [node.id for node in self.desk.fleet.view.nodes if self._listing.is_marked(node)]
