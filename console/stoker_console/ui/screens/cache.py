"""The KV cache's tiers, for the fleet or for the selected worker."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.cache import CacheFigures
from stoker_console.ui.forms import cache_form
from stoker_console.ui.panels.cache.layout import CacheScene, cache_body
from stoker_console.ui.panels.cache.lists import Requests
from stoker_console.ui.panels.cache.page import cache_page, requests_page
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.errors import StokerError
from stoker_fleet.cache_change import CacheVerb
from stoker_fleet.routes import RoutesQuery

_FLEET = ""  # the first row's key, which no worker has
_REQUESTS_EVERY_S = 2.0
_FLEET_REQUESTS = 50
_SEARCHED_REQUESTS = 500  # for those of one worker


class CacheScreen(ListScreen[str]):
    TAB = "Cache"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("S", "change_cache('resize')", "resize", tooltip="resize a tier", id="cache.resize"),
        Binding("T", "change_cache('trim')", "trim", tooltip="trim the coldest blocks", id="cache.trim"),
        Binding("F", "change_cache('flush')", "flush", tooltip="flush the cache", id="cache.flush"),
        Binding("d", "describe", "details", tooltip="every counter, and the cluster store", id="cache.details"),
        Binding("w", "explain", "why", tooltip="why each request went where it did", id="cache.why"),
        Binding("v", "switch_list", show=False, tooltip="requests or prefixes, where one fits", id="cache.list"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._whole = CacheFigures(desk.fleet)
        self._requests = Requests()
        self._asking = False
        self._prefers_prefixes = False

    def on_mount(self) -> None:
        self.set_interval(_REQUESTS_EVERY_S, self._ask)

    def on_screen_resume(self) -> None:
        self._ask()

    def row_keys(self) -> list[str]:
        return [_FLEET, *(worker.status.id for worker in self.desk.fleet.workers)]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        scene = CacheScene(self._fleet(), self._shown(), index, self._requests, self._prefers_prefixes)
        return cache_body(scene, width, height)

    def action_change_cache(self, verb: str) -> None:
        worker = self._shown().worker
        self.desk.controls.change_cache(cache_form(CacheVerb(verb), worker.status if worker else None))

    def action_describe(self) -> None:
        self.app.push_screen(Page("Cache", lambda width: cache_page(self._shown(), width)))

    def action_explain(self) -> None:
        cache, requests = self._shown(), self._requests  # held still, to be read
        self.app.push_screen(Page("Latest requests", lambda width: requests_page(cache, requests, width)))

    def action_switch_list(self) -> None:
        self._prefers_prefixes = not self._prefers_prefixes
        self.draw()

    def _fleet(self) -> CacheFigures:
        if self._whole.fleet is not self.desk.fleet:
            self._whole = CacheFigures(self.desk.fleet)
        return self._whole

    def _shown(self) -> CacheFigures:
        worker = next((each for each in self.desk.fleet.workers if each.status.id == self.selected), None)
        return CacheFigures(self.desk.fleet, worker) if worker else self._fleet()

    def _ask(self) -> None:
        is_held = self.desk.session.frozen_for_s is not None and self._requests != Requests()
        if self.is_active and not self._asking and not is_held:
            self._asking = True
            self.run_worker(self._read_requests())

    async def _read_requests(self) -> None:
        try:
            query = RoutesQuery(_SEARCHED_REQUESTS if self.selected else _FLEET_REQUESTS)
            self._requests = Requests(await self.desk.source.routes(query))
        except StokerError as error:
            self._requests = Requests(error=str(error))
        finally:
            self._asking = False
        self.draw()
