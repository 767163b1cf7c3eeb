"""Every way in which the console changes a fleet: a dialog that previews it, then the call, off the key handler."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from textual.app import App
from textual.notifications import SeverityLevel

from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import Line, fit, text
from stoker_console.ui.drawing.palette import MUTED, STRONG
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.lead import advice_of, lead_problem, model_names, split_of
from stoker_console.ui.forms import Form
from stoker_console.ui.panels.marks import ROLE_STYLES, split_mark
from stoker_console.ui.screens.choice import ChoiceDialog
from stoker_console.ui.screens.form import FormDialog
from stoker_console.ui.screens.pick import PickDialog
from stoker_console.ui.screens.preview import PreviewDialog
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.action import Verb
from stoker_fleet.agent_link import UnreachableError
from stoker_fleet.cache_change import CacheChange
from stoker_fleet.cache_previews import preview_cache_change
from stoker_fleet.incident import Incident
from stoker_fleet.operation import AutopilotMode, Change, Move, Operation, Rollback
from stoker_fleet.preview import Preview
from stoker_fleet.previews import plan_action, preview_autopilot, preview_cancellation, preview_role_change
from stoker_fleet.state import Pin, WorkerStatus
from stoker_fleet.view import FleetSource

Arguments = ParamSpec("Arguments")

_LONGEST_NOTIFICATION_CHARS = 300
_NOTIFICATION_S = {"information": 5, "warning": 8, "error": 15}
_OPTION_COLUMNS = 66
_JOBS = {
    Role.PREFILL: "computes prompts and hands their KV on",
    Role.DECODE: "generates tokens",
    Role.MIXED: "does both",
}
_MODES = {
    AutopilotMode.OFF: "does nothing",
    AutopilotMode.ADVISE: "suggests changes",
    AutopilotMode.ACT: "makes them",
}


def _in_a_worker(
    flow: Callable[Concatenate["Controls", Arguments], Coroutine[Any, Any, None]],
) -> Callable[Concatenate["Controls", Arguments], None]:
    @wraps(flow)
    def start(controls: "Controls", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        async def run() -> None:
            if not controls.app.screen.is_modal:  # keys typed ahead may ask for a second dialog
                await flow(controls, *arguments, **options)

        controls.app.run_worker(run)  # type: ignore[arg-type]  # it takes an async function too

    return start


class Controls:
    """Each reads the fleet afresh: the screen may be frozen, and a preview must describe the fleet as it is."""

    def __init__(
        self,
        app: App[None],
        source: FleetSource,
        on_change: Callable[[], None],
        on_begun: Callable[[Operation], None],
    ) -> None:
        self.app = app
        self._source, self._on_change, self._on_begun = source, on_change, on_begun

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        line = plain(message)
        if len(line) > _LONGEST_NOTIFICATION_CHARS:
            line = line[:_LONGEST_NOTIFICATION_CHARS] + "…"
        self.app.notify(line, severity=severity, timeout=_NOTIFICATION_S[severity], markup=False)

    @_in_a_worker
    async def change_role(self, worker_id: str) -> None:
        """The worker stays as it was when the dialog opened, so the change is refused if it restarts meanwhile."""
        if not (worker := self._worker(worker_id)):
            return
        options = {role: fit(text(role, ROLE_STYLES[role]), 9) + text(_JOBS[role], MUTED) for role in Role}
        first = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        dialog = ChoiceDialog(
            "Change role",
            options,
            worker.role,
            first,
            lambda role: preview_role_change(self._source.view(), worker, role),
        )
        if await self.app.push_screen_wait(dialog):
            call = self._source.set_role(worker, dialog.chosen)
            await self._call(call, f"{worker.id} is now {dialog.chosen}", "Role change failed")

    @_in_a_worker
    async def act(self, verb: Verb, worker_id: str) -> None:
        """A cordon or a pin that is already there is lifted."""
        if not (worker := self._worker(worker_id)):
            return
        view = self._source.view()
        if verb is Verb.CORDON and worker.cordoned:
            verb = Verb.UNCORDON
        elif verb is Verb.PIN and worker.pin in (Pin.PINNED, Pin.MOVED):
            verb = Verb.UNPIN
        node_is_held = any(node.id == worker.node and node.status and node.status.cordoned for node in view.nodes)
        whole_node = verb is Verb.UNCORDON and node_is_held
        action, preview = plan_action(view, verb, worker.node, None if whole_node else worker)
        if await self.app.push_screen_wait(PreviewDialog(verb.capitalize(), f"Yes, {verb} it", preview)):
            done = f"Asked {action.node} to {verb} {action.worker or 'itself'}"
            await self._call(self._source.act(action), done, f"Cannot {verb}")

    @_in_a_worker
    async def act_on_node(self, verb: Verb, node_id: str) -> None:
        """A cordon that is already there is lifted."""
        raise NotImplementedError

    @_in_a_worker
    async def act_on_many(self, verb: Verb, targets: list[str]) -> None:
        """Marked workers or nodes, under one preview."""
        raise NotImplementedError

    @_in_a_worker
    async def apply_remedy(self, incident: Incident) -> None:
        raise NotImplementedError

    @_in_a_worker
    async def confirm(self, title: str, preview: Preview, call: Callable[[], Awaitable[None]], done: str) -> None:
        """For any other change. `title` is a verb."""
        if await self.app.push_screen_wait(PreviewDialog(title, f"Yes, {title.lower()}", preview)):
            await self._call(call(), done, f"Cannot {title.lower()}")

    @_in_a_worker
    async def propose(self, change: Change) -> None:
        await self._propose(change)

    @_in_a_worker
    async def fill_in(self, form: Form[Change]) -> None:
        while (change := await self.app.push_screen_wait(FormDialog(form))) and not await self._propose(change):
            pass

    @_in_a_worker
    async def change_cache(self, form: Form[CacheChange]) -> None:
        """A change that cannot be previewed is refused in the form, which keeps what was typed."""

        def previewed() -> tuple[CacheChange, Preview]:
            change = form.change()
            try:
                return change, preview_cache_change(self._source.view(), change)
            except StokerError as error:
                raise ValueError(error) from None

        if answer := await self.app.push_screen_wait(
            FormDialog(Form(form.title, form.question, form.fields, previewed))
        ):
            change, preview = answer
            if await self.app.push_screen_wait(PreviewDialog(form.title, f"Yes, {change.verb}", preview)):
                done = f"{'Begun' if change.restarts else 'Done'}: {preview.summary}"
                await self._call(self._source.change_cache(change), done, f"Cannot {change.verb}")

    @_in_a_worker
    async def apply_advice(self) -> None:
        view = self._source.view()
        if advice := next(iter(advice_of(view)), None):
            await self._propose(advice.change, advice.reason)
        else:
            self.tell(lead_problem(view) or "The autopilot advises no change", "warning")

    @_in_a_worker
    async def move_away(self, worker_id: str) -> None:
        if not (worker := self._worker(worker_id)):
            return
        view = self._source.view()
        rows = {name: [text(name), split_mark(split_of(view, name))] for name in model_names(view)}
        del rows[worker.model]
        if model := await self._pick(f"Which model should {worker.id} serve?", rows, "This fleet has one model"):
            await self._propose(Move(model, worker.id))

    @_in_a_worker
    async def move_to(self, model: str) -> None:
        rows = {
            each.id: [text(each.id), text(each.role, ROLE_STYLES[each.role]), text(each.state), text(each.model, MUTED)]
            for each in self._source.view().workers
            if each.model != model
        }
        if worker_id := await self._pick(f"Which worker should serve {model}?", rows, "No other model has a worker"):
            await self._propose(Move(model, worker_id))

    @_in_a_worker
    async def cancel(self, operation: Operation) -> None:
        if operation.ended_at is not None:
            self.tell(f"#{operation.id} has already ended", "warning")
        elif await self.app.push_screen_wait(PreviewDialog("Cancel", "Yes, stop it", preview_cancellation(operation))):
            await self._call(self._source.cancel(operation.id), f"Cancelling #{operation.id}", "Cannot cancel")

    @_in_a_worker
    async def switch_autopilot(self) -> None:
        view = self._source.view()
        if (problem := lead_problem(view)) or view.lead is None:
            self.tell(problem or "The lead has not been heard yet", "warning")
            return
        now = view.lead.autopilot
        options = {mode: fit(text(mode, STRONG), 8) + text(meaning, MUTED) for mode, meaning in _MODES.items()}
        first = AutopilotMode.ACT if now is AutopilotMode.ADVISE else AutopilotMode.ADVISE
        dialog = ChoiceDialog("Autopilot", options, now, first, lambda mode: preview_autopilot(now, mode))
        if await self.app.push_screen_wait(dialog):
            call = self._source.set_autopilot(dialog.chosen)
            await self._call(call, f"The autopilot is set to {dialog.chosen}", "Cannot switch the autopilot")

    async def _propose(self, change: Change, reason: str | None = None) -> bool:
        """False if the lead refused to preview it."""

        async def ask() -> Preview:
            preview = await self._source.preview(change)
            return replace(preview, effects=[f"Advised because: {reason}", *preview.effects]) if reason else preview

        verb = "roll back" if isinstance(change, Rollback) else change.kind
        dialog = PreviewDialog(verb.capitalize(), f"Yes, {verb}", ask)
        if await self.app.push_screen_wait(dialog) and dialog.preview:
            try:
                self._on_begun(await self._source.submit(change, dialog.preview.name_to_type))
            except UnreachableError as error:
                self.tell(f"The {change.kind} may or may not have begun: {error}", "error")
            except StokerError as error:
                self.tell(f"Cannot {verb}: {error}", "error")
        return dialog.refusal is None

    async def _pick(self, question: str, rows: dict[str, list[Line]], if_none: str) -> str | None:
        if not rows:
            self.tell(if_none, "warning")
            return None
        cells = list(rows.values())
        lines = table([""] * len(cells[0]), cells, _OPTION_COLUMNS)[1:]
        return await self.app.push_screen_wait(PickDialog("Move", question, dict(zip(rows, lines, strict=True))))

    async def _call(self, call: Awaitable[None], done: str, failed: str) -> None:
        try:
            await call
        except StokerError as error:
            self.tell(f"{failed}: {error}", "error")
        else:
            self.tell(done)
            self._on_change()

    def _worker(self, worker_id: str) -> WorkerStatus | None:
        worker = next((each for each in self._source.view().workers if each.id == worker_id), None)
        if worker is None:
            self.tell(f"{worker_id} has left the fleet", "warning")
        return worker
