"""The Requests, Transfers and Try screens, by their keys."""

from contextlib import asynccontextmanager
from dataclasses import replace as replace_fields

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from stoker_console.ui.figures.requests import slowest_phase
from stoker_console.ui.figures.transfers import Grid, Heat
from stoker_console.ui.time_travel import ReplayState, TimeTravel
from stoker_core.protocol import Pull
from stoker_fleet.tracing import ANY, Outcome, Phase
from stoker_gateway.tracing.paths import PathLog
from support import fleet_views as views
from support import request_views as made
from support.keyboard import console

SIZES = [(80, 24), (200, 50)]
NASTY = "[/bold]\x1b[31m\x1b]0;title\x07漢字\u202e\n" + "x" * 3000


@asynccontextmanager
async def desk(view=None, size=(80, 24), records=None, paths=None, **options):
    async with console(view or made.fleet(), size, **options) as operator:
        operator.source.requests = operator.requests = made.FakeRequests(
            made.requests() if records is None else records, made.small_log().every_path() if paths is None else paths
        )
        operator.went, go = [], operator.app.desk.go
        operator.app.desk.go = lambda *place: operator.went.append(place) if place[0] == "Nodes" else go(*place)
        yield operator


def cursor_row(operator):
    return next(line for line in operator.screen().splitlines() if line.startswith("│►"))


@pytest.mark.parametrize("size", SIZES)
async def test_busy_screens(size):
    async with desk(size=size) as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        operator.assert_screen_is("requests")
        await operator.burst("\n", sees="Where that time went")
        operator.assert_screen_is("request_timeline")
        await operator.burst(":transfers\n", sees="median pull")
        operator.assert_screen_is("transfers")
        await operator.burst(":try\n", sees="leave the box")
        await operator.burst("What is the capital of France?\n", sees="✓ complete ")
        await operator.sees("✓ completed")
        operator.assert_screen_is("try")


@pytest.mark.parametrize("size", SIZES)
async def test_empty_screens(size):
    async with desk(views.busy_fleet(), size, records=[], paths=[]) as operator:
        for name, phrase in [("requests", "No request has"), ("transfers", "No KV has"), ("try", "leave the box")]:
            await operator.burst(f":{name}\n", sees=phrase)
            operator.assert_screen_is(f"{name}_empty")


@pytest.mark.parametrize(
    ("slow", "first", "other"), [("prefill-1", "node-1", "node-5"), ("decode-2", "node-5", "node-1")]
)
async def test_enter_twice_leads_to_the_slower_end_of_the_transfer(slow, first, other):
    async with desk(made.fleet(made.small_log([slow]))) as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        await operator.burst("\n", sees=f"⏎ {first}")
        assert "because it held more of the prompt" in operator.screen()
        await operator.burst("\n\t\n", sees=f"⏎ {other}")
        assert operator.went == [("Nodes", first), ("Nodes", other)]
        await operator.burst("\x1b", sees="1 of 39")


async def test_a_picked_request_stays_selected_as_rows_move_and_when_it_ends():
    async with desk() as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        await operator.burst("\t", sees="1 of 5")
        await operator.burst("j", sees="2 of 5")
        short_id, records = cursor_row(operator)[2:10], operator.requests.records
        records.append(made.request(99, outcome=Outcome.RUNNING))
        operator.app.poll()
        await operator.sees("3 of 6")
        records[:] = [replace(r, outcome=Outcome.COMPLETED) if r.id.startswith(short_id) else r for r in records]
        operator.app.poll()
        await operator.sees("✓ completed")
        assert cursor_row(operator).startswith(f"│►{short_id}  ✓ completed")
        await operator.burst("X", sees="It has already ended")
        assert operator.requests.cancelled == []


async def test_marked_requests_are_cancelled_only_after_a_yes():
    async with desk() as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        await operator.burst("\t", sees="1 of 5")
        await operator.burst("g ", sees="*►")
        await operator.burst("G X", sees="Cancel 2 requests")
        assert "stoker requests --cancel" in operator.screen()
        await operator.burst("\n", sees="oldest first")
        assert operator.requests.cancelled == []
        await operator.burst("X", sees="Cancel 2 requests")
        await operator.press("y", sees="Cancelled 2 requests")
        assert operator.requests.cancelled == [made.request(number).key for number in (9, 2)]


async def test_read_only_neither_cancels_nor_sends():
    async with desk(readonly=True) as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        await operator.burst("jX", sees="2 of 39")
        assert "ancel it" not in operator.screen()
        assert not operator.app.screen.is_modal
        await operator.burst(":try\n\n", sees="Read-only")
        assert operator.app.focused is None


async def test_a_frozen_gateway_is_asked_once_and_its_rows_show_their_age():
    async with desk() as operator:
        await operator.burst(":requests\n", sees="1 of 39")
        operator.requests.open.clear()
        calls = operator.requests.calls
        for second in range(1, 9):
            operator.serve(replace_fields(operator.source.current, at=views.NOW + second))
        await operator.burst("j", sees="2 of 39")
        assert "8 s old" in operator.screen()
        assert operator.requests.calls <= calls + 1


class Past(TimeTravel):
    state = ReplayState(views.NOW, views.NOW - 600, views.NOW, playing=False, in_gap=False)


async def test_a_replay_shows_what_the_gateway_reported_and_asks_nobody():
    view = made.fleet(slowest=made.requests()[:3])
    async with desk(view, travel=Past(views.FakeSource(view))) as operator:
        await operator.burst(":requests\n", sees="1 of 3")
        await operator.burst("\n", sees="⏎ node-1")
        await operator.burst(":transfers\n", sees="Pulls from prefill-1 take")
        assert operator.requests.calls == 0


async def test_one_bad_node_of_a_thousand_workers_is_the_first_row():
    async with desk(views.large_fleet(), paths=made.large_log().every_path()) as operator:
        await operator.burst(":transfers\n", sees="by node")
        operator.assert_screen_is("transfers_large")
        await operator.burst("\nn", sees="by worker")
        assert operator.went == [("Nodes", "node-77")]
        assert cursor_row(operator)[2:7] in ("w-616", "w-620")


def test_the_grid_blames_a_receiver_and_forgives_large_pulls():
    assert Grid(made.small_log(["decode-2"]).every_path()).worst == (ANY, "decode-2")
    assert Grid(made.path_log(["p0", "p1"], ["d0"], ["p1"]).every_path()).worst == ("p1", ANY)
    assert Grid(made.small_log([]).every_path()).worst is None
    log = PathLog(lambda: 0.0)
    for number, (seconds, megabytes) in enumerate([(0.01, 1), (0.01, 1), (0.01, 1), (0.5, 60), (0.5, 1)]):
        log.add(f"p{number}", f"d{number}", Pull(seconds, megabytes * 2**20))
    grid = Grid(log.every_path())
    assert (grid.heat(("p3", "d3")), grid.heat(("p4", "d4"))) == (Heat.USUAL, Heat.VERY_SLOW)


def test_one_bad_path_between_two_good_workers_is_found():
    log = made.small_log([])
    for _ in range(45):
        log.add("prefill-2", "decode-1", Pull(2.0, 8 * made.MIB))
    assert Grid(log.every_path()).worst == ("prefill-2", "decode-1")


def test_decoding_is_blamed_for_a_pause_and_not_for_a_long_answer():
    assert slowest_phase(made.request(3, pull_s=1.7)) is Phase.TRANSFER
    assert slowest_phase(made.request(3, pull_s=1.7, longest_wait_s=9.0)) is Phase.DECODE


async def test_typing_a_prompt_triggers_no_key_and_an_answer_can_be_stopped():
    typed = "q 1:/?pAaX[ce"
    async with desk() as operator:
        operator.requests.open.clear()
        await operator.burst(":try\n", sees="leave the box")
        await operator.burst(f"{typed}\n", sees="The capital")
        assert [trial.prompt for trial in operator.requests.trials] == [typed]
        await operator.burst("\x1b", sees="x stop")
        await operator.burst("x", sees="○ stopped")
        assert operator.requests.open_streams == 0
        operator.requests.open.set()
        await operator.burst("o", sees="Where that time went")
        assert operator.requests.records[-1].id in operator.screen()


async def test_a_failed_answer_keeps_its_text_and_says_why():
    async with desk() as operator:
        operator.requests.refusal = "The fleet is at capacity"
        await operator.burst(":try\n", sees="leave the box")
        await operator.burst("hi\n", sees="× The fleet is at capacity")
        assert "The capital" in operator.screen()


@pytest.mark.parametrize("size", [(80, 24), (40, 10)])
async def test_hostile_text_stays_text(size):
    record = made.request(1, NASTY, NASTY + "2", 5.0, Outcome.RUNNING, id=NASTY, error=NASTY, model=NASTY, tenant=NASTY)
    async with desk(size=size, records=[record], paths=made.path_log([NASTY], [NASTY + "2"]).every_path()) as operator:
        operator.requests.pieces = [NASTY]
        steps = [(":requests\n", "running"), ("\n", "Where that"), (":transfers\n", "400 pulls"), (":try\n", "Type a")]
        for keys, phrase in [*steps, ("hi\n", "─ ✓")]:
            await operator.burst(keys, sees=phrase)
            screen = operator.screen()
            assert not set(screen) & set("\x1b\x07\u202e")
            assert all(cell_len(line) <= size[0] for line in screen.splitlines())
        assert "xxxx" in screen
