"""Requests that are running, the slowest and the latest, and each one's timeline."""

from collections.abc import Hashable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.formatting import duration
from stoker_console.request_cancelling import cancel_requests, preview_cancel
from stoker_console.ui.drawing.lines import Line, joined, text
from stoker_console.ui.drawing.palette import BADGE, BRAND, MUTED, WARNING
from stoker_console.ui.figures.requests import (
    Suspect,
    missing_gateways,
    slowest_phase,
    slowest_span,
    suspects,
    trace_reports,
    workers_of,
)
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.requests.table import empty_box, requests_box
from stoker_console.ui.panels.requests.timeline import SUSPECTS_ROWS, suspects_box, timeline_box, timeline_rows
from stoker_console.ui.polled import Polled
from stoker_console.ui.screens.base import NEEDS_A_GATEWAY, Desk, ListScreen
from stoker_core.words import counted
from stoker_fleet.tracing import WINDOW_S, Outcome, RequestRecord, RequestsQuery, Selection, selected
from stoker_fleet.view import STALE_AFTER_S

_LISTS = {  # what each holds, and what to say if that is nothing
    Selection.SLOWEST: ("longest wait for a token, last 15 min", "No request has come in the last 15 minutes"),
    Selection.LIVE: ("oldest first", "No request is running"),
    Selection.RECENT: ("newest first", "No request has ended yet"),
}
_PREVIEW_ROWS, _PREVIEW_FROM_ROWS, _LEAST_LIST_ROWS = 16, 30, 6
_SORTS = {
    "wait": lambda record: -record.longest_wait_s,
    "took": lambda record: -record.elapsed_s,
    "first token": lambda record: -(record.elapsed_s if record.ttft_s is None else record.ttft_s),
    "prompt": lambda record: -record.prompt_tokens,
    "output": lambda record: -record.output_tokens,
    "newest": lambda record: -record.arrived_at,
}


def _words(record: RequestRecord) -> str:
    about = (record.id, record.outcome, slowest_phase(record), record.model, record.tenant, record.node)
    return " ".join((*about, *workers_of(record), record.error or ""))


class RequestsScreen(ListScreen[str]):
    """The cursor is on the first request until the operator picks one, which then stays listed even once it ends."""

    TAB = "Requests"
    ALIASES = ("req", "slow", "traces")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "timeline", tooltip="its timeline and routing reason", id="requests.open"),
        Binding("enter", "go_to_node", "node", tooltip="in a timeline, the node at fault", id="requests.node"),
        Binding("right,tab", "turn(1)", "list", key_display="←→", tooltip="slowest, live or recent", id="requests.on"),
        Binding("left,shift+tab", "turn(-1)", show=False, id="requests.previous"),
        Binding("right,left,tab", "other_end", show=False, id="requests.other_end"),
        Binding("escape", "close", "back", id="requests.close"),
        Binding("X", "change_cancel", "cancel", tooltip="cancel it, or those marked", id="requests.cancel"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[RequestRecord](lambda record: record.key, _words, _SORTS)
        self._which = Selection.SLOWEST
        self._polled = Polled[list[RequestRecord]](self)
        self._known: list[RequestRecord] = []
        self._shown: list[RequestRecord] = []
        self._picked: RequestRecord | None = None  # as last heard of
        self._sought: str | None = None  # an id, until its record comes
        self._span: int | None = None  # the cursor, while a timeline is open
        self._end = 0  # among that span's suspects

    def reveal(self, subject: str) -> None:
        self._sought, self._picked, self._span, self._listing.filter = subject, None, None, ""

    def text_to_copy(self) -> str | None:
        return record.id if (record := self._record()) else None

    def selected_identity(self) -> Hashable | None:
        return self.selected if self._span is None else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("open", "turn", "go_to_node", "other_end", "close"):
            return (self._span is None) == (action in ("open", "turn"))
        return super().check_action(action, parameters)

    def draw(self) -> None:
        self._polled.keep_fresh((self._which, self._sought), self._fetch)
        self._arrange()
        super().draw()

    def row_keys(self) -> list[str]:
        return [record.key for record in self._shown]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        roomy = height >= _PREVIEW_FROM_ROWS
        if self._picked and self._span is not None:
            rows = height - SUSPECTS_ROWS
            if roomy and (wanted := max(timeline_rows(self._picked, width), _PREVIEW_ROWS)) <= rows - _LEAST_LIST_ROWS:
                rows = wanted
            below = timeline_box(self._picked, width, rows, self._span, self._warning())
            below += suspects_box(self._suspects(), self._end, width)
        else:
            below = timeline_box(self._shown[index], width, _PREVIEW_ROWS) if roomy and self._shown else []
        return (self._list(index, width, height - len(below)) if len(below) < height else []) + below

    def _list(self, index: int, width: int, height: int) -> list[Line]:
        tabs = [text(f" {each} ", BRAND + BADGE if each is self._which else MUTED) for each in _LISTS]
        top = (joined(tabs, width, ""), self._warning() or text(_LISTS[self._which][0], MUTED))
        if not self._shown:
            return empty_box(self._why_empty(), width, height, top)
        return requests_box(self._shown, index, self._listing.marks, (width, height), top)

    def action_move(self, rows: int) -> None:
        if self._picked and self._span is not None:
            self._span, self._end = max(0, min(self._span + rows, len(self._picked.spans) - 1)), 0
        elif self._shown:
            self._picked = self._shown[self._settle(rows)]
        self.draw()

    def action_turn(self, step: int) -> None:
        order = list(_LISTS)
        self._which = order[(order.index(self._which) + step) % len(order)]
        self._picked = self._sought = None
        self.draw()

    def action_open(self) -> None:
        if record := self._record():
            self._open(record)
            self.draw()

    def action_close(self) -> None:
        self._span = None
        self.refresh_bindings()
        self.draw()

    def action_other_end(self) -> None:
        self._end = (self._end + 1) % len(self._suspects())
        self.draw()

    def action_go_to_node(self) -> None:
        suspect = self._suspects()[self._end]
        if suspect.node:
            self.desk.go("Nodes", suspect.node)
        else:
            self.desk.controls.tell(f"{suspect.worker} has left the fleet", "warning")

    def action_change_cancel(self) -> None:
        marked = [record for record in self._known if self._listing.is_marked(record)] if self._span is None else []
        wanted = marked or list(filter(None, [self._record()]))
        if live := [record for record in wanted if record.outcome is Outcome.RUNNING]:
            self._picked = self._picked or self._record()
            call = partial(cancel_requests, self.desk.source.requests, live)
            self.desk.controls.confirm(
                "Cancel", preview_cancel(live), call, f"Cancelled {counted(len(live), 'request')}"
            )
        elif wanted:
            self.desk.controls.tell(f"{'They have' if len(wanted) > 1 else 'It has'} already ended", "warning")

    async def _fetch(self) -> list[RequestRecord]:
        source = self.desk.source.requests
        records = await source.find(RequestsQuery(self._which))
        running = self._picked.key if self._picked and self._picked.outcome is Outcome.RUNNING else None
        if (wanted := running or self._sought) and all(wanted not in (each.key, each.id) for each in records):
            records = records + await source.find(RequestsQuery(count=1, request_id=wanted[:128]))
        return records

    def _arrange(self) -> None:
        records = self._polled.value
        if records is None:
            records = self._reported() if self._polled.error or self.desk.session.replay else []
        if self._sought and not self._picked:
            found = next((record for record in records if self._sought in (record.key, record.id)), None)
            if found:
                self._open(found)
        if picked := self._picked:
            fresh = next((record for record in records if record.key == picked.key), None)
            if fresh is None and picked.arrived_at > self.desk.fleet.view.at and self.desk.session.replay:
                self._picked = self._span = None  # a replay has gone back to before it came
            elif fresh is None:
                place = next((at for at, record in enumerate(self._known) if record.key == picked.key), 0)
                records = [*records[:place], picked, *records[place:]]
            else:
                self._picked = fresh
        self._known, self._shown = records, self._listing.arrange(records)
        self.selected = self._picked.key if self._picked else None

    def _reported(self) -> list[RequestRecord]:
        """The few that each gateway puts in its report, which the recorder keeps."""
        records = [record for report in trace_reports(self.desk.fleet.view) for record in report.slowest]
        if self._which is not Selection.SLOWEST:
            records = [r for r in records if (r.outcome is Outcome.RUNNING) == (self._which is Selection.LIVE)]
        return selected(records, RequestsQuery(self._which))

    def _open(self, record: RequestRecord) -> None:
        self._picked, self._span, self._end = record, slowest_span(record), 0
        self.refresh_bindings()

    def _record(self) -> RequestRecord | None:
        if self._span is not None:
            return self._picked
        return next((record for record in self._shown if record.key == self.selected), None)

    def _suspects(self) -> list[Suspect]:
        record = self._picked
        assert record and self._span is not None
        found = suspects(self.desk.fleet.view, record, record.spans[min(self._span, len(record.spans) - 1)])
        self._end = min(self._end, len(found) - 1)
        return found

    def _warning(self) -> Line:
        polled = self._polled
        if self.desk.fleet.view.watch_only:
            return []
        if self.desk.session.replay:
            return text(f"recorded: only the slowest of {WINDOW_S} s", MUTED)
        if polled.value is None:
            return text("no gateway answers: as last reported", WARNING) if polled.error else []
        if polled.error or polled.age_s > STALE_AFTER_S:
            return text(f"no answer: {duration(max(polled.age_s, 1))} old", WARNING)
        if self._sought and not self._picked:
            return text(f"no record of {self._sought[:16]}", WARNING)
        missing = missing_gateways(self.desk.fleet.view)
        return text(f"{counted(missing, 'gateway')} missing", WARNING) if missing else []

    def _why_empty(self) -> list[str]:
        if self._known:
            return [f"None of {counted(len(self._known), 'request')} matches the filter"]
        if self.desk.fleet.view.watch_only:
            return ["Requests are not known", NEEDS_A_GATEWAY]
        if self.desk.session.replay:
            return ["No such request was recorded at this moment"]
        if self._polled.error:
            return ["Requests are not known", self._polled.error]
        if self._polled.value is None:
            return ["Asking the gateways…"]
        return [_LISTS[self._which][1], "Send one of your own with :try"]
