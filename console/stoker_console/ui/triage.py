"""Acknowledging, silencing and annotating incidents: a form where one is needed, then a preview, then the call."""

from collections.abc import Callable

from msgspec.structs import replace

from stoker_console.triage_inputs import parse_note, parse_silence
from stoker_console.ui.forms import Field, Form
from stoker_console.ui.screens.base import Desk
from stoker_console.ui.screens.form import FormDialog
from stoker_fleet.incident import Incident, Triage, TriageVerb
from stoker_fleet.incident_text import is_silenced, preview_test_page, preview_triage


class TriageControls:
    def __init__(self, desk: Desk, on_change: Callable[[], None]) -> None:
        self._desk, self._on_change = desk, on_change
        self._draft: tuple[str, Field] | None = None  # a note that was typed and not taken, and whose it is

    def acknowledge(self, incidents: list[Incident]) -> None:
        if incidents := self._still_open(incidents):
            self._confirm(incidents, Triage(TriageVerb.ACKNOWLEDGE, ""), "Acknowledge", "Acknowledged")

    def silence(self, incidents: list[Incident]) -> None:
        if not (incidents := self._still_open(incidents)):
            return
        silenced = is_silenced(incidents[0], self._desk.fleet.view.at)
        span = Field("For", "0, which ends the silence; or such as 2h" if silenced else "1h; or such as 30m or 2d")

        def asked() -> Triage:
            span_s = span.read(lambda typed: parse_silence(typed or ("0" if silenced else "1h")))
            return Triage(TriageVerb.SILENCE, "", span_s)

        def answered(triage: Triage | None) -> None:
            if triage:
                verb = "Silence" if triage.silence_s else "Unsilence"
                self._confirm(incidents, triage, verb, f"{verb}d")

        self._ask(Form("Silence", f"Silence {_ids(incidents)}", [span], asked), answered)

    def add_note(self, incident: Incident) -> None:
        if self._draft is None or self._draft[0] != incident.id:
            self._draft = incident.id, Field("Note", "what you saw, or did")
        note = self._draft[1]

        def asked() -> Triage:
            return Triage(TriageVerb.NOTE, "", text=note.read(parse_note))

        def answered(triage: Triage | None) -> None:
            if triage:
                self._confirm([incident], triage, "Add the note", "Added a note to")

        self._ask(Form("Note", f"A note on {incident.id}: {incident.summary}", [note], asked), answered)

    def send_test_page(self) -> None:
        source, controls = self._desk.source, self._desk.controls

        async def send() -> None:
            controls.tell("; ".join(await source.incidents.send_test_page()))

        controls.confirm("Send a test page", preview_test_page(), send, "Every webhook took it")

    def _ask(self, form: Form[Triage], answered: Callable[[Triage | None], None]) -> None:
        app = self._desk.controls.app
        if not app.screen.is_modal:  # keys typed ahead may ask for a second dialog
            app.push_screen(FormDialog(form), answered)

    def _still_open(self, incidents: list[Incident]) -> list[Incident]:
        still_open = [incident for incident in incidents if incident.closed_at is None]
        if incidents and not still_open:
            self._desk.controls.tell(f"Already closed: {_ids(incidents)}", "warning")
        return still_open

    def _confirm(self, incidents: list[Incident], triage: Triage, verb: str, done: str) -> None:
        source = self._desk.source  # pinned: an id means nothing in another fleet

        async def record() -> None:
            for incident in incidents:
                await source.incidents.triage(replace(triage, incident_id=incident.id))
            if triage.verb is TriageVerb.NOTE:
                self._draft = None
            self._on_change()

        self._desk.controls.confirm(verb, preview_triage(incidents, triage), record, f"{done} {_ids(incidents)}")


def _ids(incidents: list[Incident]) -> str:
    return ", ".join(incident.id for incident in incidents)
