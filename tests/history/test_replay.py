"""Going back in time, over a night that the real recorder wrote."""

import calendar
import random

import pytest

from stoker_console.ui.time_travel import TimeTravel
from stoker_core.errors import StokerError
from stoker_fleet.action import Action, Verb
from stoker_fleet.history.times import iso_time, names_a_file, parse_time
from stoker_fleet.incident import IncidentsQuery, Triage, TriageVerb
from stoker_fleet.operation import AutopilotMode, Rollback
from stoker_fleet.state import State
from stoker_fleet.timeline import LAST_TIME
from support.recordings import THREE, sample

NOW = calendar.timegm((2026, 1, 1, 9, 0, 0))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("03:05", THREE + 300),
        (" 3:05:09 UTC", THREE + 309),
        ("23:00", THREE - 4 * 3600),
        ("-10m", NOW - 600),
        ("1h30m ago", NOW - 5400),
        ("now", NOW),
        ("2026-01-01T03:05", THREE + 300),
        ("2026-01-01 05:05:00+02:00", THREE + 300),
        (iso_time(THREE + 0.25), THREE + 0.25),
        (str(THREE), THREE),
    ],
)
def test_times_are_utc_and_a_time_of_day_is_the_last_one(typed, expected):
    assert parse_time(typed, NOW) == expected
    assert not names_a_file(typed)


def test_anything_typed_is_a_printable_time_or_a_clear_error():
    draw = random.Random(0)
    parts = [*"0123456789:-+. TZsmhd٣\0/", "2026-01-01", "9999-12-31", "0001-01-01", "24:00", "9" * 9, "ago", "min"]
    for _ in range(5000):
        typed = "".join(draw.choices(parts, k=draw.randrange(7)))
        names_a_file(typed)
        try:
            at = parse_time(typed, NOW)
        except StokerError as error:
            assert repr(typed) in str(error)
        else:
            assert 0 <= at <= LAST_TIME and iso_time(at)


async def test_a_moment_is_as_it_was_with_its_charts_and_nothing_later(night):
    travel = TimeTravel(night.source())
    await travel.go_to("03:07:30")
    view, at = travel.source.view(), THREE + 450
    assert (travel.state.at, view.at, view.targets) == (at, at, night.view(at).targets)
    assert [(worker.report.steps, worker.state) for worker in view.workers] == [(at, State.READY), (at, State.STALLED)]
    assert view.traffic == [sample(second) for second in range(at - 300, at)]
    assert [event.text for event in view.events][-1] == "stalled: no step for 12 s"
    assert [each.closed_at for each in await travel.source.incidents.find(IncidentsQuery())] == [None]
    rates = view.workers[0].rates
    assert rates.cache == night.view(at).workers[0].rates.cache
    assert [each.second for each in rates.cache_history] == list(range(at - 130, at, 2))


async def test_nothing_can_be_changed(night):
    live = night.source()
    travel = TimeTravel(live)
    await travel.go_to("i-7")
    source = travel.source
    assert travel.state.at == THREE + 420
    for change in (
        source.act(Action(Verb.DRAIN, "node-1")),
        source.set_role(source.view().workers[0], "decode"),
        source.submit(Rollback("chat")),
        source.cancel(1),
        source.change_cache(None),
        source.set_autopilot(AutopilotMode.ACT),
        source.incidents.triage(Triage(TriageVerb.ACKNOWLEDGE, "i-7")),
        source.requests.cancel(None),
    ):
        with pytest.raises(StokerError, match="this is a replay"):
            await change
    travel.leave()
    assert (travel.source, travel.state) == (live, None)


async def test_where_the_lead_has_nothing_the_other_nodes_have_themselves(night):
    travel = TimeTravel(night.source())
    await travel.go_to("03:12:40")
    lead, other = travel.source.view().nodes
    assert not travel.state.in_gap
    assert (lead.status, lead.workers, lead.error) == (None, (), "nothing was recorded")
    assert other.workers[0].report.steps == THREE + 760 and not other.stale
    assert other.status.events[-1].actor == "bo@ops"


async def test_a_gap_shows_no_figure_and_takes_two_steps_to_cross(night):
    travel = TimeTravel(night.source())
    await travel.go_to("03:14:50")
    seen = []
    for seconds in (10, 10, 10, -10, -10):
        await travel.step(seconds)
        seen.append((travel.state.at - THREE, travel.state.in_gap, len(travel.source.view().workers)))
    assert seen == [(900, False, 2), (910, True, 0), (1020, False, 2), (1010, True, 0), (900, False, 2)]
    await travel.tick()
    assert travel.state.gaps == ((THREE + 900, THREE + 1020),)


async def test_playing_shows_each_frame_and_stops_at_the_end(night):
    travel = TimeTravel(night.source())
    await travel.go_to("-4s")
    travel.toggle_playing()
    seen = []
    for _ in range(3):
        await travel.tick()
        seen.append((travel.state.at - THREE, travel.state.playing))
    assert seen == [(1198, True), (1200, True), (1200, False)]
    with pytest.raises(StokerError, match="end of the history"):
        await travel.step(10)
    await travel.step(-(10**6))
    assert travel.state.at == THREE


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("02:00", "02:00:00 is outside the history, which is from 2026-01-01 03:00:00 to 03:20:00 UTC"),
        ("2030-01-01", "outside the history"),
        ("25:00", "not a time of day"),
        ("i-8", "is no incident, bundle or time, such as 03:05"),
        ("", "is no incident, bundle or time"),
        ("missing.stoker", "No such file"),
    ],
)
async def test_a_moment_that_cannot_be_shown_changes_nothing(night, when, words):
    travel = TimeTravel(night.source())
    await travel.go_to("03:05")
    with pytest.raises(StokerError, match=words):
        await travel.go_to(when)
    assert travel.state.at == THREE + 300


async def test_the_timeline_has_each_thing_once_with_who_did_it(night):
    entries = await night.source().past.timeline(THREE + 100, THREE + 1200)
    assert [(entry.at - THREE, entry.kind, entry.subject, entry.actor) for entry in entries] == [
        (200, "action", "chat", "autopilot"),
        (419, "event", "decode-0", None),
        (420, "alert", "decode-0", None),
        (500, "action", "decode-0", "ana@ops"),
        (540, "resolved", "decode-0", None),
        (720, "gap", "node-0", None),
        (750, "action", "node-1", "bo@ops"),
        (900, "gap", "", None),
        (1020, "config", "node-0", "fleet file"),
    ]
