"""The async queue, with pause and throttle."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.inputs import parse_throttle
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.forms import Field, Form
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.queue import queue_body
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_fleet.incident import IncidentKind
from stoker_fleet.queue import Lane, QueueChange, QueueStatus, QueueVerb


class QueueScreen(ListScreen[tuple[str, str]]):
    TAB = "Queue"
    ALIASES = ("async", "batches")
    INCIDENT_KINDS = (IncidentKind.QUEUE_BACKLOG,)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("P", "change_pause", "pause/resume", tooltip="pause the queue, or resume it", id="queue.pause"),
        Binding("T", "change_throttle", "throttle", tooltip="limit the items that run at once", id="queue.throttle"),
        Binding("X", "change_batch", "cancel batch", tooltip="cancel the tenant's oldest batch", id="queue.cancel"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[Lane](
            _key_of,
            lambda lane: f"{lane.tenant} {lane.model} {lane.oldest_batch}",
            {
                "waiting": lambda lane: -lane.backlog.waiting,
                "rate": lambda lane: -lane.backlog.done_per_s,
                "tenant": lambda lane: lane.tenant,
            },
        )
        self._lanes: list[Lane] = []

    def text_to_copy(self) -> str | None:
        return next((lane.oldest_batch for lane in self._lanes if _key_of(lane) == self.selected), None)

    def row_keys(self) -> list[tuple[str, str]]:
        self._lanes = self._listing.arrange((self.desk.fleet.view.queue or QueueStatus()).lanes)
        return list(map(_key_of, self._lanes))

    def body(self, index: int, width: int, height: int) -> list[Line]:
        marked = [at for at, lane in enumerate(self._lanes) if self._listing.is_marked(lane)]
        return queue_body(self.desk.fleet.view, self._lanes, index, marked, width, height)

    def action_change_pause(self) -> None:
        running = (self.desk.source.view().queue or QueueStatus()).settings.paused_by is None
        self.desk.controls.change_queue(QueueChange(QueueVerb.PAUSE if running else QueueVerb.RESUME))

    def action_change_throttle(self) -> None:
        throttle = (self.desk.source.view().queue or QueueStatus()).settings.throttle
        items = Field("Items", f"a number, or off; now {throttle or 'off'}")

        def change() -> QueueChange:
            return QueueChange(QueueVerb.THROTTLE, items.read(parse_throttle))

        self.desk.controls.change_queue(Form("Throttle", "How many queued items may run at once?", [items], change))

    def action_change_batch(self) -> None:
        if batch := self.text_to_copy():
            self.desk.controls.change_queue(QueueChange(QueueVerb.CANCEL, batch=batch))


def _key_of(lane: Lane) -> tuple[str, str]:
    return lane.model, lane.tenant
