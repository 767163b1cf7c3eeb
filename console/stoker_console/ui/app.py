"""Wires a `FleetSource` to the screens."""

from dataclasses import replace
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from stoker_console.ui.controls import Controls
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.lead import operations_of
from stoker_console.ui.panels.header import Session
from stoker_console.ui.screens.audit import AuditScreen
from stoker_console.ui.screens.base import Desk, FleetScreen
from stoker_console.ui.screens.cache import CacheScreen
from stoker_console.ui.screens.help import HelpScreen
from stoker_console.ui.screens.incidents import IncidentsScreen
from stoker_console.ui.screens.logs import LogsScreen
from stoker_console.ui.screens.models import ModelsScreen
from stoker_console.ui.screens.nodes import NodesScreen
from stoker_console.ui.screens.operations import OperationsScreen
from stoker_console.ui.screens.overview import OverviewScreen
from stoker_console.ui.screens.pools import PoolsScreen
from stoker_console.ui.screens.quit import QuitDialog
from stoker_console.ui.screens.requests import RequestsScreen
from stoker_console.ui.screens.transfers import TransfersScreen
from stoker_console.ui.screens.trial import TrialScreen
from stoker_console.ui.theme import THEME
from stoker_fleet.operation import Operation, OperationState
from stoker_fleet.view import FleetSource, FleetView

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
    AuditScreen,
    TrialScreen,
)

_POLL_S = 1.0


class ConsoleApp(App[None]):
    """With `owns_fleet`, the caller stops the fleet once the app has ended, so quitting asks first."""

    TITLE = "Stoker"
    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False
    DEFAULT_MODE = OverviewScreen.TAB
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(number % 10), f"switch_mode({screen.TAB!r})", show=False, id=f"screen.{screen.TAB.lower()}")
            for number, screen in enumerate(SCREENS[:10], 1)
        ),
        Binding("p", "freeze", show=False, id="view.freeze"),
        Binding("escape", "retreat", show=False, id="view.retreat"),
        Binding("question_mark", "help", "help", id="app.help"),
        Binding("q", "leave", "quit", id="app.quit"),
        Binding("q", "stop_fleet", "stop the fleet", id="app.stop_fleet"),
        Binding("ctrl+c", "quit", show=False, priority=True, id="app.interrupt"),
    ]

    def __init__(
        self, source: FleetSource, *, readonly: bool = False, note: str | None = None, owns_fleet: bool = False
    ) -> None:
        super().__init__()
        session = Session(note, readonly, screens=tuple(screen.TAB for screen in SCREENS))
        controls = Controls(self, source, self.poll, self._watch_operation)
        self._desk = Desk(source, controls, FleetFigures(source.view()), session, self.go)
        self._owns_fleet = owns_fleet
        self._frozen = False
        self._newest_heard: int | None = None
        self._unfinished: set[int] = set()
        self._opened: dict[type[FleetScreen], FleetScreen] = {}
        for screen in SCREENS:
            self.add_mode(screen.TAB, lambda screen=screen: self._screen_of(screen))  # type: ignore[misc]
        self.register_theme(THEME)
        self.theme = THEME.name

    def on_mount(self) -> None:
        self.poll()
        self.set_interval(_POLL_S, self.poll)

    def poll(self) -> None:
        desk, view = self._desk, self._desk.source.view()
        if not self._frozen:
            desk.fleet = FleetFigures(view)
        desk.session = replace(desk.session, frozen_for_s=view.at - desk.fleet.view.at if self._frozen else None)
        self.sub_title = "SIMULATED" if desk.fleet.simulated else ""
        self._announce_failures(view)
        for screen in self.screen_stack:
            if isinstance(screen, FleetScreen) and screen.is_mounted:
                screen.draw()

    def go(self, tab: str, subject: str | None = None) -> None:
        if subject:
            self._screen_of(next(kind for kind in SCREENS if tab == kind.TAB)).reveal(subject)
        self.switch_mode(tab)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """`q` has two bindings, so that the footer says what it will do."""
        return action != ("leave" if self._owns_fleet else "stop_fleet")

    def action_freeze(self) -> None:
        self._frozen = not self._frozen
        self.poll()

    def action_retreat(self) -> None:
        if self._frozen:
            self.action_freeze()
        else:
            self.switch_mode(OverviewScreen.TAB)

    def action_help(self) -> None:
        self.push_screen(HelpScreen(SCREENS, readonly=self._desk.session.readonly, owns_fleet=self._owns_fleet))

    def action_leave(self) -> None:
        self.exit()

    def action_stop_fleet(self) -> None:
        if not isinstance(self.screen, QuitDialog):
            self.push_screen(QuitDialog(self._desk.source.view()), lambda yes: self.exit() if yes else None)

    async def action_quit(self) -> None:
        """Ctrl+C and Ctrl+Q do what `q` does."""
        if self._owns_fleet:
            self.action_stop_fleet()
        else:
            self.action_leave()

    def _screen_of(self, kind: type[FleetScreen]) -> FleetScreen:
        if kind not in self._opened:
            self._opened[kind] = kind(self._desk)
        return self._opened[kind]

    def _watch_operation(self, operation: Operation) -> None:
        screen = self._screen_of(OperationsScreen)
        assert isinstance(screen, OperationsScreen)
        screen.select(operation)
        self._frozen = False
        self.poll()
        if self.screen.is_modal:  # the operator has gone on to something else
            self._desk.controls.tell(f"#{operation.id} has begun: {operation.summary}")
        else:
            self.switch_mode(screen.TAB)

    def _announce_failures(self, view: FleetView) -> None:
        """Of operations that fail while the console is open, whichever screen it shows."""
        operations = operations_of(view)
        for each in operations if self._newest_heard is not None else ():
            is_news = each.id in self._unfinished or each.id > (self._newest_heard or 0)
            if is_news and each.state is OperationState.FAILED and each.ended_at:
                self._desk.controls.tell(f"#{each.id} failed: {each.cause}", "error")
        if view.lead:
            self._newest_heard = max((each.id for each in operations), default=0)
            self._unfinished = {each.id for each in operations if each.ended_at is None}
