"""Every way in which the console changes a fleet."""

from dataclasses import replace

from stoker_console.inputs import parse_draft_length
from stoker_console.ui.asking import in_a_worker
from stoker_console.ui.drawing.lines import Line, fit, text
from stoker_console.ui.drawing.palette import MUTED, STRONG
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.lead import advice_of, lead_problem, model_names, split_of
from stoker_console.ui.forms import Field, Form, split_form
from stoker_console.ui.key_controls import KeyControls
from stoker_console.ui.node_controls import NodeControls
from stoker_console.ui.panels.forecast import predicted_effects
from stoker_console.ui.panels.marks import ROLE_STYLES, split_mark
from stoker_console.ui.panels.notices import manual_remedy
from stoker_console.ui.screens.choice import ChoiceDialog
from stoker_console.ui.screens.form import FormDialog
from stoker_console.ui.screens.page import Page
from stoker_console.ui.screens.pick import PickDialog
from stoker_console.ui.screens.preview import PreviewDialog
from stoker_core.errors import StokerError
from stoker_core.external import Ability
from stoker_core.protocol import Role
from stoker_core.speculation.settings import MAX_DRAFT_TOKENS
from stoker_fleet.abilities import refusal
from stoker_fleet.cache_change import CacheChange
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.incident import Incident
from stoker_fleet.operation import AutopilotMode, Change, Move, Operation, Rebalance, Reload, Rollback
from stoker_fleet.preview import Preview
from stoker_fleet.previews.cache import preview_cache_change
from stoker_fleet.previews.direct import preview_autopilot, preview_cancellation, preview_role_change
from stoker_fleet.previews.promotion import preview_promotion
from stoker_fleet.previews.queue import preview_queue_change
from stoker_fleet.queue import QueueChange, QueueStatus
from stoker_fleet.speculation import drafting_of, length_words, preview_draft_change
from stoker_fleet.split_view import preview_split, splits_of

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


class Controls(NodeControls, KeyControls):
    @in_a_worker
    async def change_role(self, worker_id: str) -> None:
        """The worker stays as it was when the dialog opened, so the change is refused if it restarts meanwhile."""
        if not (worker := self._worker(worker_id)):
            return
        view = self._source.view()
        if reason := refusal(view, worker, Ability.ROLE):
            self.tell(f"Cannot change its role: {reason}", "error")
            return
        options = {role: fit(text(role, ROLE_STYLES[role]), 9) + text(_JOBS[role], MUTED) for role in Role}
        first = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        dialog = ChoiceDialog(
            "Change role",
            options,
            worker.role,
            first,
            lambda role: self._worded(preview_role_change(self._source.view(), worker, role)),
        )
        if await self.app.push_screen_wait(dialog):
            call = self._source.set_role(worker, dialog.chosen)
            await self._call(call, f"{worker.id} is now {dialog.chosen}", "Role change failed")

    @in_a_worker
    async def apply_remedy(self, incident: Incident) -> None:
        """The remedy as the operator saw it, previewed against the fleet as it is."""
        view, remedy, reason = self._source.view(), incident.remedy, f"For {incident.id}: {incident.summary}"
        latest = next((each for each in view.incidents if each.id == incident.id), incident)
        if latest.closed_at is not None:
            self.tell(f"{incident.id} has closed, so it needs no remedy", "warning")
        elif remedy.action:
            await self._act_as_told(remedy.action, reason)
        elif remedy.change:
            await self._propose(remedy.change, reason)
        elif remedy.cache_change:
            await self._change_cache(remedy.cache_change, preview_cache_change(view, remedy.cache_change), reason)
        elif remedy.queue_change:
            await self._change_queue(remedy.queue_change, reason)
        else:
            self.app.push_screen(Page("This takes a person", lambda width: manual_remedy(latest, width), 76))

    @in_a_worker
    async def propose(self, change: Change) -> None:
        await self._propose(change)

    @in_a_worker
    async def fill_in(self, form: Form[Change]) -> None:
        while (change := await self.app.push_screen_wait(FormDialog(form))) and not await self._propose(change):
            pass

    @in_a_worker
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
            await self._change_cache(*answer)

    @in_a_worker
    async def apply_advice(self) -> None:
        view = self._source.view()
        if advice := next(iter(advice_of(view)), None):
            await self._propose(advice.change, f"Advised because: {advice.reason}")
        else:
            self.tell(lead_problem(view) or "The autopilot advises no change", "warning")

    @in_a_worker
    async def move_away(self, worker_id: str) -> None:
        if not (worker := self._worker(worker_id)):
            return
        view = self._source.view()
        rows = {name: [text(name), split_mark(split_of(view, name))] for name in model_names(view)}
        del rows[worker.model]
        if model := await self._pick(f"Which model should {worker.id} serve?", rows, "This fleet has one model"):
            await self._propose(Move(model, worker.id))

    @in_a_worker
    async def move_to(self, model: str) -> None:
        rows = {
            each.id: [text(each.id), text(each.role, ROLE_STYLES[each.role]), text(each.state), text(each.model, MUTED)]
            for each in self._source.view().workers
            if each.model != model and not each.external
        }
        if worker_id := await self._pick(f"Which worker should serve {model}?", rows, "No other model has a worker"):
            await self._propose(Move(model, worker_id))

    @in_a_worker
    async def cancel(self, operation: Operation) -> None:
        if operation.ended_at is not None:
            self.tell(f"#{operation.id} has already ended", "warning")
        elif await self._agrees("Cancel", "Yes, stop it", preview_cancellation(operation)):
            await self._call(self._source.cancel(operation.id), f"Cancelling #{operation.id}", "Cannot cancel")

    @in_a_worker
    async def switch_autopilot(self) -> None:
        view = self._source.view()
        if (problem := lead_problem(view)) or view.lead is None:
            self.tell(problem or "The lead has not been heard yet", "warning")
            return
        now = view.lead.autopilot
        options = {mode: fit(text(mode, STRONG), 8) + text(meaning, MUTED) for mode, meaning in _MODES.items()}
        first = AutopilotMode.ACT if now is AutopilotMode.ADVISE else AutopilotMode.ADVISE
        dialog = ChoiceDialog("Autopilot", options, now, first, lambda mode: self._worded(preview_autopilot(now, mode)))
        if await self.app.push_screen_wait(dialog):
            call = self._source.set_autopilot(dialog.chosen)
            await self._call(call, f"The autopilot is set to {dialog.chosen}", "Cannot switch the autopilot")

    @in_a_worker
    async def promote(self, node_id: str) -> None:
        view = self._source.view()
        if not view.leaderships:
            self.tell(f"With no `store`, the lead moves by hand: `stoker promote {node_id}` has the steps", "warning")
        elif problem := lead_problem(view):
            self.tell(problem, "warning")
        elif node_id == view.lead_id:
            self.tell(f"{node_id} leads already")
        elif await self._agrees("Promote", "Yes, hand it over", preview_promotion(view, node_id)):
            await self._call(
                self._source.promote(node_id), f"The lead has stepped down for {node_id}", "Cannot promote"
            )

    @in_a_worker
    async def change_queue(self, asked: QueueChange | Form[QueueChange]) -> None:
        if change := await self.app.push_screen_wait(FormDialog(asked)) if isinstance(asked, Form) else asked:
            await self._change_queue(change)

    @in_a_worker
    async def change_draft_length(self, model: str) -> None:
        now = ", ".join(map(length_words, drafting_of(self._source.view(), model).orders))
        length = Field("Tokens", f"auto, off or 1 to {MAX_DRAFT_TOKENS}; now {now}")
        form = Form(
            "Draft length", f"How far should {model} draft?", [length], lambda: (length.read(parse_draft_length),)
        )
        if answer := await self.app.push_screen_wait(FormDialog(form)):  # a tuple, since 0 is an answer too
            preview = preview_draft_change(self._source.view(), model, *answer)
            if await self._agrees("Draft length", "Yes, set it", preview):
                call = self._source.set_draft_length(model, *answer)
                await self._call(call, f"Done: {preview.summary}", "Cannot set the draft length")

    @in_a_worker
    async def change_split(self, model: str) -> None:
        view = self._source.view()
        if not (others := [name for name in model_names(view) if name != model]):
            self.tell("This fleet has one model", "warning")
            return
        form = split_form(model, others, splits_of(view).get(model))
        if answer := await self.app.push_screen_wait(FormDialog(form)):
            preview = preview_split(self._source.view(), [model, *others], model, *answer)
            if await self._agrees("Split", "Yes, set it", preview):
                await self._call(self._source.set_split(model, *answer), f"Done: {preview.summary}", "Split")

    async def _change_queue(self, change: QueueChange, reason: str | None = None) -> None:
        preview = preview_queue_change(self._source.view().queue or QueueStatus(), change)
        if await self._agrees(change.verb.capitalize(), f"Yes, {change.verb}", preview, reason):
            await self._call(self._source.queue.change(change), f"Done: {preview.summary}", f"Cannot {change.verb}")

    async def _change_cache(self, change: CacheChange, preview: Preview, reason: str | None = None) -> None:
        if change.target is None and not preview.name_to_type:
            preview = replace(preview, name_to_type=self._source.view().name)
        if await self._agrees(change.verb.capitalize(), f"Yes, {change.verb}", preview, reason):
            done = f"{'Begun' if change.restarts else 'Done'}: {preview.summary}"
            await self._call(self._source.change_cache(change), done, f"Cannot {change.verb}")

    async def _propose(self, change: Change, reason: str | None = None) -> bool:
        """False if the lead refused to preview it."""

        async def ask() -> Preview:
            preview = self._worded(await self._source.preview(change), reason)
            if isinstance(change, Reload | Rollback) and not preview.name_to_type:  # they reach all its workers
                return replace(preview, name_to_type=change.model)
            if isinstance(change, Rebalance) and preview.forecast:
                return replace(preview, effects=preview.effects + predicted_effects(preview.forecast, change))
            return preview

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
