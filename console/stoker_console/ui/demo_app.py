"""The console, with the demo's captions under its header."""

import time

from textual import events

from stoker_console.connections import Connections
from stoker_console.demo.captions import Caption
from stoker_console.ui.app import ConsoleApp
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, joined, space, text, wrapped
from stoker_console.ui.drawing.palette import BADGE, BRAND, STRONG
from stoker_console.ui.looks import Looks
from stoker_fleet.view import FleetSource

HANDS_OFF_S = 15.0  # with no key for this long, the demo applies the fix
_LAST_CAPTION_S = 15.0  # after that, a key puts it away
_ONE_ROW_FROM_COLUMNS = 160


class DemoApp(ConsoleApp):
    """It is the story's `Audience`. Until a key is pressed, it also opens the screen that each caption is about."""

    def __init__(self, source: FleetSource, looks: Looks | None = None, connections: Connections | None = None) -> None:
        super().__init__(source, owns_fleet=True, looks=looks, connections=connections)
        self._caption: Caption | None = None
        self._told_s = 0.0
        self._pressed_s: float | None = None
        self.desk.banner = self._banner  # another context gets a desk of its own, and so no captions

    def tell(self, caption: Caption) -> None:
        before, self._caption, self._told_s = self._caption, caption, time.monotonic()
        if before is None or before.headline != caption.headline:  # its figures follow with the next poll
            self.call_later(self._turn_to, caption)  # screens can be made only in the app's own task

    def time_to_act_s(self, asked_for_s: float) -> float:
        if not self.shown or self.desk.bar:  # a dialog is open, or something is half typed
            self._pressed_s = time.monotonic()
        idle_s = asked_for_s if self._pressed_s is None else min(asked_for_s, time.monotonic() - self._pressed_s)
        return HANDS_OFF_S - idle_s

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self._pressed_s = time.monotonic()
            if self._caption and self._caption.chapter is None and self._pressed_s - self._told_s > _LAST_CAPTION_S:
                self._caption = None
        await super().on_event(event)

    def _turn_to(self, caption: Caption) -> None:
        if caption.subject:  # or an earlier run's incident could be the one that `A` is for
            self._navigation.screen_of(caption.screen).reveal(caption.subject)
        self.poll()
        if self._pressed_s is None and caption.screen != self.current_mode:
            self.go(caption.screen)

    def _banner(self, width: int) -> list[Line]:
        return caption_box(self._caption, width) if self._caption and not self.desk.session.replay else []


def caption_box(caption: Caption, width: int) -> list[Line]:
    """Its height depends on the width alone, so that the screen under it holds still."""
    title = text(f" DEMO {caption.label} ", BRAND + BADGE) + space() + text(caption.headline, STRONG)
    hints = [text(f" {key} ", BRAND + BADGE) + text(f" {meaning}", STRONG) for key, meaning in caption.keys]
    keys = joined(hints, width - FRAME_COLUMNS, "  ")
    rows = 1 if width >= _ONE_ROW_FROM_COLUMNS else 2
    return box(wrapped(caption.detail, width - FRAME_COLUMNS), width, rows + FRAME_ROWS, (title, []), (keys, []), BRAND)
