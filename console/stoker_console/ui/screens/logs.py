"""The logs of every node."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, bottom_edge, box, top_edge
from stoker_console.ui.drawing.lines import Line, clip, hanging, joined, text
from stoker_console.ui.drawing.palette import GOOD, MUTED, STRONG, WARNING
from stoker_console.ui.listing import Listing
from stoker_console.ui.log_feed import Entry, LogFeed
from stoker_console.ui.panels.logs import Columns, Look, columns_for, printed_rows, record_page, scrolled_rows
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_console.ui.screens.subject import subject_bindings
from stoker_core.words import counted
from stoker_fleet.action import Verb
from stoker_fleet.config import AGENT_ID
from stoker_fleet.incident import Incident

_TICK_S = 0.25
_WIDEST_PAGE_COLUMNS = 200


class LogsScreen(ListScreen[int]):
    """It follows while the newest record is selected."""

    TAB = "Logs"
    ALIASES = ("log", "tail")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,d", "describe", "whole", tooltip="the whole record", id="log.details"),
        Binding("f", "follow", "follow", tooltip="follow, or stop following", id="log.follow"),
        Binding("n", "narrow", "narrow", tooltip="only this record's process", id="log.narrow"),
        Binding("w", "widen", "widen", tooltip="widen to its node, then the fleet", id="log.widen"),
        *subject_bindings("log", "whose log it is"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._listing = self.listing = Listing[Entry](lambda entry: entry.serial, lambda entry: entry.line.words, {})
        self._target: str | None = None
        self._feed: LogFeed | None = None
        self._listed: list[Entry] = []
        self._following = True
        self._top: int | None = None  # the serial of the first record on the screen

    def on_mount(self) -> None:
        self.set_interval(_TICK_S, self._read_if_due)

    def on_screen_resume(self) -> None:
        self._read_if_due()

    def reveal(self, subject: str) -> None:
        self._listing.filter, self._listing.reverse = "", False
        self._aim(subject)

    def row_keys(self) -> list[int]:
        self._listed = self._listing.arrange(self._current_feed().entries)
        keys = [entry.serial for entry in self._listed]
        if keys and (self._following or self.selected not in keys):
            self.selected = keys[0 if self._listing.reverse else -1]
        return keys

    def action_move(self, rows: int) -> None:
        self.row_keys()
        self._following = False
        super().action_move(rows)
        oldest_first = self._listed[::-1] if self._listing.reverse else self._listed
        self._following = not oldest_first or self.selected == oldest_first[-1].serial
        if oldest_first and self.selected == oldest_first[0].serial:
            self._current_feed().deeper()
        self.draw()

    def body(self, index: int, width: int, height: int) -> list[Line]:
        feed, inner = self._current_feed(), width - FRAME_COLUMNS
        top = (self._title(), self._state(feed))
        if not self._listed:
            return box(self._why_empty(feed, inner), width, height, top, (self._trouble(feed, inner), []))
        one_node = self._home() is not None
        words = [] if self._listing.filter.startswith("!") else self._listing.filter.split()
        look = Look(columns_for([entry.line for entry in self._listed], inner, one_node), self._listing.marks, words)
        first = next((at for at, entry in enumerate(self._listed) if entry.serial == self._top), 0)
        rows, first = scrolled_rows(self._listed, index, first, look, width, max(1, height - FRAME_ROWS))
        self._top = self._listed[first].serial
        position = text(f"{index + 1:,} of {len(self._listed):,} · UTC", MUTED)
        return [top_edge(top, width), *rows, bottom_edge((self._trouble(feed, inner - 22), position), width)]

    def text_to_copy(self) -> str | None:
        marked = [entry for entry in self._listed if self._listing.is_marked(entry)]
        lines = [entry.line for entry in marked or filter(None, [self._entry()])]
        rows = [row for line in lines for row in printed_rows(line, Columns(len(line.node), len(line.source)))]
        return "\n".join("".join(part.text for part in row) for row in rows) or None

    def incident_at_hand(self) -> Incident | None:
        incidents = self.desk.fleet.view.open_incidents
        return min(incidents, key=lambda each: self._target not in (each.subject, *each.workers), default=None)

    def action_describe(self) -> None:
        if entry := self._entry():
            self.app.push_screen(Page("Record", lambda width: record_page(entry.line, width), _WIDEST_PAGE_COLUMNS))

    def action_follow(self) -> None:
        self._following = not self._following
        self.draw()

    def action_narrow(self) -> None:
        """Every node has an agent, so one of its records narrows to the node."""
        if (entry := self._entry()) and entry.line.source:
            self._aim(self._subject_of(entry))
            self.draw()

    def action_widen(self) -> None:
        home = self._home()
        self._aim(None if home == self._target else home)
        self.draw()

    def action_change_state(self, verb: str) -> None:
        """Never of the selected record's process: while it follows, that changes under the operator's finger."""
        if self._target and self._home():
            self.desk.controls.act(Verb(verb), [self._target])
        else:
            self.desk.controls.tell(f"To {verb} a worker or node, first narrow to it with n", "warning")

    def _subject_of(self, entry: Entry) -> str:
        return entry.line.node if entry.line.source == AGENT_ID else entry.line.source

    def _aim(self, target: str | None) -> None:
        if target != self._target:
            self._target, self._feed = target, None
        self._following = True

    def _current_feed(self) -> LogFeed:
        if self._feed is None or self._feed.source is not self.desk.source:
            self._feed, self._following = LogFeed(self.desk.source, self._target), True
            self._listing.marks.clear()
        return self._feed

    def _entry(self) -> Entry | None:
        return next((entry for entry in self._listed if entry.serial == self.selected), None)

    def _home(self) -> str | None:
        """The target's node, if it is a worker or a node."""
        nodes = self.desk.fleet.view.nodes
        return next((node.id for node in nodes if self._target in (node.id, *(w.id for w in node.workers))), None)

    def _title(self) -> Line:
        home = self._home()
        whose = text(self._target or "every node", STRONG if self._target else MUTED)
        where = text(f" on {home}", MUTED) if home not in (None, self._target) else []
        return joined([text("Logs", STRONG), whose + where], 50)

    def _state(self, feed: LogFeed) -> Line:
        if feed.problem:
            return text("× not updating", WARNING) if feed.heard else []
        if self.desk.session.frozen_for_s is not None or not self._following:
            return text("○ paused", WARNING) + text("" if self._following else " · f follows", MUTED)
        return text("● following", GOOD) if feed.heard else []

    def _trouble(self, feed: LogFeed, width: int) -> Line:
        if feed.problem:
            return clip(text(f"▲ {feed.problem}", WARNING), width) if self._listed else []
        missing = f"▲ {counted(len(feed.gaps), 'node')} missing: {'; '.join(feed.gaps[:8])}"
        return clip(text(missing, WARNING), width) if feed.gaps else []

    def _why_empty(self, feed: LogFeed, width: int) -> list[Line]:
        if feed.problem:
            return hanging(text("▲ ", WARNING), feed.problem, width, WARNING)
        if feed.is_behind:
            return [text("Reading…", MUTED)]
        if self._listing.filter:
            return [text("No record matches the filter. New ones that do will appear here.", MUTED)]
        return [text("Nothing is logged yet. New records will appear here.", MUTED)]

    def _read_if_due(self) -> None:
        """The agents search for the filter's longest word, further back than what is held here."""
        if not self.is_current:
            return
        feed, wanted = self._current_feed(), self._listing.filter
        feed.contains = "" if wanted.startswith("!") else max(wanted.split(), key=len, default="")
        if feed.is_due(frozen=self.desk.session.frozen_for_s is not None):
            self.run_worker(self._read)  # type: ignore[arg-type]  # it takes an async function too

    async def _read(self) -> None:
        await self._current_feed().read()
        self.draw()
