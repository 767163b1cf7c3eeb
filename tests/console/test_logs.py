"""The Logs screen, by key presses."""

import pytest
from msgspec.structs import replace

from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.log_feed import FIRST_DEPTH, Entry, LogFeed
from stoker_console.ui.panels.logs import Columns, Look, scrolled_rows
from stoker_core.errors import StokerError
from stoker_fleet.logs import MOST_LINES, LogLine
from support import fleet_views as views
from support.paging_views import FakeLogs, on_screen, records, told

NASTY = "[/bold]\x1b[2J\x1b]0;x\x07界\u202e\tİ" * 300


def numbered(numbers, source="decode-0"):
    return [LogLine(views.NOW + number, "node-1", source, "INFO", f"record {number};") for number in numbers]


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen_empty_and_busy(size):
    async with on_screen("Logs", size=size) as operator:
        await operator.sees("Nothing is logged yet")
        operator.assert_screen_is("logs_empty")
        operator.source.logs.lines = records()
        await operator.sees("restarting")
        operator.assert_screen_is("logs")


async def test_scrolling_back_stops_following_and_reads_further_back():
    async with on_screen("Logs", lines=numbered(range(400))) as operator:
        await operator.sees("record 399;")
        await operator.burst("g", sees="paused")
        operator.source.logs.lines += numbered([400])
        await operator.sees("101 of 401")
        assert "►" in next(row for row in operator.screen().splitlines() if "record 100;" in row)
        await operator.burst("f", sees="record 400;")
        assert "following" in operator.screen()


async def test_the_filter_searches_beyond_what_is_held_and_keys_narrow_and_widen():
    async with on_screen("Logs", lines=records() + numbered(range(FIRST_DEPTH), "gateway")) as operator:
        await told(operator, "R", "first narrow to it")
        await operator.burst("/error illegal\n", sees="1 of 1")
        await told(operator, "c", "Copied")
        assert operator.app.clipboard.count("\n") == 8 and "      File " in operator.app.clipboard
        await operator.burst("n", sees="Logs · decode-0 on node-1")
        await operator.burst("R", sees="stoker restart decode-0")
        await operator.burst("\x1b", sees="Logs · decode-0")
        await operator.burst("w", sees="Logs · node-1")
        await operator.burst("w", sees="Logs · every node")


async def test_gaps_and_failures_are_named_and_hostile_text_stays_text():
    nasty = LogLine(views.NOW, NASTY, NASTY, NASTY, f"{NASTY}\n  {NASTY}", NASTY)
    async with on_screen("Logs", lines=[nasty], gaps=["node-7 is slow to answer"]) as operator:
        await operator.sees("1 node missing: node-7 is slow")
        assert "[/bold]" in operator.screen() and not {"\x1b", "\u202e"} & set(operator.screen())
        await operator.burst("\n", sees="esc closes")
        await operator.burst("\x1b", sees="following")
        operator.source.logs.refusal = StokerError("no agent answers")
        await operator.sees("not updating")
        assert "no agent answers" in operator.screen() and "[/bold]" in operator.screen()


@pytest.mark.parametrize("height", [1, 5, 19])
def test_the_selected_record_is_always_shown_in_rows_of_one_width(height):
    lines = [*records(), replace(records()[0], text=NASTY), replace(records()[0], text="")]
    entries, top = [Entry(serial, line) for serial, line in enumerate(lines)], 0
    for selected in [*range(len(entries)), *reversed(range(len(entries)))]:
        rows, top = scrolled_rows(entries, selected, top, Look(Columns(0, 9), (), ["i", "界"]), 80, height)
        assert (len(rows), set(map(width_of, rows))) == (height, {80})
        assert sum(row[1].text == "►" for row in rows) == 1


async def test_what_a_console_holds_is_bounded():
    source = views.FakeSource(None)
    source.logs, feed = FakeLogs(), LogFeed(source, None)
    for first in range(0, 9000, 3000):
        source.logs.lines += numbered(range(first, first + 3000))
        await feed.read()
    assert len(feed.entries) == MOST_LINES and feed.entries[-1].line.text == "record 8999;"
