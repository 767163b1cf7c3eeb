"""Presses keys on the console, and reads its screen.

UPDATE_SCREENS=1 rewrites the stored screens, and SCREEN_PICTURES=DIR saves each there as an SVG to look at.
"""

import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

from textual.events import Key
from textual.keys import _character_to_key

from stoker_console.ui.app import ConsoleApp
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from support import fleet_views as views

_SCREENS = Path(__file__).parents[1] / "console" / "screens"
_PATIENCE_S = float(os.environ.get("SCREEN_PATIENCE_S", 110))
_CONTROL_KEYS = {"\n": "enter", "\t": "tab", "\x1b": "escape", " ": "space", "\x10": "ctrl+p", "\x7f": "backspace"}


def _text_within(regions, strip, row):
    line, end = "", 0
    for region in sorted(each for each in regions if row in each.line_range):
        start = max(region.x, end)
        line += " " * (start - end) + strip.crop(start, region.right).text
        end = max(end, region.right)
    return line


class Operator:
    def __init__(self, pilot, source):
        self.pilot, self.source, self.app = pilot, source, pilot.app

    def screen(self):
        """Without what shows dimly behind a dialog, which Textual gives only if it happens to have it cached."""
        screen = self.app.screen
        regions = [each.region for each in screen.query(".dialog, Toast")] if screen.is_modal else [screen.region]
        strips = screen._compositor.render_strips()
        return "".join(_text_within(regions, strip, row).rstrip() + "\n" for row, strip in enumerate(strips))

    async def until(self, condition):
        """Waits on what is shown, not on time. A wait that never ends fails with the screen."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while not condition(self.screen()):
            assert time.monotonic() < deadline_s, f"gave up waiting, at:\n{self.screen()}"
            await self.pilot.pause(0.02)

    async def sees(self, phrase):
        await self.until(lambda screen: phrase in screen)

    async def press(self, *keys, sees):
        await self.pilot.press(*keys)
        await self.sees(sees)

    async def burst(self, typed, *, sees):
        """All at once, as keys arrive over ssh. "\\n" is Enter, "\\t" Tab and "\\x1b" Esc. Far quicker than `press`."""
        for character in typed:
            self.app.post_message(Key(_CONTROL_KEYS.get(character) or _character_to_key(character), character))
        await self.pilot.pause()
        await self.sees(sees)

    def assert_screen_is(self, name):
        stored = _SCREENS / f"{name}_{self.app.size.width}x{self.app.size.height}.txt"
        if os.environ.get("UPDATE_SCREENS"):
            stored.write_text(self.screen(), encoding="utf-8")
        if folder := os.environ.get("SCREEN_PICTURES"):
            Path(folder, f"{stored.stem}.svg").write_text(self.app.export_screenshot(title=stored.stem))
        assert self.screen() == stored.read_text(encoding="utf-8")

    def serve(self, view):
        self.source.current = view
        self.app.poll()


@asynccontextmanager
async def console(view, size=(80, 24), **options):
    source = views.FakeSource(view)
    async with ConsoleApp(source, **options).run_test(size=size, notifications=True) as pilot:
        operator = Operator(pilot, source)
        await operator.sees("? help")
        yield operator


@asynccontextmanager
async def live_console(fleet_file, size=(120, 40), **options):
    """On a running fleet."""
    async with (
        connect(load_fleet(fleet_file), options.get("readonly", False)) as client,
        client.following(),
        ConsoleApp(client, **options).run_test(size=size, notifications=True) as pilot,
    ):
        operator = Operator(pilot, client)
        await operator.sees("? help")
        yield operator
