import dataclasses
import random

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from stoker_console.ui.figures.changes import last_change
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.fleet_map import map_box
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.overview import Overview, screen_layout
from stoker_core.protocol import Role
from stoker_fleet.event import Event
from stoker_fleet.state import State
from stoker_fleet.tracing import Phase
from stoker_fleet.view import Targets
from support import first_screen as fleets
from support import fleet_views as views
from support.fleet_views import NOW
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)

NASTY = "[/x]\x1b[31m模型\n\u202e" * 300


def as_text(lines):
    return ["".join(segment.text for segment in line) for line in lines]


def drawn(view, width=80, height=21, **session):
    fleet = FleetFigures(view)
    return as_text(Overview(fleet, Session(**session), screen_layout(fleet, width, height)).lines(fleet.workers, 0, 0))


def says(view, *size, **session):
    return "\n".join(drawn(view, *size, **session))


def listed(screen):
    return [line[2:].split()[0] for line in screen.splitlines() if " node-" in line[:30] and "ready" in line]


@pytest.mark.parametrize(
    ("name", "view"),
    [("well", fleets.well_fleet), ("hurt", lambda: fleets.hurt_fleet(64)), ("idle", fleets.idle_fleet)],
)
async def test_first_screen(name, view):
    async with console(view()) as operator:
        operator.assert_screen_is(f"first_{name}")
        await operator.pilot.resize_terminal(200, 50)
        await operator.sees("Events")
        operator.assert_screen_is(f"first_{name}")


def test_the_smallest_screen_answers_every_question():
    screen = says(fleets.hurt_fleet(), 80, 20)
    hurt, slow, load, tiers = ["46% take over 1 s", "12 failed"], ["▲ SLOW"], ["8/9 ready", "busy"], ["device", "disk"]
    incidents = [each.summary for each in fleets.incidents()[:3]]
    rest = ["1 not shown", "Enter opens", "A fixes", "canary at 10%", "by ana@ops", "►prefill-0"]
    assert [phrase for phrase in (*hurt, *slow, *load, *tiers, *incidents, *rest) if phrase not in screen] == []
    assert "A fixes" not in says(fleets.hurt_fleet(), readonly=True)


def test_every_size_is_filled_exactly_whatever_the_text():
    hurt = fleets.hurt_fleet(40)
    status = hurt.nodes[0].status
    nasty = {name: views.with_every_text(getattr(status, name), NASTY) for name in ("incidents", "events", "lead")}
    first = dataclasses.replace(hurt.nodes[0], status=replace(status, **nasty))
    hostile = dataclasses.replace(hurt, nodes=(first, *hurt.nodes[1:]))
    chance = random.Random(0)
    for view in (hostile, views.hostile_fleet(NASTY), views.degraded_fleet(), views.loading_fleet(), views.fleet()):
        for width, height in [
            (50, 4),
            (240, 70),
            *((chance.randint(50, 220), chance.randint(4, 60)) for _ in range(6)),
        ]:
            lines = drawn(view, width, height)
            assert (len(lines), set(map(cell_len, lines))) == (height, {width})
            assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("targets", [fleets.TARGETS, Targets(inter_token_ms=50)])
@pytest.mark.parametrize(
    ("phase", "factor"), [(Phase.QUEUE, 60), (Phase.PREFILL, 5), (Phase.TRANSFER, 90), (Phase.DECODE, 3), (None, 1)]
)
def test_the_slow_phase_is_the_one_that_was_slowed(phase, factor, targets):
    view = fleets.fleet_of(fleets.workers(2), fleets.traffic(phase, factor), targets=targets)
    assert FleetFigures(view).slow_phases == ({phase: 90} if phase else {})


def test_a_slow_tail_is_called_out_by_its_own_percentile():
    view = fleets.fleet_of(fleets.workers(2), fleets.traffic(Phase.TRANSFER, 400, for_s=2))
    assert FleetFigures(view).slow_phases == {Phase.TRANSFER: 99}
    assert "transfer is slow" in says(view)


def test_all_is_well_only_when_that_is_known():
    well = fleets.well_fleet()
    assert "All is well" in says(well)
    leaderless = dataclasses.replace(well, nodes=(dataclasses.replace(well.nodes[0], error="refused"), well.nodes[1]))
    failing = fleets.fleet_of(fleets.workers(2), [fleets.second_of_traffic(NOW - 1, failed=1)])
    for view, phrase in [
        (leaderless, "Incidents · n/a"),
        (failing, "of requests fail"),
        (views.loading_fleet(), "Not serving"),
        (views.fleet(views.unheard_node()), "Nothing is known"),
    ]:
        assert phrase in says(view) and "All is well" not in says(view)


def test_the_last_change_is_the_latest_that_someone_asked_for():
    def change(operations, *events):
        return last_change(fleets.fleet_of(fleets.workers(1), [], operations=operations, events=list(events)))

    ended, asked = views.operations()[:3], Event(1, NOW - 10, "w-1", "drain asked for by bo@ops", "bo@ops")
    assert change([], Event(2, NOW, "w-1", "exited")) is None
    assert (change(ended).actor, change(ended).state) == ("ana@ops", "failed")
    assert (change(ended, asked).actor, change(ended, asked).what) == ("bo@ops", "w-1: drain asked for")
    assert change(views.operations(), asked).state == "running"


@pytest.mark.parametrize(("width", "height"), [(90, 20), (60, 15), (30, 5)])
def test_the_map_never_hides_a_failure(width, height):
    members = [views.worker(f"w-{n}") for n in range(1000)]
    members[-1] = views.down_worker("w-999", Role.DECODE, "killed")
    workers = FleetFigures(fleets.fleet_of(members, [])).workers
    assert "".join(as_text(map_box(workers, width, height))).count("×") == 1


async def test_enter_leads_to_the_incident_or_else_to_the_worker():
    halted = views.worker(state=State.DOWN, halted=True, error="Xid 79", stacks_file="/var/stacks.txt")
    async with console(fleets.fleet_of([halted], [])) as operator:
        await operator.sees("× halted")
        await operator.press("enter", sees="/var/stacks.txt on node-0")
        await operator.press("escape", sees="►decode-0")
        operator.serve(fleets.hurt_fleet())
        asked = []
        operator.app.screen.desk.go = lambda *where: asked.append(where)
        await operator.pilot.press("enter", "l")
        assert asked == [("Incidents", "i-7"), ("Logs", "decode-3")]


async def test_a_sort_holds_still_between_its_turns():
    def loaded(at, *busy):
        members = [views.worker(f"w-{n}", busy=share) for n, share in enumerate(busy)]
        return dataclasses.replace(fleets.fleet_of(members, []), at=at)

    async with console(loaded(NOW, 0.1, 0.9, 0.5)) as operator:
        await operator.pilot.press("s")
        await operator.until(lambda screen: listed(screen) == ["w-1", "w-2", "w-0"])
        operator.serve(loaded(NOW + 1, 0.77, 0.2, 0.5))
        await operator.sees("77%")
        assert listed(operator.screen()) == ["w-1", "w-2", "w-0"]
        operator.serve(loaded(NOW + 11, 0.77, 0.2, 0.5))
        await operator.until(lambda screen: listed(screen) == ["w-0", "w-2", "w-1"])
        assert "►w-0" in operator.screen()


async def test_marks_go_to_one_preview_and_end_with_their_process():
    members = fleets.workers(8)
    async with console(fleets.fleet_of(members, [])) as operator:
        screen = operator.app.screen
        await operator.press("/", *"prefill", "enter", sees="prefill-4")
        await operator.pilot.press("space", "G", "space")
        assert [line[2:11] for line in operator.screen().splitlines() if line[:1] == "*"] == ["prefill-0", "prefill-4"]
        await operator.press("D", sees="stoker drain")
        assert "prefill-0" in operator.screen() and "prefill-4" in operator.screen()
        await operator.press("escape", sees="►prefill-4")
        operator.serve(fleets.fleet_of([replace(members[0], incarnation=2), *members[1:]], []))
        assert screen.listing.marks == {("prefill-4", 1)}
        screen.reveal("decode-7")
        operator.app.poll()
        await operator.sees("►decode-7")
        assert screen.text_to_copy() == "decode-7"
        row = next(y for y, line in enumerate(operator.screen().splitlines()) if "decode-6" in line)
        await operator.pilot.click(offset=(5, row))
        await operator.sees("►decode-6")
