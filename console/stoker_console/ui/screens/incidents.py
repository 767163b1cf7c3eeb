"""What is wrong, why, and the fix."""

from collections.abc import Callable
from typing import ClassVar

from msgspec.structs import replace
from textual.binding import Binding, BindingType

from stoker_console.formatting import plain
from stoker_console.triage_inputs import parse_note, parse_silence
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.forms import Field, Form
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.incident import incident_lines
from stoker_console.ui.panels.incident_board import Board, board_lines
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.form import FormDialog
from stoker_console.ui.screens.page import Page
from stoker_console.ui.screens.subject import act_on_subjects, subject_bindings
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.config import GATEWAY_ID
from stoker_fleet.incident import (
    Incident,
    IncidentKind,
    IncidentsQuery,
    Severity,
    Triage,
    TriageVerb,
    most_pressing_first,
)
from stoker_fleet.incident_text import is_silenced, kind_name, preview_test_page, preview_triage, ticket_lines
from stoker_fleet.view import FleetSource

_KEPT_INCIDENTS = 500
_REREAD_S = 15.0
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
        *subject_bindings("incident", "its worker or node", show=False),
        Binding("T", "change_by_test_page", show=False, tooltip="send a test page", id="incident.test_page"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._listing = self.listing = Listing[Incident](lambda incident: incident.id, _words, _SORTS)
        self._known: list[Incident] = []
        self._listed: list[Incident] = []
        self._older: dict[str, Incident] = {}  # closed ones; a view holds only the last few
        self._older_of: FleetSource | None = None
        self._problem: str | None = None
        self._drafts: dict[str, Field] = {}  # notes that were typed and not yet taken, by incident

    def on_mount(self) -> None:
        self.set_interval(_REREAD_S, self._read_older)

    def on_screen_resume(self) -> None:
        self._read_older()

    def reveal(self, subject: str) -> None:
        """By its id, or else the most pressing one about that worker or node."""
        incidents = self.desk.fleet.view.incidents
        about = (each.id for each in incidents if subject in (each.id, each.subject, *each.workers))
        self.selected, self._listing.filter = next(about, subject), ""

    def row_keys(self) -> list[str]:
        view = self.desk.fleet.view
        if self._older_of is not self.desk.source:
            self._older, self._older_of, self._problem = {}, self.desk.source, None
        past = {key: each for key, each in self._older.items() if (each.closed_at or 0.0) <= view.at}
        known = past | {incident.id: incident for incident in view.incidents}
        known |= {key: each for key, each in past.items() if known[key].closed_at is None}  # a stale agent's word

        def order(incident: Incident) -> tuple[object, ...]:
            return most_pressing_first(incident) if incident.closed_at is None else (True, -incident.opened_at)

        self._known = sorted(known.values(), key=order)
        self._listed = self._listing.arrange(self._known)
        return [incident.id for incident in self._listed]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        may_act = self.check_action("change_as_advised", ())
        board = Board(self.desk.fleet, self._known, self._listed, index, self._listing.marks, may_act, self._problem)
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
        """Of what befalls a whole fleet, its lead's node says most."""
        if incident := self.incident_at_hand():
            subject = GATEWAY_ID if incident.kind is IncidentKind.GATEWAY_DOWN else incident.subject
            self.desk.go("Logs", subject or incident.reported_by or None)

    def action_change_state(self, verb: str) -> None:
        if subjects := list(dict.fromkeys(incident.subject for incident in self._chosen if incident.subject)):
            act_on_subjects(self.desk, Verb(verb), subjects)
        elif self._chosen:
            self.desk.controls.tell(f"No one worker or node is at fault, so there is none to {verb}", "warning")

    def action_change_owner(self) -> None:
        if incidents := self._open_ones():
            self._triage(incidents, Triage(TriageVerb.ACKNOWLEDGE, incidents[0].id), "Acknowledge", "Acknowledged")

    def action_change_silence(self) -> None:
        if not (incidents := self._open_ones()):
            return
        silenced = is_silenced(incidents[0], self.desk.fleet.view.at)
        span = Field("For", "0 ends the silence; or such as 2h" if silenced else "1h; or such as 30m or 2d")

        def triage() -> Triage:
            span_s = span.read(lambda typed: parse_silence(typed or ("0" if silenced else "1h")))
            return Triage(TriageVerb.SILENCE, incidents[0].id, span_s)

        def answered(asked: Triage | None) -> None:
            if asked:
                self._triage(incidents, asked, *(("Silence", "Silenced") if asked.silence_s else ("End", "Unsilenced")))

        question = f"Silence {', '.join(incident.id for incident in incidents)}"
        self.app.push_screen(FormDialog(Form("Silence", question, [span], triage)), answered)

    def action_change_notes(self) -> None:
        if not (incident := self.incident_at_hand()):
            return
        note = self._drafts.get(incident.id) or Field("Note", "what you saw, or did")
        self._drafts = {incident.id: note}

        def triage() -> Triage:
            return Triage(TriageVerb.NOTE, incident.id, text=note.read(parse_note))

        form = Form("Note", f"A note on {incident.id}: {incident.summary}", [note], triage)
        self.app.push_screen(
            FormDialog(form), lambda asked: asked and self._triage([incident], asked, "Add", "Noted on")
        )

    def action_change_by_test_page(self) -> None:
        async def send() -> None:
            for outcome in await self.desk.source.incidents.send_test_page():
                self.desk.controls.tell(outcome)

        self.desk.controls.confirm("Page", preview_test_page(), send, "The test page was delivered")

    @property
    def _chosen(self) -> list[Incident]:
        """The marked ones, or else the selected one."""
        marked = [incident for incident in self._listed if self._listing.is_marked(incident)]
        return marked or [incident for incident in self._listed if incident.id == self.selected]

    def _open_ones(self) -> list[Incident]:
        incidents = [incident for incident in self._chosen if incident.closed_at is None]
        if self._chosen and not incidents:
            self.desk.controls.tell(f"{self._chosen[0].id} is already closed", "warning")
        return incidents

    def _triage(self, incidents: list[Incident], triage: Triage, verb: str, done: str) -> None:
        source = self.desk.source  # pinned: an id means nothing in another fleet

        async def record() -> None:
            for incident in incidents:
                await source.incidents.triage(replace(triage, incident_id=incident.id))
            if triage.verb is TriageVerb.NOTE:
                self._drafts.clear()
                self._read_older()

        names = ", ".join(incident.id for incident in incidents)
        self.desk.controls.confirm(verb, preview_triage(incidents, triage), record, f"{done} {names}")

    def _read_older(self) -> None:
        if self.is_current:
            self.run_worker(self._find, group="older", exclusive=True)  # type: ignore[arg-type]  # it takes an async function

    async def _find(self) -> None:
        source = self.desk.source
        try:
            found, problem = await source.incidents.find(IncidentsQuery(_KEPT_INCIDENTS)), None
        except StokerError as error:
            found, problem = list(self._older.values()), str(error)
        if source is self.desk.source:
            self._older = {incident.id: incident for incident in found if incident.closed_at is not None}
            self._older_of, self._problem = source, problem
            self.draw()
