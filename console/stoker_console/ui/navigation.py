"""Which screen is open, and the way back."""

from collections import deque
from functools import partial

from textual.screen import Screen

from stoker_console.ui.habits import HabitsApp
from stoker_console.ui.screens.audit import AuditScreen
from stoker_console.ui.screens.base import FleetScreen, ListScreen
from stoker_console.ui.screens.cache import CacheScreen
from stoker_console.ui.screens.incidents import IncidentsScreen
from stoker_console.ui.screens.logs import LogsScreen
from stoker_console.ui.screens.models import ModelsScreen
from stoker_console.ui.screens.nodes import NodesScreen
from stoker_console.ui.screens.operations import OperationsScreen
from stoker_console.ui.screens.overview import OverviewScreen
from stoker_console.ui.screens.pools import PoolsScreen
from stoker_console.ui.screens.queue import QueueScreen
from stoker_console.ui.screens.requests import RequestsScreen
from stoker_console.ui.screens.speculation import SpeculationScreen
from stoker_console.ui.screens.transfers import TransfersScreen
from stoker_console.ui.screens.trial import TrialScreen
from stoker_console.ui.screens.usage import UsageScreen

SCREENS: tuple[type[FleetScreen], ...] = (
    OverviewScreen,
    PoolsScreen,
    ModelsScreen,
    OperationsScreen,
    CacheScreen,
    IncidentsScreen,
    NodesScreen,
    RequestsScreen,
    TransfersScreen,
    LogsScreen,
    QueueScreen,
    UsageScreen,
    AuditScreen,
    SpeculationScreen,
    TrialScreen,
)

_BLANK = "blank"  # a mode to stand on, since the open one cannot be removed
_LONGEST_TRAIL = 32


class Navigation:
    """Each screen is a Textual mode, made when it is first opened."""

    def __init__(self, app: HabitsApp) -> None:
        self._app = app
        self._opened: dict[str, FleetScreen] = {}
        self._trail: deque[str] = deque(maxlen=_LONGEST_TRAIL)
        app.add_mode(_BLANK, Screen)
        self._add_modes()

    def screen_of(self, tab: str) -> FleetScreen:
        if tab not in self._opened:
            self._opened[tab] = next(kind for kind in SCREENS if tab == kind.TAB)(self._app.desk)
        return self._opened[tab]

    def go(self, tab: str, subject: str | None = None) -> None:
        here = self._app.current_mode
        if subject:
            screen = self.screen_of(tab)
            if screen.listing:
                screen.listing.filter = ""  # it might hide the row
            screen.reveal(subject)
        if tab != here:
            self._trail.append(here)
        self._show(tab)
        while len(self._app.screen_stack) > 1:  # details that were left open over it
            self._app.pop_screen()

    def back(self) -> None:
        if len(self._app.screen_stack) > 1:
            self._app.pop_screen()
        else:
            self._show(self._trail.pop() if self._trail else SCREENS[0].TAB)

    def renew(self, same_fleet: bool) -> None:
        """Make every screen anew, so that nothing read from one source is shown as another's."""
        app, tab = self._app, self._app.current_mode
        before, self._opened = self._opened, {}
        app.switch_mode(_BLANK)
        for kind in SCREENS:
            app.finish_before_next_key(app.remove_mode(kind.TAB))
        self._add_modes()
        if not same_fleet:
            self._trail.clear()
        for name, old in before.items() if same_fleet else ():
            new = self.screen_of(name)
            if old.listing and new.listing:
                new.listing.filter, new.listing.sort = old.listing.filter, old.listing.sort
                new.listing.reverse = old.listing.reverse
            if isinstance(old, ListScreen) and isinstance(new, ListScreen) and isinstance(old.selected, str):
                new.selected = old.selected
        self._show(tab)

    def _add_modes(self) -> None:
        for kind in SCREENS:
            self._app.add_mode(kind.TAB, partial(self.screen_of, kind.TAB))

    def _show(self, tab: str) -> None:
        if tab == self._app.current_mode and self._app.shown:
            self._app.shown.redraw()
        self._app.finish_before_next_key(self._app.switch_mode(tab))
