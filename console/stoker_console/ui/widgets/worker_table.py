"""The scrolling rows of the workers table."""

from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.workers import WorkerRows
from stoker_console.ui.widgets.lines import to_strip


class WorkerTable(ScrollView, can_focus=True, inherit_bindings=False):
    """The selection is a worker's id, so it stays on that worker wherever its row goes."""

    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False, id="workers.up"),
        Binding("down,j", "move(1)", show=False, id="workers.down"),
        Binding("pageup", "page(-1)", show=False, id="workers.page_up"),
        Binding("pagedown", "page(1)", show=False, id="workers.page_down"),
        Binding("home,g", "first", show=False, id="workers.first"),
        Binding("end,G", "last", show=False, id="workers.last"),
    ]

    class SelectionMoved(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self._rows: WorkerRows | None = None
        self._workers: list[Worker] = []
        self._index = 0
        self._painted: dict[int, Line] = {}  # by row on screen

    @property
    def selected(self) -> Worker | None:
        return self._workers[self._index] if self._workers else None

    def show(self, rows: WorkerRows, height: int) -> None:
        selected_id = self.selected.status.id if self.selected else None
        self._rows, self._workers = rows, rows.workers
        nearest = max(0, min(self._index, len(rows.workers) - 1))
        index = next((at for at, worker in enumerate(rows.workers) if worker.status.id == selected_id), nearest)
        self.styles.height = height
        self.virtual_size = Size(0, len(rows.workers))
        if index != self._index:
            self._index = index
            self.call_after_refresh(self._scroll_to_selection)
        self._repaint_changes()

    def render_line(self, y: int) -> Strip:
        self._painted[y] = self._line(y)
        return to_strip(self._painted[y], self)

    def on_resize(self) -> None:
        self._scroll_to_selection()

    def on_click(self, event: events.Click) -> None:
        self._select(self.scroll_offset.y + event.y)

    def action_move(self, rows: int) -> None:
        self._select(self._index + rows)

    def action_page(self, pages: int) -> None:
        self._select(self._index + pages * self.size.height)

    def action_first(self) -> None:
        self._select(0)

    def action_last(self) -> None:
        self._select(len(self._workers) - 1)

    def _select(self, index: int) -> None:
        self._index = max(0, min(index, len(self._workers) - 1))
        self._scroll_to_selection()
        self._repaint_changes()
        self.post_message(self.SelectionMoved())

    def _scroll_to_selection(self) -> None:
        top = min(self._index, max(self.scroll_offset.y, self._index - self.size.height + 1))
        self.scroll_to(y=top, animate=False, immediate=True)

    def _repaint_changes(self) -> None:
        for y in range(self.size.height):
            if self._painted.get(y) != self._line(y):
                self.refresh(Region(0, y, self.size.width, 1))

    def _line(self, y: int) -> Line:
        if self._rows is None:
            return []
        index = self.scroll_offset.y + y
        return self._rows.row(index, selected=bool(self._workers) and index == self._index, thumb=y in self._thumb())

    def _thumb(self) -> range:
        height, hidden = self.size.height, len(self._workers) - self.size.height
        if hidden <= 0:
            return range(0)
        length = max(1, height * height // len(self._workers))
        top = round((height - length) * min(1, self.scroll_offset.y / hidden))
        return range(top, top + length)
