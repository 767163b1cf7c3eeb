"""The KV cache's tiers, for the fleet or for the selected worker."""

from collections.abc import Callable
from typing import Any, ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.cache import CacheFigures, Slots
from stoker_console.ui.figures.cache_health import cache_words, leaked_blocks, oldest_lease_s
from stoker_console.ui.figures.workers import SORTS, Worker
from stoker_console.ui.forms import cache_form
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.cache.layout import CacheScene, cache_body
from stoker_console.ui.panels.cache.lists import Requests, WorkerRows
from stoker_console.ui.panels.cache.page import cache_page, requests_page
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.cache_change import CacheVerb
from stoker_fleet.incident import Incident, IncidentKind
from stoker_fleet.routes import RoutesQuery

_FLEET = ""  # the first row's key, which no worker has
_REQUESTS_EVERY_S = 2.0
_CATCH_UP_PAUSE_S = 0.03  # between the slots of a large fleet's history, for keys to get in
_FLEET_REQUESTS = 50
_SEARCHED_REQUESTS = 500  # for those of one worker
_SORTS: dict[str, Callable[[Worker], Any]] = {
    "ownerless": lambda worker: -leaked_blocks(worker),
    "lease age": lambda worker: -oldest_lease_s(worker),
    "KV": SORTS["KV"],
}


class _Details(Page):
    """The remedy can be applied from here, where its evidence is."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("A", "change_as_advised", id="cache.details.apply")]

    def __init__(self, lines: Callable[[int], list[Line]], apply: Callable[[], None]) -> None:
        super().__init__("Cache", lines)
        self._apply = apply

    def action_change_as_advised(self) -> None:
        self.dismiss()
        self._apply()


class CacheScreen(ListScreen[str]):
    TAB = "Cache"
    ALIASES = ("kv",)
    INCIDENT_KINDS = (
        IncidentKind.LEAKED_LEASES,
        IncidentKind.FULL_DISK,
        IncidentKind.KV_PRESSURE,
        IncidentKind.HIT_RATE_COLLAPSE,
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,d", "describe", "details", tooltip="leases, disks and every counter", id="cache.details"),
        Binding("S", "change_cache('resize')", "resize", tooltip="resize a tier", id="cache.resize"),
        Binding("T", "change_cache('trim')", "trim", tooltip="trim the coldest blocks", id="cache.trim"),
        Binding("F", "change_cache('flush')", "flush", tooltip="flush the cache", id="cache.flush"),
        Binding("L", "change_reclaim", "reclaim", tooltip="reclaim leaked blocks", id="cache.reclaim"),
        Binding("w", "explain", "why", tooltip="why each request went where it did", id="cache.why"),
        Binding("v", "switch_list", show=False, tooltip="requests or prefixes, where one fits", id="cache.list"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._settled: Slots = {}
        self._settled_for = self._heard_from()
        self._whole = CacheFigures(desk.fleet, settled=self._settled)
        self._is_catching_up = False
        self.listing = self._listing = Listing[Worker](lambda worker: worker.identity, cache_words, _SORTS)
        self._rows = WorkerRows([None])
        self._requests = Requests()
        self._asking = False
        self._prefers_prefixes = False

    def on_mount(self) -> None:
        self.set_interval(_REQUESTS_EVERY_S, self._ask)

    def on_screen_resume(self) -> None:
        self._ask()

    def row_keys(self) -> list[str]:
        """A filter that matches leaves the fleet's row out, so the screen narrows to the first match."""
        listing = self._listing
        workers = listing.arrange(self.desk.fleet.workers)
        note = "↑↓ narrows" if not listing.filter else "" if workers else "none matches"
        self._rows = WorkerRows(workers if listing.filter and workers else [None, *workers], listing.is_marked, note)
        return [worker.status.id if worker else _FLEET for worker in self._rows.workers]

    def reveal(self, subject: str) -> None:
        """A worker, or a node's first."""
        if worker := next(
            (each for each in self.desk.fleet.workers if subject in (each.status.id, each.node.id)), None
        ):
            self.selected, self._listing.filter = worker.status.id, ""

    def selected_identity(self) -> tuple[str, int] | None:
        return worker.identity if (worker := self._worker()) else None

    def text_to_copy(self) -> str | None:
        return self.selected or None

    def incident_at_hand(self) -> Incident | None:
        """The selected worker's own comes first."""
        names = {worker.status.id, worker.node.id} if (worker := self._worker()) else set()
        ours = (each for each in self.desk.fleet.view.open_incidents if each.kind in self.INCIDENT_KINDS)
        return next((each for each in ours if names & {each.subject, *each.workers}), super().incident_at_hand())

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Another engine keeps its own cache."""
        return action not in ("change_cache", "change_reclaim") or not self._shown().all_external

    def body(self, index: int, width: int, height: int) -> list[Line]:
        scene = CacheScene(self._fleet(), self._shown(), index, self._requests, self._prefers_prefixes, self._rows)
        if scene.fleet.is_large and not self._is_catching_up:
            self._is_catching_up = True
            self.set_timer(_CATCH_UP_PAUSE_S, self._catch_up)
        return cache_body(scene, width, height)

    def action_change_cache(self, verb: str) -> None:
        worker = self._worker()
        self.desk.controls.change_cache(cache_form(CacheVerb(verb), worker.status if worker else None))

    def action_change_reclaim(self) -> None:
        """On the marked workers, else the selected one, else all that leak."""
        marked = list(filter(self._listing.is_marked, self.desk.fleet.workers))
        if leaking := [each.status.id for each in marked or self._shown().workers if leaked_blocks(each)]:
            self.desk.controls.act(Verb.RECLAIM, leaking)
        else:
            self.desk.controls.tell("No blocks have leaked there, so there is nothing to reclaim")

    def action_describe(self) -> None:
        def apply() -> None:
            if self.check_action("change_as_advised", ()):
                self.action_change_as_advised()

        def lines(width: int) -> list[Line]:
            incident = self.incident_at_hand()
            offered = incident if self.check_action("change_as_advised", ()) else None
            return cache_page(self._shown(), width, offered.remedy.text if offered else None)

        self.app.push_screen(_Details(lines, apply))

    def action_explain(self) -> None:
        cache, requests = self._shown(), self._requests  # held still, to be read
        self.app.push_screen(Page("Latest requests", lambda width: requests_page(cache, requests, width)))

    def action_switch_list(self) -> None:
        self._prefers_prefixes = not self._prefers_prefixes
        self.draw()

    def _fleet(self) -> CacheFigures:
        if self._whole.fleet is not self.desk.fleet:
            if self._settled_for != (heard_from := self._heard_from()):
                self._settled, self._settled_for = {}, heard_from
            self._whole = CacheFigures(self.desk.fleet, settled=self._settled)
        return self._whole

    def _heard_from(self) -> tuple[object, int]:
        return self.desk.source, sum(len(node.workers) for node in self.desk.fleet.view.nodes if node.status)

    def _catch_up(self) -> None:
        """The next view shows what this adds."""
        self._is_catching_up = self.is_current and self._whole.catch_up()
        if self._is_catching_up:
            self.set_timer(_CATCH_UP_PAUSE_S, self._catch_up)

    def _worker(self) -> Worker | None:
        return next((each for each in self.desk.fleet.workers if each.status.id == self.selected), None)

    def _shown(self) -> CacheFigures:
        return self._fleet().narrowed_to(worker) if (worker := self._worker()) else self._fleet()

    def _ask(self) -> None:
        is_held = self.desk.session.frozen_for_s is not None and self._requests != Requests()
        if self.is_active and not self._asking and not is_held:
            self._asking = True
            self.run_worker(self._read_requests())

    async def _read_requests(self) -> None:
        had_none = not self._requests.records
        try:
            query = RoutesQuery(_SEARCHED_REQUESTS if self.selected else _FLEET_REQUESTS)
            self._requests = Requests(await self.desk.source.routes(query))
        except StokerError as error:
            self._requests = Requests(error=str(error))
        finally:
            self._asking = False
        if had_none or self._requests.error:  # else the next view is soon enough, and drawing is dear
            self.draw()
