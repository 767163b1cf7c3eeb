"""The habits that every screen shares: keys taken in order, the bars, sorting, marks and copying."""

from collections import deque
from collections.abc import Awaitable
from typing import Any, ClassVar

from textual import events
from textual.app import App
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Input, TextArea

from stoker_console.formatting import plain
from stoker_console.ui.bars import CommandBar, FilterBar
from stoker_console.ui.commands import Command, resolve
from stoker_console.ui.listing import Listing
from stoker_console.ui.screens.base import Desk, FleetScreen
from stoker_console.ui.screens.palette import PaletteDialog, palette_entries
from stoker_core.errors import StokerError

_SWITCH_MASK_S = 0.005
_KEPT_COMMANDS = 50
_KEPT_COPIES = 20
_LONGEST_COPY_CHARS = 50_000  # terminals drop much longer OSC 52 sequences
_LIST_ACTIONS = ("sort", "invert", "mark")


class HabitsApp(App[None]):
    """Textual sends a key to the focused widget, and looks for its binding only once it has come back. Keys that
    arrive in one burst, as over ssh, would then overtake the `:` before them. So each key is finished here first."""

    ENABLE_COMMAND_PALETTE = False  # its input loses keys that are typed before it has the focus
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter", tooltip="filter the list; ! inverts", id="list.filter"),
        Binding("colon", "command", "command", tooltip="type a screen's name or a command", id="app.command"),
        Binding("s", "sort", "sort", tooltip="sort by the next column", id="list.sort"),
        Binding("i", "invert", show=False, tooltip="invert the order", id="list.invert"),
        Binding("space", "mark", show=False, tooltip="mark the row, or unmark it", id="list.mark"),
        Binding("c", "copy", show=False, tooltip="copy what is selected", id="list.copy"),
        Binding("ctrl+p", "palette", "all actions", tooltip="search every action", id="app.palette"),
    ]

    desk: Desk

    def __init__(self) -> None:
        super().__init__()
        self.copied: deque[str] = deque(maxlen=_KEPT_COPIES)  # to print once the terminal is the shell's again
        self._typed_commands: deque[str] = deque(maxlen=_KEPT_COMMANDS)
        self._before_next_key: deque[Awaitable[object]] = deque()

    def list_commands(self) -> list[Command]:
        raise NotImplementedError

    @property
    def shown(self) -> FleetScreen | None:
        """None while a dialog is open."""
        return self.screen if self.screen_stack and isinstance(self.screen, FleetScreen) else None

    @property
    def _listing(self) -> Listing[Any] | None:
        return self.shown.listing if self.shown else None

    def delay_update(self, delay: float = _SWITCH_MASK_S) -> None:
        """Textual holds back painting for 50 ms at each change of screen, which ours do not need."""
        super().delay_update(delay)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded and self.screen_stack:
            await self._catch_up()
            if await self._take(event):
                await self._catch_up()
                if self.shown and self.shown.is_mounted:
                    self.shown.draw_footer()
                return
        await super().on_event(event)

    def finish_before_next_key(self, work: Awaitable[object]) -> None:
        """It must not wait for the network."""
        self._before_next_key.append(work)
        self.call_later(self._catch_up)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        listing = self._listing
        if action == "filter" and listing is None:
            return None  # not offered, though `_take` still opens the bar
        return action not in _LIST_ACTIONS or (listing is not None and (action != "sort" or bool(listing.sorts)))

    def run_command(self, line: str) -> None:
        if line not in list(self._typed_commands)[-1:]:
            self._typed_commands.append(line)
        try:
            command, argument = resolve(self.list_commands(), line)
            command.run(argument)
        except StokerError as error:
            self.desk.controls.tell(str(error), "warning")

    def action_run(self, line: str) -> None:
        self.run_command(line)

    def action_command(self, typed: str = "") -> None:
        self.desk.bar = CommandBar(self.list_commands(), list(self._typed_commands), self.run_command, typed)
        self._redraw()

    def action_filter(self) -> None:
        self.desk.bar = FilterBar(self._listing)
        self._redraw()

    def action_sort(self) -> None:
        if listing := self._listing:
            listing.next_sort()
            self._redraw()

    def action_invert(self) -> None:
        if listing := self._listing:
            listing.reverse = not listing.reverse
            self._redraw()

    def action_mark(self) -> None:
        if self.shown and (listing := self._listing) and (identity := self.shown.selected_identity()) is not None:
            listing.marks ^= {identity}
            self._redraw()

    def action_copy(self) -> None:
        wanted = self.shown.text_to_copy() if self.shown else None
        if not wanted:
            self.desk.controls.tell("There is nothing to copy here", "warning")
            return
        cleaned = "\n".join(map(plain, wanted[:_LONGEST_COPY_CHARS].splitlines()))
        self.copy_to_clipboard(cleaned)
        if cleaned not in self.copied:
            self.copied.append(cleaned)
        self.desk.controls.tell(f"Copied: {cleaned}")

    def action_palette(self) -> None:
        if self.shown:
            self.push_screen(PaletteDialog(palette_entries(self.shown, self.list_commands())))

    async def _take(self, event: events.Key | events.Paste) -> bool:
        if isinstance(palette := self.screen, PaletteDialog):
            if chosen := palette.take(event):
                self.finish_before_next_key(self.run_action(chosen.action, chosen.namespace or self))
            return True
        screen, desk = self.screen, self.desk
        if desk.bar is None or not self.shown:
            if not screen.is_mounted:
                return False
            if isinstance(screen.focused, Input | TextArea):
                return isinstance(event, events.Key) and self._edit(screen, event.key)
            if isinstance(event, events.Key):
                if (active := screen.active_bindings.get(event.key)) is None or not active.enabled:
                    event.stop()  # or it bubbles back late, and acts on a row or dialog that later keys have reached
                return await self._press(screen, event.key)
            if not self.shown or event.text[:1] not in (":", "/"):
                return False
            await self._press(screen, "colon" if event.text[0] == ":" else "slash")
            event = events.Paste(event.text[1:])
        if bar := desk.bar:
            if isinstance(event, events.Key):
                bar.take(event.key, event.character)
            else:
                bar.paste(event.text)
            if bar.closed:
                desk.bar = None
            if isinstance(bar, FilterBar):
                self._redraw()
        return True

    async def _press(self, screen: Screen[Any], key: str) -> bool:
        if (active := screen.active_bindings.get(key)) is None:
            return False
        if active.binding.id == "list.filter":
            self.action_filter()
            return True
        return await self.run_action(active.binding.action, active.node)

    def _edit(self, screen: Screen[Any], key: str) -> bool:
        """An editing key waits in the box's own queue, as letters do, so that none overtakes a Backspace."""
        active = screen.active_bindings.get(key)
        if active is None or active.node is not screen.focused:
            return False
        return active.node.call_later(active.node.run_action, active.binding.action)

    async def _catch_up(self) -> None:
        while self._before_next_key:
            await self._before_next_key.popleft()

    def _redraw(self) -> None:
        if self.shown:
            self.shown.redraw()
