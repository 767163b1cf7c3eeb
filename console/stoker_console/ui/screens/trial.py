"""A prompt box, to try the fleet as a client would."""

from contextlib import aclosing
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input
from textual.worker import Worker

from stoker_console.ui.drawing.boxes import FRAME_ROWS
from stoker_console.ui.drawing.lines import Line, clip, text
from stoker_console.ui.drawing.palette import MUTED, STRONG
from stoker_console.ui.panels.requests.answer import Attempt, answer_box, answer_lines
from stoker_console.ui.panels.requests.table import empty_box
from stoker_console.ui.panels.requests.timeline import timeline_box, timeline_rows
from stoker_console.ui.polled import Polled
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_core.errors import StokerError
from stoker_fleet.tracing import Outcome, RequestRecord, RequestsQuery
from stoker_fleet.trial import MAX_PROMPT_CHARS, Trial

_INVITATION = (
    "Send the fleet a prompt of your own",
    "The answer streams here, over its timeline and its workers.",
    "Neither text is logged or recorded.",
)
_BOX_ROWS = 3
_LEAST_ANSWER_ROWS = 6
_REDRAW_S = 0.05  # tokens may come faster than a terminal can show them


class TrialScreen(ListScreen[str]):
    TAB = "Try"
    ALIASES = ("prompt", "chat", "ask")
    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    TrialScreen #prompt { height: 3; padding: 0 1; background: transparent; border: round $panel; }
    TrialScreen #prompt:focus { background-tint: transparent; border: round $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "change_type", "type", tooltip="type a prompt; Enter then sends it", id="try.type"),
        Binding("escape", "leave_box", "leave the box", id="try.leave"),
        Binding("m", "next_model", "model", tooltip="ask the next model", id="try.model"),
        Binding("x", "stop_answer", "stop", tooltip="stop the answer", id="try.stop"),
        Binding("o", "open", "timeline", tooltip="open its timeline among the requests", id="try.open"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._box = Input(max_length=MAX_PROMPT_CHARS, id="prompt")
        self._polled = Polled[list[RequestRecord]](self)
        self._attempt: Attempt | None = None
        self._answering: Worker[None] | None = None
        self._record: RequestRecord | None = None
        self._turn = 0  # among the models
        self._rows_up = 0
        self._redraw_due = False

    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield self._box

    def on_screen_resume(self) -> None:
        if self._attempt is None and self.check_action("change_type", ()):
            self.action_change_type()

    def text_to_copy(self) -> str | None:
        return (self._attempt and self._attempt.request_id) or None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        attempt = self._attempt
        wanted = {
            "leave_box": self._box.has_focus,
            "next_model": len(self.desk.fleet.models) > 1,
            "stop_answer": attempt is not None and attempt.ending is None,
            "open": attempt is not None and bool(attempt.request_id),
        }
        return wanted.get(action, True) and super().check_action(action, parameters)

    def draw(self) -> None:
        self._redraw_due = False
        off = "Read-only" if self.desk.session.readonly else "Watching only" if self.desk.fleet.view.watch_only else ""
        self._box.disabled = bool(off)
        self._box.placeholder = f"{off}: no prompt can be sent" if off else "Type a prompt; Enter sends it"
        if (attempt := self._attempt) and attempt.request_id and not self._has_final_record():
            self._polled.keep_fresh((attempt.request_id, attempt.ending), partial(self._find, attempt.request_id))
            self._record = next(iter(self._polled.value or ()), self._record)
        super().draw()

    def row_keys(self) -> list[str]:
        return []

    def body(self, index: int, width: int, height: int) -> list[Line]:
        height -= _BOX_ROWS
        if (attempt := self._attempt) is None:
            title = text("Try ", STRONG) + clip(text(self._model() or "", MUTED), width // 2)
            return empty_box(_INVITATION, width, height, (title, []))
        timeline: list[Line] = []
        if self._record and (rows := min(timeline_rows(self._record, width), height - _LEAST_ANSWER_ROWS)) > 4:
            timeline = timeline_box(self._record, width, rows)
        lines, height = answer_lines(attempt, width), height - len(timeline)
        self._rows_up = max(0, min(self._rows_up, len(lines) - height + FRAME_ROWS))
        return answer_box(attempt, lines, self._rows_up, (width, height), self.desk.fleet.simulated) + timeline

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input is not self._box or self.desk.session.readonly or not event.value.strip():
            return
        if (model := self._model()) is None:
            self.desk.controls.tell("No model is known yet", "warning")
            return
        self.action_stop_answer()
        self._attempt = Attempt(Trial(model, event.value.encode(errors="replace").decode()))
        self._record, self._rows_up = None, 0
        self._answering = self.run_worker(partial(self._ask, self._attempt))
        self._box.select_all()  # Enter asks again, and typing starts afresh
        self.draw()

    def action_change_type(self) -> None:
        self._box.disabled = False
        self.set_focus(self._box)

    def action_leave_box(self) -> None:
        self.set_focus(None)

    def action_move(self, rows: int) -> None:
        self._rows_up -= rows
        self.draw()

    def action_next_model(self) -> None:
        self._turn += 1
        self.desk.controls.tell(f"The next prompt goes to {self._model()}")
        self.draw()

    def action_stop_answer(self) -> None:
        if self._answering and self._attempt and self._attempt.ending is None:
            self._answering.cancel()
            self._attempt.ending = "stopped"
            self._redraw_soon()

    def action_open(self) -> None:
        self.desk.go("Requests", self.text_to_copy())

    def _model(self) -> str | None:
        models = self.desk.fleet.models
        return models[self._turn % len(models)] if models else None

    def _has_final_record(self) -> bool:
        return self._record is not None and self._record.outcome is not Outcome.RUNNING

    async def _find(self, request_id: str) -> list[RequestRecord]:
        return await self.desk.source.requests.find(RequestsQuery(count=1, request_id=request_id))

    async def _ask(self, attempt: Attempt) -> None:
        try:
            async with aclosing(self.desk.source.requests.try_prompt(attempt.trial)) as deltas:
                async for delta in deltas:
                    attempt.request_id, attempt.ending = delta.request_id, delta.finish_reason
                    attempt.answer += delta.text
                    self._redraw_soon()
        except StokerError as error:
            attempt.ending, attempt.error = "failed", str(error)
            self._redraw_soon()

    def _redraw_soon(self) -> None:
        if not self._redraw_due:
            self._redraw_due = True
            self.set_timer(_REDRAW_S, self.redraw)
