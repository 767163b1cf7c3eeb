"""What is wrong, why, and the fix."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.listing import Listing
from stoker_console.ui.log_feed import LogFeed
from stoker_console.ui.panels.incident import incident_lines
from stoker_console.ui.panels.incident_board import Board, board_lines
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_console.ui.screens.subject import subject_bindings
from stoker_console.ui.triage import TriageControls
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.config import GATEWAY_ID
from stoker_fleet.incident import (
    Incident,
    IncidentKind,
    IncidentsQuery,
    Severity,
)
from stoker_fleet.incident_text import in_order, kind_name, ticket_lines
from stoker_fleet.view import FleetSource

_KEPT_INCIDENTS = 500
_REREAD_S = 15.0
_LOG_TICK_S = 0.25
_LOG_DEPTH = 60
_NEED_AN_INCIDENT = {"evidence", "logs", "change_owner", "change_silence", "change_notes", "change_state"}
EVIDENCE_TABS = {
    IncidentKind.TRAFFIC_SHIFT: "Pools",
    IncidentKind.STALLED_WORKER: "Fleet",
    IncidentKind.CRASH_LOOP: "Logs",
    IncidentKind.LOST_NODE: "Nodes",
    IncidentKind.LEAD_DOWN: "Nodes",
    IncidentKind.GATEWAY_DOWN: "Logs",
    IncidentKind.KV_PRESSURE: "Cache",
    IncidentKind.LEAKED_LEASES: "Cache",
    IncidentKind.HIT_RATE_COLLAPSE: "Cache",
    IncidentKind.FULL_DISK: "Cache",
    IncidentKind.SLOW_TRANSFER: "Transfers",
    IncidentKind.BAD_CANARY: "Models",
    IncidentKind.GPU_FAULT: "Nodes",
    IncidentKind.QUEUE_BACKLOG: "Queue",
    IncidentKind.SERVER_DOWN: "Fleet",
    IncidentKind.LONG_QUEUE: "Fleet",
    IncidentKind.MISSED_TARGET: "Fleet",
}
_SORTS: dict[str, Callable[[Incident], object]] = {
    "newest": lambda incident: -incident.opened_at,
    "severity": lambda incident: incident.severity is not Severity.CRITICAL,
    "kind": lambda incident: incident.kind,
    "subject": lambda incident: (incident.subject is None, incident.subject or ""),
}


def _words(incident: Incident) -> str:
    state = "open" if incident.closed_at is None else "closed"
    names = (incident.id, incident.kind, kind_name(incident.kind), incident.subject or "", *incident.workers)
    return " ".join((state, incident.severity, incident.summary, *names))


def _log_target(incident: Incident) -> str | None:
    """Of what befalls a whole fleet, the node that noticed says most."""
    subject = GATEWAY_ID if incident.kind is IncidentKind.GATEWAY_DOWN else incident.subject
    return subject or incident.reported_by or None


class IncidentsScreen(ListScreen[str]):
    TAB = "Incidents"
    ALIASES = ("alerts", "pages")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("A", "change_as_advised", "fix", tooltip="preview its fix", id="incident.fix"),
        Binding("enter", "evidence", "evidence", tooltip="the screen with its evidence", id="incident.evidence"),
        Binding("l", "logs", "logs", tooltip="its subject's logs", id="incident.logs"),
        Binding("d", "describe", show=False, tooltip="all of it", id="incident.details"),
        Binding("K", "change_owner", "ack", tooltip="acknowledge it", id="incident.acknowledge"),
        Binding("S", "change_silence", "silence", tooltip="silence it, or end that", id="incident.silence"),
        Binding("N", "change_notes", "note", tooltip="add a note", id="incident.note"),
        *subject_bindings("incident", "its worker or node"),
        Binding("T", "change_by_test_page", "test page", tooltip="send a test page", id="incident.test_page"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._listing = self.listing = Listing[Incident](lambda incident: incident.id, _words, _SORTS)
        self._known: list[Incident] = []
        self._listed: list[Incident] = []
        self._older: list[Incident] = []  # closed ones; a view holds only the last few
        self._older_of: FleetSource | None = None
        self._problem: str | None = None
        self._finding = False
        self._triage = TriageControls(desk, self._read_older)
        self._log: LogFeed | None = None
        self._log_is_shown = False

    def on_mount(self) -> None:
        self.set_interval(_REREAD_S, self._read_older)
        self.set_interval(_LOG_TICK_S, self._read_log)

    def on_screen_resume(self) -> None:
        self._read_older()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With nothing to act on, the footer offers little but the test page."""
        idle = action in _NEED_AN_INCIDENT and not (self._known or self.desk.fleet.view.incidents)
        return not idle and super().check_action(action, parameters)

    def reveal(self, subject: str) -> None:
        """By its id, or else the most pressing one about that worker or node."""
        incidents = self.desk.fleet.view.incidents
        about = (each.id for each in incidents if subject in (each.id, each.subject, *each.workers))
        self.selected, self._listing.filter = next(about, subject), ""

    def row_keys(self) -> list[str]:
        view = self.desk.fleet.view
        if self._older_of is not self.desk.source:
            self._older, self._older_of, self._problem = [], self.desk.source, None
        self._known = in_order((each for each in self._older if (each.closed_at or 0.0) <= view.at), view.incidents)
        self._listed = self._listing.arrange(self._known)
        return [incident.id for incident in self._listed]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        self._log_is_shown, may_act = False, not self.desk.session.readonly
        rows = (self._known, self._listed, index, self._listing.marks)
        board = Board(self.desk.fleet, *rows, may_act, self._problem, self._log_of)
        return board_lines(board, width, height)

    def incident_at_hand(self) -> Incident | None:
        return next((incident for incident in self._listed if incident.id == self.selected), None)

    def text_to_copy(self) -> str | None:
        fleet = self.desk.fleet
        tickets = ["\n".join(map(plain, ticket_lines(each, fleet.view.name, fleet.simulated))) for each in self._chosen]
        return "\n\n".join(tickets) or None

    def action_describe(self) -> None:
        if opened := self.incident_at_hand():

            def lines(width: int) -> list[Line]:
                latest = next((each for each in self._known if each.id == opened.id), opened)
                return incident_lines(latest, self.desk.fleet.view.at, width)

            self.app.push_screen(Page("Incident", lines))

    def action_evidence(self) -> None:
        if incident := self.incident_at_hand():
            if (tab := EVIDENCE_TABS[incident.kind]) == "Logs":
                self.action_logs()
            else:
                self.desk.go(tab, incident.subject)

    def action_logs(self) -> None:
        if incident := self.incident_at_hand():
            self.desk.go("Logs", _log_target(incident))

    def action_change_state(self, verb: str) -> None:
        if subjects := list(dict.fromkeys(filter(None, map(_at_fault, self._chosen)))):
            self.desk.controls.act(Verb(verb), subjects)
        elif self._chosen:
            self.desk.controls.tell(f"No one worker or node is at fault, so there is none to {verb}", "warning")

    def action_change_owner(self) -> None:
        self._triage.acknowledge(self._chosen)

    def action_change_silence(self) -> None:
        self._triage.silence(self._chosen)

    def action_change_notes(self) -> None:
        if incident := self.incident_at_hand():
            self._triage.add_note(incident)

    def action_change_by_test_page(self) -> None:
        self._triage.send_test_page()

    @property
    def _chosen(self) -> list[Incident]:
        """The marked ones, or else the selected one."""
        marked = [incident for incident in self._listed if self._listing.is_marked(incident)]
        return marked or [incident for incident in self._listed if incident.id == self.selected]

    def _log_of(self, incident: Incident) -> LogFeed:
        source, target = self.desk.source, _log_target(incident)
        if self._log is None or self._log.source is not source or self._log.target != target:
            self._log = LogFeed(source, target, _LOG_DEPTH)
        self._log_is_shown = True
        return self._log

    def _read_log(self) -> None:
        feed, frozen = self._log, self.desk.session.frozen_for_s is not None
        if self.is_current and self._log_is_shown and feed and feed.is_due(frozen):
            self._then_draw(feed.read)

    def _read_older(self) -> None:
        if self.is_current and not self._finding:
            self._finding = True
            self._then_draw(self._find)

    def _then_draw(self, read: Callable[[], Awaitable[None]]) -> None:
        async def work() -> None:
            await read()
            self.draw()

        self.run_worker(work)  # type: ignore[arg-type]  # it takes an async function too

    async def _find(self) -> None:
        source = self.desk.source
        try:
            found, problem = await source.incidents.find(IncidentsQuery(_KEPT_INCIDENTS)), None
        except StokerError as error:
            found, problem = self._older, str(error)
        finally:
            self._finding = False
        if source is self.desk.source:
            self._older = [incident for incident in found if incident.closed_at is not None]
            self._older_of, self._problem = source, problem


def _at_fault(incident: Incident) -> str | None:
    """No more than its remedy would touch: one bad GPU is not its whole node."""
    action = incident.remedy.action
    return action.worker if action and action.worker else incident.subject
