"""Wires a `FleetSource` to the screens."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.connections import Connections
from stoker_console.ui.commands import Command
from stoker_console.ui.controls import Controls
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.drawing.palette import MUTED
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.habits import HabitsApp
from stoker_console.ui.looks import THEMES, Looks, apply_looks, looks_from_environment
from stoker_console.ui.navigation import SCREENS, Navigation
from stoker_console.ui.news import News
from stoker_console.ui.panels.header import NUMBERED_SCREENS, Session
from stoker_console.ui.replayer import Replayer
from stoker_console.ui.screens.base import Desk, FleetScreen
from stoker_console.ui.screens.help import HelpScreen
from stoker_console.ui.screens.operations import OperationsScreen
from stoker_console.ui.screens.pick import PickDialog
from stoker_console.ui.screens.quit import QuitDialog
from stoker_console.ui.theme import THEME
from stoker_console.ui.time_travel import TimeTravel
from stoker_core.errors import StokerError
from stoker_fleet.operation import Operation
from stoker_fleet.view import FleetSource

_POLL_S = 1.0
_CONNECTING_POLL_S = 0.1
_STEP_S = 10
_LEAP_S = 300


class ConsoleApp(HabitsApp):
    """With `owns_fleet`, the caller stops the first fleet once the app has ended, so quitting asks first."""

    TITLE = "Stoker"
    CSS_PATH = "console.tcss"
    DEFAULT_MODE = SCREENS[0].TAB
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(number % NUMBERED_SCREENS), f"go({screen.TAB!r})", id=f"screen.{screen.TAB.lower()}")
            for number, screen in enumerate(SCREENS[:NUMBERED_SCREENS], 1)
        ),
        Binding("greater_than_sign", "more(1)", tooltip="the next screen that has no number", id="screen.more"),
        Binding("less_than_sign", "more(-1)", tooltip="the one before", id="screen.more_back"),
        Binding("escape", "retreat", tooltip="clear the filter or marks, or go back", id="view.retreat"),
        Binding("p", "freeze", tooltip="freeze the view, or resume; in a replay, play or pause", id="view.freeze"),
        Binding("left_square_bracket", f"step({-_STEP_S})", tooltip=f"replay: {_STEP_S} s back", id="time.back"),
        Binding("right_square_bracket", f"step({_STEP_S})", tooltip=f"replay: {_STEP_S} s on", id="time.on"),
        Binding("left_curly_bracket", f"step({-_LEAP_S})", tooltip="replay: 5 min back", id="time.leap_back"),
        Binding("right_curly_bracket", f"step({_LEAP_S})", tooltip="replay: 5 min on", id="time.leap_on"),
        Binding("question_mark", "help", "help", id="app.help"),
        Binding("q", "leave", "quit", tooltip="quit; the fleet runs on", id="app.quit"),
        Binding("q", "stop_fleet", "stop the fleet", tooltip="quit and stop the fleet", id="app.stop_fleet"),
        Binding("ctrl+c", "quit", show=False, priority=True, id="app.interrupt"),
    ]

    _frozen: bool
    _replayer: Replayer
    _era: tuple[bool, str | None]  # whether it is a replay, and of which bundle

    def __init__(
        self,
        source: FleetSource,
        *,
        readonly: bool = False,
        note: str | None = None,
        owns_fleet: bool = False,
        looks: Looks | None = None,
        connections: Connections | None = None,
        travel: TimeTravel | None = None,
    ) -> None:
        """`travel` is over `source`, and may already be in the past."""
        super().__init__()
        self._first, self._readonly, self._note, self._owns_fleet = source, readonly, note, owns_fleet
        self._connections = connections
        self._navigation = Navigation(self)
        self._attend(source, travel or TimeTravel(source))
        self.register_theme(THEME)
        self.theme = THEME.name
        self._looks = looks or Looks()
        apply_looks(self, self._looks)

    def on_mount(self) -> None:
        self.poll()
        self.set_interval(_POLL_S, self._tick)
        self._eager = self.set_interval(_CONNECTING_POLL_S, self._poll_while_connecting)

    def poll(self) -> None:
        desk, travel = self.desk, self._replayer.travel
        state, desk.source = travel.state, travel.source
        self._frozen &= state is None
        view = desk.source.view()
        if not self._frozen:
            desk.fleet = FleetFigures(view)
        frozen_for_s = view.at - desk.fleet.view.at if self._frozen else None
        readonly = self._readonly or state is not None
        desk.session = replace(desk.session, frozen_for_s=frozen_for_s, replay=state, readonly=readonly)
        desk.controls.off_because = "this is a replay" if state else "the console is read-only" if readonly else None
        labels = (desk.session.context, state and "REPLAY", desk.fleet.simulated and "SIMULATED")
        self.sub_title = " · ".join(label for label in labels if label)
        for message, severity in [] if state else self._news.since_last(view):
            desk.controls.tell(message, severity)
        if self._era != self._era_now() and self.shown and not desk.bar:
            self._era = self._era_now()
            self._navigation.renew(same_fleet=True)
        elif top := next((each for each in reversed(self.screen_stack) if isinstance(each, FleetScreen)), None):
            top.redraw()

    def go(self, tab: str, subject: str | None = None) -> None:
        self._navigation.go(tab, subject)

    def list_commands(self) -> list[Command]:
        screens = [
            Command((kind.TAB.lower(), *kind.ALIASES), f"open {kind.TAB}", partial(self.go, kind.TAB), "[ID]")
            for kind in SCREENS
        ]
        replayer = self._replayer
        return [
            *screens,
            Command(("replay",), "show the past: 03:05 (UTC), -10m, an incident or a file", replayer.go_to, "WHEN"),
            Command(("live",), "leave the replay", lambda _: replayer.leave()),
            Command(("export",), "write a bundle and a timeline", replayer.export, "[FILE]"),
            Command(("ctx", "context"), "switch to another fleet", self._choose_context, "[NAME]", self._contexts),
            Command(("theme",), "switch between dark and light", self._switch_theme, "[NAME]", lambda: THEMES),
            Command(("help",), "list the keys", lambda _: self.action_help()),
            Command(("q", "quit", "q!"), "quit", lambda _: self.finish_before_next_key(self.action_quit())),
        ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """`q` has two bindings, so that the footer says what it will do."""
        if action == ("leave" if self._owns_fleet else "stop_fleet"):
            return False
        return super().check_action(action, parameters)

    def action_go(self, tab: str) -> None:
        self.go(tab)

    def action_more(self, step: int) -> None:
        tabs = [screen.TAB for screen in SCREENS[NUMBERED_SCREENS:]]
        here = tabs.index(self.current_mode) if self.current_mode in tabs else min(0, -step)
        self.go(tabs[(here + step) % len(tabs)])

    def action_freeze(self) -> None:
        if self.desk.session.replay:
            self._replayer.toggle_playing()
        else:
            self._frozen = not self._frozen
            self.poll()

    def action_step(self, seconds: int) -> None:
        self._replayer.step(seconds)

    def action_retreat(self) -> None:
        listing = self._listing
        if listing and listing.filter:
            listing.filter = ""
        elif listing and listing.marks:
            listing.marks.clear()
        elif self._frozen:
            self.action_freeze()
        else:
            self._navigation.back()
        self._redraw()

    def action_help(self) -> None:
        if self.shown:
            bindings = [each for each in (*HabitsApp.BINDINGS, *self.BINDINGS) if isinstance(each, Binding)]
            shared = [each for each in bindings if each.action != ("leave" if self._owns_fleet else "stop_fleet")]
            readonly, watch_only = self.desk.session.readonly, self.desk.fleet.view.watch_only
            self.push_screen(HelpScreen(type(self.shown), SCREENS, shared, self.list_commands(), readonly, watch_only))

    def action_leave(self) -> None:
        self.exit()

    def action_stop_fleet(self) -> None:
        if not isinstance(self.screen, QuitDialog):
            elsewhere = self._connections and self._connections.current != self._connections.first_name
            dialog = QuitDialog(self._first.view(), self.desk.session.context if elsewhere else None)
            self.push_screen(dialog, lambda yes: self.exit() if yes else None)

    async def action_quit(self) -> None:
        """Ctrl+C and Ctrl+Q do what `q` does."""
        if self._owns_fleet:
            self.action_stop_fleet()
        else:
            self.action_leave()

    def _attend(self, source: FleetSource, travel: TimeTravel) -> None:
        """Everything that belongs to one fleet is made here, and so none of it can pass to the next."""
        connections = self._connections
        option = connections.fleet_option() if connections else ""
        controls = Controls(self, source, self.poll, partial(self._watch_operation, source), option)
        self._live, self._news = source, News()
        self._frozen = False
        self._replayer = Replayer(self, travel, self.poll, controls.tell)
        self._era = self._era_now()
        session = Session(
            self._note if source is self._first else None,
            self._readonly or travel.state is not None,
            screens=tuple(screen.TAB for screen in SCREENS),
            context=connections.current if connections else None,
            replay=travel.state,
        )
        fleet = FleetFigures(travel.source.view())
        self.desk = Desk(travel.source, controls, fleet, session, self.go, self._replayer.go_to)

    def _era_now(self) -> tuple[bool, str | None]:
        state = self._replayer.travel.state
        return state is not None, state.bundle if state else None

    def _tick(self) -> None:
        self._replayer.tick()
        self.poll()

    def _poll_while_connecting(self) -> None:
        """So that the first answer is shown at once, and the last."""
        views = self._live.view(), self.desk.fleet.view
        heard, shown = ([bool(node.status or node.error) for node in view.nodes] for view in views)
        if all(heard):
            self._eager.pause()
        if (any(heard), all(heard)) != (any(shown), all(shown)) and not (self._frozen or self.desk.session.replay):
            self.poll()

    def _watch_operation(self, source: FleetSource, operation: Operation) -> None:
        if source is self._live and not self.desk.session.replay:
            screen = self._navigation.screen_of(OperationsScreen.TAB)
            assert isinstance(screen, OperationsScreen)
            screen.select(operation)
            self._frozen = False
            self.poll()
            if self.shown and not self.desk.bar:
                self.go(screen.TAB)
                return
        self.desk.controls.tell(f"#{operation.id} has begun: {operation.summary}")  # the operator has gone on

    def _contexts(self) -> list[str]:
        try:
            return self._connections.names() if self._connections else []
        except StokerError:  # running the command says why
            return []

    def _choose_context(self, name: str) -> None:
        if (connections := self._connections) is None:
            raise StokerError("This console was opened on one source, and has no contexts")
        if name:
            self.finish_before_next_key(self._switch_context(connections, name))
            return
        if len(names := connections.names()) == 1:
            raise StokerError("There is no other context; `stoker context add NAME FILE` saves one")
        options = {each: text(each) + text(" (now)" if each == connections.current else "", MUTED) for each in names}
        dialog = PickDialog("Contexts", "Which fleet?", options, "enter switches")
        self.push_screen(dialog, lambda chosen: self._choose_context(chosen) if chosen else None)

    async def _switch_context(self, connections: Connections, name: str) -> None:
        if name == connections.current:
            return
        try:
            source = await connections.switch(name)
        except StokerError as error:
            self.desk.controls.tell(f"Cannot switch: {error}", "error")
            return
        self.clear_notifications()
        self._attend(source, TimeTravel(source))
        self._navigation.renew(same_fleet=False)
        self._eager.resume()
        self.poll()

    def _switch_theme(self, name: str) -> None:
        other = next(each for each in THEMES if each != self._looks.theme)
        self._looks = looks_from_environment(name or other, self._looks.ascii)
        apply_looks(self, self._looks)
