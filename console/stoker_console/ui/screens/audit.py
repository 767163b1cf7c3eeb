"""Who did what, among all that happened."""

import time
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line, wrapped
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.audit import AuditPage, audit_body, entry_words
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.errors import StokerError
from stoker_fleet.history.archive import MAX_ENTRIES
from stoker_fleet.history.entries import in_order, is_change
from stoker_fleet.history.times import iso_time
from stoker_fleet.timeline import LAST_TIME, EntryKind, TimelineEntry

_POLL_S = 2.0
_NODES_PER_POLL = 25  # every agent is asked, so a larger fleet is asked less often
_OVERLAP_S = 120.0  # an entry may be recorded a while after its time


class AuditScreen(ListScreen[str]):
    TAB = "Audit"
    ALIASES = ("timeline", "history")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "replay", "replay it", tooltip="replay that moment", id="audit.replay"),
        Binding("t", "toggle_changes", "actions only", tooltip="only actions, or everything", id="audit.actions"),
        Binding("d", "describe", "in full", tooltip="the entry in full", id="audit.details"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._words: dict[str, str] = {}
        self.listing: Listing[TimelineEntry] = Listing(
            lambda entry: entry.key,
            lambda entry: self._words[entry.key],
            {
                "kind": lambda entry: list(EntryKind).index(entry.kind),
                "who": lambda entry: (not entry.actor, entry.actor or ""),
                "subject": lambda entry: entry.subject,
            },
        )
        self._entries: list[TimelineEntry] | None = None  # oldest first; None until the first answer
        self._notable: list[TimelineEntry] = []
        self._only_changes = False
        self._arranged: tuple[object, list[TimelineEntry], list[str]] = None, [], []
        self._problem: str | None = None
        self._read_until = 0.0
        self._due_s = 0.0
        self._reading = False
        self._revealed: str | None = None

    def on_mount(self) -> None:
        self.set_interval(_POLL_S / 2, self._poll)

    def on_screen_resume(self) -> None:
        self._due_s = 0.0
        self._poll()

    def reveal(self, subject: str) -> None:
        """The newest entry of an incident, a worker or a node."""
        self._revealed = subject

    def text_to_copy(self) -> str | None:
        """The marked entries, oldest first, or else the selected one."""
        keys = self.listing.marks or {self.selected}
        return "\n".join(self._words[entry.key] for entry in self._entries or () if entry.key in keys) or None

    def row_keys(self) -> list[str]:
        listing = self.listing
        arrangement = id(self._entries), self._only_changes, listing.filter, listing.sort, listing.reverse
        if arrangement != self._arranged[0]:
            wanted = [entry for entry in reversed(self._entries or []) if is_change(entry) or not self._only_changes]
            rows = listing.arrange(wanted)
            self._arranged = arrangement, rows, [entry.key for entry in rows]
        if self._revealed and self._entries is not None:
            found = (entry.key for entry in self._arranged[1] if self._revealed in (entry.incident, entry.subject))
            self.selected, self._revealed = next(found, self.selected), None
        return self._arranged[2]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        view, entries = self.desk.fleet.view, self._entries or []
        failing = [(node.id, node.status.recorder.error) for node in view.nodes if node.status]
        problem = next((f"{node_id} is not recording: {error}" for node_id, error in failing if error), None)
        page = AuditPage(
            rows=self._arranged[1],
            notable=self._notable,
            span=(entries[0].at, max(entries[-1].at, view.at)) if entries else (view.at, view.at),
            now=view.at,
            replaying=self.session.replay is not None,
            only_changes=self._only_changes,
            marks=frozenset(self.listing.marks),
            empty=self._why_empty(),
            problem=(self._problem if entries else None) or problem,
        )
        return audit_body(page, index, width, height)

    def action_replay(self) -> None:
        if entry := self._selected_entry():
            self.desk.replay(iso_time((entry.at + (entry.until or entry.at)) / 2))

    def action_toggle_changes(self) -> None:
        self._only_changes = not self._only_changes
        self.redraw()

    def action_describe(self) -> None:
        if entry := self._selected_entry():
            self.app.push_screen(Page("Entry", lambda width: wrapped(entry_words(entry), width)))

    def _selected_entry(self) -> TimelineEntry | None:
        return next((entry for entry in self._arranged[1] if entry.key == self.selected), None)

    def _why_empty(self) -> str:
        if self._entries is None:
            return f"The history cannot be read: {self._problem}" if self._problem else "Reading the history…"
        if self._entries:
            return "Nothing matches the filter." if self.listing.filter else "Nobody has changed anything."
        return "Nothing yet. Alerts, actions, changes to the fleet file and gaps in the recording are listed here."

    def _poll(self) -> None:
        if self.is_active and not self._reading and time.monotonic() >= self._due_s:
            self._reading = True
            self.run_worker(self._read())

    async def _read(self) -> None:
        source, since = self.desk.source, max(0.0, self._read_until - _OVERLAP_S)
        try:
            fresh = await source.past.timeline(since, LAST_TIME)
        except StokerError as error:
            self._problem = str(error)
        else:
            self._problem = None
            if source is self.desk.source:
                self._take(fresh, since)
        finally:
            self._reading = False
            self._due_s = time.monotonic() + _POLL_S * max(1, len(source.view().nodes) / _NODES_PER_POLL)
        self.redraw()

    def _take(self, fresh: list[TimelineEntry], since: float) -> None:
        """A gap may have grown or been filled, so those in the answer replace the ones that it covers."""
        known, view = self._entries, self.desk.fleet.view
        kept = [each for each in known or () if each.kind is not EntryKind.GAP or (each.until or each.at) < since]
        entries = in_order([*kept, *fresh])[-MAX_ENTRIES:]
        self._read_until = view.at
        if entries == known:
            return
        self._entries, self._arranged = entries, (None, [], [])
        self._notable = [entry for entry in entries if entry.kind is not EntryKind.EVENT]
        self._words = {
            entry.key: (entry.kind is not EntryKind.GAP and self._words.get(entry.key)) or entry_words(entry)
            for entry in entries
        }
        if known is None and self.session.replay and self.selected not in self._words:
            self.selected = next((entry.key for entry in reversed(entries) if entry.at <= view.at), None)
