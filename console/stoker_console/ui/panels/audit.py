"""The timeline: who did what, among all that happened."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.style import Style

from stoker_console.formatting import duration
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_row
from stoker_console.ui.drawing.lines import (
    Line,
    fit,
    hanging,
    joined,
    restyled,
    space,
    spread,
    text,
    window,
    wrapped,
)
from stoker_console.ui.drawing.palette import (
    BAD,
    BLUE,
    BRAND,
    FAINT,
    GOOD,
    MUTED,
    STRONG,
    TEXT,
    VIOLET,
    WARNING,
    accent,
)
from stoker_console.ui.panels.marks import utc_clock, utc_moment
from stoker_core.words import counted
from stoker_fleet.history.entries import said
from stoker_fleet.history.times import utc_time
from stoker_fleet.timeline import EntryKind, TimelineEntry

_MARKS: dict[EntryKind, tuple[str, Style]] = {  # from the most notable
    EntryKind.ALERT: ("▲", BAD),
    EntryKind.ACTION: ("●", accent(BLUE)),
    EntryKind.CONFIG: ("◆", accent(VIOLET)),
    EntryKind.RESOLVED: ("▼", GOOD),
    EntryKind.GAP: ("░", WARNING),
    EntryKind.EVENT: ("·", MUTED),
}
_KIND_COLUMNS = 10
_STRIP_ROWS = 2
_DAY_S = 86_400


@dataclass(frozen=True)
class AuditPage:
    rows: Sequence[TimelineEntry]  # as arranged
    notable: Sequence[TimelineEntry]  # all but events, oldest first
    span: tuple[float, float]  # of the whole timeline
    now: float  # in a replay, the moment shown
    replaying: bool
    only_changes: bool
    marks: frozenset[object]
    empty: str  # what to say with no rows
    problem: str | None


@dataclass(frozen=True)
class _Columns:
    time: int
    actor: int
    subject: int

    @classmethod
    def fitting(cls, entries: Sequence[TimelineEntry], dated: bool, widest: int) -> "_Columns":
        def width(names: set[str], heading: str) -> int:
            return min(max(len(heading), *(cell_len(name[:200]) for name in names), 0), widest)

        actors, subjects = {entry.actor or "" for entry in entries}, {entry.subject for entry in entries}
        return cls(19 if dated else 8, width(actors, "WHO"), width(subjects, "SUBJECT"))

    def start(self, time: Line, kind: Line, actor: Line, subject: Line) -> Line:
        cells = zip((time, kind, actor, subject), (self.time, _KIND_COLUMNS, self.actor, self.subject), strict=True)
        return [segment for cell, width in cells for segment in fit(cell, width) + space(2 if self.time > 8 else 1)]

    def heading(self) -> Line:
        return self.start(*(text(word, MUTED) for word in ("UTC", "  KIND", "WHO", "SUBJECT"))) + text("WHAT", MUTED)

    def before_text(self, entry: TimelineEntry) -> Line:
        clock = text(utc_moment(entry.at)[-self.time :], MUTED)
        return self.start(clock, _kind(entry), text(entry.actor or "", accent(BLUE)), text(entry.subject))


def audit_body(page: AuditPage, selected: int, width: int, height: int) -> list[Line]:
    title = text("Audit", STRONG) + text(" · actions only" if page.only_changes else "", BRAND)
    top, problem = (title, _tally(page, width - 28)), text(page.problem or "", WARNING) if page.problem else []
    if not page.rows:
        return box(wrapped(page.empty, width - FRAME_COLUMNS, MUTED), width, height, top, (problem, []))
    details = _details(page, page.rows[selected], width, 4 if height < 30 else 5) if height >= 14 else []
    height, inner = height - len(details), width - FRAME_COLUMNS
    above = _strip(page, page.rows[selected], inner) if height >= 12 else []
    above += [[]] if height >= 24 else []
    shown = window(len(page.rows), selected, height - FRAME_ROWS - len(above) - 1)
    nearby = page.rows[max(0, selected - 500) : selected + 500]  # more than are shown, so that columns stay still
    columns = _Columns.fitting(nearby, width >= 120, max(10, width // 7))
    rows = [_row(page, page.rows[index], columns) for index in shown]
    position = text(f"{selected + 1:,} of {len(page.rows):,}", MUTED)
    lines = box([*above, columns.heading(), *rows], width, height, top, (problem, position))
    for line, index in enumerate(shown, len(above) + 2):
        lines[line] = list_row(rows[index - shown.start], width, index == selected, page.rows[index].key in page.marks)
    return lines + details


def printed_timeline(entries: Sequence[TimelineEntry], width: int) -> list[Line]:
    columns = _Columns.fitting(entries, True, max(10, width // 7))
    rows = [hanging(columns.before_text(entry), said(entry), max(width, 100), _style(entry)) for entry in entries]
    return [columns.heading(), *(line for row in rows for line in row)]


def entry_words(entry: TimelineEntry) -> str:
    """As it is searched and copied."""
    parts = (f"{utc_moment(entry.at)} UTC", entry.kind, entry.actor, entry.subject and f"{entry.subject}:", said(entry))
    return " ".join(filter(None, parts))


def _kind(entry: TimelineEntry) -> Line:
    mark, style = _MARKS[entry.kind]
    return text(f"{mark} {entry.kind}", style)


def _style(entry: TimelineEntry) -> Style:
    return {EntryKind.ALERT: STRONG, EntryKind.GAP: WARNING, EntryKind.EVENT: MUTED}.get(entry.kind, TEXT)


def _row(page: AuditPage, entry: TimelineEntry, columns: _Columns) -> Line:
    line = columns.before_text(entry) + text(said(entry), _style(entry))
    return restyled(line, MUTED + Style(italic=True)) if page.replaying and entry.at > page.now else line


def _tally(page: AuditPage, width: int) -> Line:
    counts = Counter(entry.kind for entry in page.notable)
    nouns = {EntryKind.ALERT: "alert", EntryKind.ACTION: "action", EntryKind.CONFIG: "edit", EntryKind.GAP: "gap"}
    parts = [text(f"{_MARKS[kind][0]} ", _MARKS[kind][1]) + text(counted(counts[kind], nouns[kind])) for kind in nouns]
    return joined([part for part, kind in zip(parts, nouns, strict=True) if counts[kind]], width, "  ")


def _strip(page: AuditPage, selected: TimelineEntry, width: int) -> list[Line]:
    """The whole timeline in one row, and under it where the selection is."""
    since, until = page.span
    ends = text(f"{_short(since, until)} ", MUTED), text(f" {_short(until, since)}", MUTED)
    cells = max(width - len(ends[0][0].text) - len(ends[1][0].text), 1)

    def cell(at: float) -> int:
        return max(0, min(int((at - since) / max(until - since, 1) * cells), cells - 1))

    kinds: list[EntryKind | None] = [None] * cells
    rank = {kind: index for index, kind in enumerate((*_MARKS, None))}
    for entry in page.notable:
        for index in range(cell(entry.at), cell(entry.until or entry.at) + 1):
            kinds[index] = min(kinds[index], entry.kind, key=rank.__getitem__)
    strip = [segment for kind in kinds for segment in (text(*_MARKS[kind]) if kind else text("─", FAINT))]
    offset, label = len(ends[0][0].text) + cell(selected.at), _distance(page, selected)
    if offset + len(label) + 2 <= width:
        pointer = space(offset) + text("^ ", BRAND) + text(label, MUTED)
    else:
        pointer = space(max(0, offset - len(label) - 1)) + text(label, MUTED) + text(" ^", BRAND)
    return [ends[0] + strip + ends[1], pointer][:_STRIP_ROWS]


def _short(at: float, other: float) -> str:
    return utc_clock(at)[:5] if at // _DAY_S == other // _DAY_S else utc_moment(at)[5:16]


def _distance(page: AuditPage, entry: TimelineEntry) -> str:
    apart = duration(round(abs(page.now - entry.at)))
    if page.replaying:
        return f"{apart} {'after' if entry.at > page.now else 'before'} the moment shown"
    return f"{apart} ago"


def _details(page: AuditPage, entry: TimelineEntry, width: int, height: int) -> list[Line]:
    inner = width - FRAME_COLUMNS
    title = joined([_kind(entry), text(entry.subject, STRONG) if entry.subject else []], inner - 27)
    facts = [("by ", entry.actor), ("on ", entry.node != entry.subject and entry.node), ("incident ", entry.incident)]
    caption = joined([text(label, MUTED) + text(fact) for label, fact in facts if fact], inner)
    body = wrapped(said(entry), inner)
    if len(body) > height - FRAME_ROWS:
        body[height - FRAME_ROWS - 1] = spread(body[height - FRAME_ROWS - 1], text("d: the rest", BRAND), inner)
    return box(body, width, height, (title, text(f"{utc_time(entry.at)} UTC", MUTED)), (caption, []))
