"""The Audit screen, by key presses."""

from contextlib import asynccontextmanager

import pytest
from rich.cells import cell_len

from stoker_console.ui.app import ConsoleApp
from stoker_core.errors import StokerError
from stoker_fleet.timeline import EntryKind, TimelineEntry
from support import fleet_views as views
from support.keyboard import Operator

SIZES = [(80, 24), (200, 50)]


class Told:
    def __init__(self, *entries, error=None):
        self.entries, self.error = list(entries), error

    async def timeline(self, since, until):
        if self.error:
            raise StokerError(self.error)
        return self.entries


def source_with(past):
    source = views.FakeSource(views.busy_fleet())
    source.past = past
    return source


@asynccontextmanager
async def audit(source, sees, size=SIZES[0]):
    async with ConsoleApp(source).run_test(size=size, notifications=True) as pilot:
        operator = Operator(pilot, source)
        await operator.burst(":timeline\n", sees=sees)
        yield operator


@pytest.mark.parametrize("size", SIZES)
async def test_a_night(night, size):
    async with audit(night.source(), "1 of 11", size) as operator:
        await operator.burst("jjjjjj", sees="7 of 11")
        operator.assert_screen_is("audit_busy")


@pytest.mark.parametrize("size", SIZES)
async def test_nothing_yet(size):
    async with audit(source_with(Told()), "Nothing yet", size) as operator:
        operator.assert_screen_is("audit_empty")


async def test_an_action_is_found_copied_and_replayed(night):
    async with audit(night.source(), "1 of 11") as operator:
        await operator.burst("t", sees="1 of 4")
        assert "alert " not in operator.screen().split("UTC      ")[-1]
        await operator.burst("/ana@\n", sees="1 of 1")
        await operator.burst("c", sees="Copied")
        assert operator.app.clipboard == "2026-01-01 03:08:20 UTC action ana@ops decode-0: restart asked for"
        await operator.burst("\n", sees="REPLAY")
        assert operator.app.screen.desk.source.view().at == night.events["node-1"][2].at
        await operator.sees("the moment shown")


async def test_hostile_text_stays_text_and_a_failure_is_told():
    nasty = "[/x] \x1b[2J\x1b]0;title\x07界\n" + "界" * 3000
    past = Told(*(TimelineEntry(views.NOW - 9, kind, nasty, nasty, nasty, nasty, key=kind) for kind in EntryKind))
    async with audit(source_with(past), "1 of 6") as operator:
        screen = operator.screen()
        assert "[/x]" in screen and "\x1b" not in screen
        assert {cell_len(line) for line in screen.splitlines() if line.startswith(("│", "╭", "╰"))} == {80}
        past.error = "cannot reach node-0"
        await operator.burst("1:audit\n", sees="cannot reach node-0")
        assert "[/x]" in operator.screen()
