"""Choose a worker's role, see what it would do, confirm."""

from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line, clip, fit, restyled, text
from stoker_console.ui.drawing.palette import BRAND, MUTED, SELECTED
from stoker_console.ui.panels.marks import ROLE_STYLES
from stoker_console.ui.screens.confirm import ConfirmDialog, preview_lines
from stoker_core.protocol import Role
from stoker_fleet.previews import preview_role_change
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetView

_JOBS = {
    Role.PREFILL: "computes prompts and hands their KV on",
    Role.DECODE: "generates tokens",
    Role.MIXED: "does both",
}
_PREVIEW_ROWS = 8  # kept whatever the choice, so that the dialog does not jump
_PREVIEW_REFRESH_S = 1.0


class RoleDialog(ConfirmDialog):
    """`worker` stays as it was when the dialog opened, so the change is refused if it restarts meanwhile."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "choose(-1)", id="role.previous"),
        Binding("down,j", "choose(1)", id="role.next"),
    ]

    def __init__(self, worker: WorkerStatus, latest_view: Callable[[], FleetView]) -> None:
        super().__init__("Change role", "Yes, change it", "↑↓ role · y confirms · esc cancels")
        self.worker = worker
        self.role = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        self._latest_view = latest_view

    def on_mount(self) -> None:
        self.set_interval(_PREVIEW_REFRESH_S, self.redraw)

    def action_choose(self, step: int) -> None:
        roles = list(Role)
        self.role = roles[(roles.index(self.role) + step) % len(roles)]
        self.query_one("#no").focus()  # a Yes was meant for the choice before
        self._yes.disabled = self.role is self.worker.role
        self.redraw()

    def question(self, width: int) -> list[Line]:
        preview = preview_role_change(self._latest_view(), self.worker, self.role)
        options = [self._option(role, width) for role in Role]
        return [*options, [], *preview_lines(preview, width, _PREVIEW_ROWS)]

    def _option(self, role: Role, width: int) -> Line:
        chosen = role is self.role
        line = text("► " if chosen else "  ", BRAND) + fit(text(role, ROLE_STYLES[role]), 9)
        line += text(_JOBS[role] + (" (now)" if role is self.worker.role else ""), MUTED)
        return restyled(fit(line, width), SELECTED) if chosen else clip(line, width)
