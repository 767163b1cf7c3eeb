"""Wires a `FleetSource` to the screens."""

from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType
from textual.notifications import SeverityLevel

from stoker_console.formatting import plain
from stoker_console.ui.panels.header import Session
from stoker_console.ui.screens.action import ActionDialog
from stoker_console.ui.screens.help import HelpScreen
from stoker_console.ui.screens.overview import OverviewScreen
from stoker_console.ui.screens.quit import QuitDialog
from stoker_console.ui.screens.role import RoleDialog
from stoker_console.ui.theme import THEME
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.previews import plan_action
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetSource

_POLL_S = 1.0
_LONGEST_NOTIFICATION_CHARS = 300
_NOTIFICATION_S = {"information": 5, "warning": 8, "error": 15}


class ConsoleApp(App[None]):
    """With `owns_fleet`, the caller stops the fleet once the app has ended, so quitting asks first."""

    TITLE = "Stoker"
    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "help", "help", id="app.help"),
        Binding("q", "leave", "quit", id="app.quit"),
        Binding("q", "stop_fleet", "stop the fleet", id="app.stop_fleet"),
        Binding("ctrl+c", "quit", show=False, priority=True, id="app.interrupt"),
    ]

    def __init__(
        self, source: FleetSource, *, readonly: bool = False, note: str | None = None, owns_fleet: bool = False
    ) -> None:
        super().__init__()
        self._source = source
        self._session = Session(note, readonly)
        self._owns_fleet = owns_fleet
        self.register_theme(THEME)
        self.theme = THEME.name

    def get_default_screen(self) -> OverviewScreen:
        self._overview = OverviewScreen(self._source.view(), self._session)
        return self._overview

    def on_mount(self) -> None:
        self.set_interval(_POLL_S, self.poll)

    def poll(self) -> None:
        self._overview.show(self._source.view())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """`q` has two bindings, so that the footer says what it will do."""
        return action != ("leave" if self._owns_fleet else "stop_fleet")

    def action_help(self) -> None:
        self.push_screen(HelpScreen(readonly=self._session.readonly, owns_fleet=self._owns_fleet))

    def action_leave(self) -> None:
        self.exit()

    def action_stop_fleet(self) -> None:
        if not isinstance(self.screen, QuitDialog):
            self.push_screen(QuitDialog(self._source.view()), lambda yes: self.exit() if yes else None)

    async def action_quit(self) -> None:
        """Ctrl+C and Ctrl+Q do what `q` does."""
        if self._owns_fleet:
            self.action_stop_fleet()
        else:
            self.action_leave()

    def on_overview_screen_role_change_wanted(self, message: OverviewScreen.RoleChangeWanted) -> None:
        if not (worker := self._read_afresh(message.worker_id)):
            return
        dialog = RoleDialog(worker, self._source.view)

        def answered(yes: bool | None) -> None:
            if yes:
                self.run_worker(self._set_role(dialog.worker, dialog.role))

        self.push_screen(dialog, answered)

    def on_overview_screen_action_wanted(self, message: OverviewScreen.ActionWanted) -> None:
        if not (worker := self._read_afresh(message.worker_id)):
            return
        view = self._source.view()
        verb = Verb.UNCORDON if message.verb is Verb.CORDON and worker.cordoned else message.verb
        node_is_held = any(node.id == worker.node and node.status and node.status.cordoned for node in view.nodes)
        action, preview = plan_action(
            view, verb, worker.node, None if verb is Verb.UNCORDON and node_is_held else worker
        )

        def answered(yes: bool | None) -> None:
            if yes:
                self.run_worker(self._act(action))

        self.push_screen(ActionDialog(verb, preview), answered)

    def _read_afresh(self, worker_id: str) -> WorkerStatus | None:
        """The table may be frozen, and a preview must describe the fleet as it is."""
        if self.screen is not self._overview:
            return None
        worker = next((each for each in self._source.view().workers if each.id == worker_id), None)
        if worker is None:
            self._tell(f"{worker_id} has left the fleet", "warning")
        return worker

    async def _act(self, action: Action) -> None:
        try:
            await self._source.act(action)
        except StokerError as error:
            self._tell(f"Cannot {action.verb}: {error}", "error")
        else:
            self._tell(f"Asked {action.node} to {action.verb} {action.worker or 'itself'}", "information")
            self.poll()

    async def _set_role(self, worker: WorkerStatus, role: Role) -> None:
        try:
            await self._source.set_role(worker, role)
        except StokerError as error:
            self._tell(f"Role change failed: {error}", "error")
        else:
            self._tell(f"{worker.id} is now {role}", "information")
            self.poll()

    def _tell(self, message: str, severity: SeverityLevel) -> None:
        line = plain(message)
        if len(line) > _LONGEST_NOTIFICATION_CHARS:
            line = line[:_LONGEST_NOTIFICATION_CHARS] + "…"
        self.notify(line, severity=severity, timeout=_NOTIFICATION_S[severity], markup=False)
