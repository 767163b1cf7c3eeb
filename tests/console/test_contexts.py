"""Several fleets, and the past, in one console."""

import asyncio
import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from stoker_console.cli import build_app, doctor
from stoker_console.contexts import contexts_file, default_fleet_file, load_contexts
from stoker_console.ui.app import ConsoleApp
from stoker_console.ui.time_travel import ReplayState, TimeTravel
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet
from support import fleet_views as views
from support.keyboard import Operator, console

pytestmark = pytest.mark.timeout(120)

EXAMPLE = str(Path(__file__).parents[2] / "assets/fleet.example.toml")


@pytest.fixture(autouse=True)
def own_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("STOKER_FLEET", raising=False)


def context(*arguments):
    return CliRunner().invoke(build_app("context"), ["context", *arguments])


def test_contexts_are_added_used_and_removed(tmp_path, monkeypatch):
    assert context("add", "prod", EXAMPLE).exit_code == 0
    assert context("add", "a b", EXAMPLE).exit_code == 2
    assert "cannot read" in str(context("add", "lost", str(tmp_path / "none.toml")).exception)
    (other := tmp_path / "other.toml").write_bytes(Path(EXAMPLE).read_bytes())
    assert "--replace" in str(context("add", "prod", str(other)).exception)
    assert "there are prod" in str(context("use", "test").exception)
    assert context("use", "prod").exit_code == 0 and str(default_fleet_file()) == EXAMPLE
    listed = json.loads(context("list", "--json").stdout)
    assert listed == {"current": "prod", "contexts": [{"name": "prod", "file": EXAMPLE}]}
    with monkeypatch.context() as patch:
        patch.setenv("STOKER_FLEET", str(other))
        assert default_fleet_file() == other
    assert context("remove", "prod").exit_code == 0
    with pytest.raises(FleetFileError, match="no fleet at"):
        default_fleet_file()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version = 2", "version 2"),
        ('current = "x"', "not under"),
        ("[fleets]\na = 1", "Expected `str`"),
        ("[", "line"),
    ],
)
def test_a_bad_file_is_explained_and_left_as_it_is(content, cause):
    contexts_file().parent.mkdir()
    contexts_file().write_text(content + "\n")
    assert cause in str(context("add", "prod", EXAMPLE).exception)
    assert contexts_file().read_text() == content + "\n"


@settings(max_examples=50, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.binary(max_size=8), st.integers(0, 50))
def test_a_damaged_file_is_read_or_refused_by_name(damage, at):
    good = b'version = 1\ncurrent = "a"\n[fleets]\na = "~/f.toml"\n'
    contexts_file().parent.mkdir(exist_ok=True)
    contexts_file().write_bytes(good[:at] + damage + good[at:])
    try:
        assert all(file.startswith("/") for file in load_contexts().fleets.values())
    except FleetFileError as error:
        assert str(contexts_file()) in str(error)


class TwoFleets:
    first_name = current = "here"

    def __init__(self):
        self.sources = {"there": views.FakeSource(views.large_fleet(4))}

    def names(self):
        return ["here", "there"]

    def fleet_option(self):
        return "" if self.current == "here" else "--fleet there.toml"

    async def switch(self, name):
        if name not in self.sources:
            raise StokerError(f"there is no context {name!r}")
        self.current = name
        return self.sources[name]


async def test_nothing_passes_from_one_fleet_to_the_next():
    fleets = TwoFleets()
    async with console(views.led_fleet(), (100, 30), connections=fleets, owns_fleet=True) as operator:
        fleets.sources["here"] = operator.source
        await operator.burst("4", sees="Scale chat to 8")
        await operator.burst("1/w-\njj p:ctx nowhere\n", sees="no context 'nowhere'")
        await operator.burst(":ctx t\t\n", sees="STOKER  there")
        assert "►w-0" in operator.screen()
        assert not any(word in operator.screen() for word in ("marked", "/w-", "FROZEN", "nowhere"))
        await operator.burst("4", sees="n/a")
        assert "Scale chat" not in operator.screen()
        await operator.burst("1C", sees="$ stoker cordon w-0 --fleet there.toml")
        assert "Cordon · there" in operator.screen()
        await operator.burst("y", sees="Asked")
        assert (len(fleets.sources["there"].actions), operator.source.actions) == (1, [])
        await operator.burst(":q\n", sees="That is staging, which this console started. there runs on.")
        assert "7 workers" in operator.screen()
        await operator.burst("n:ctx\n", sees="there (now)")
        await operator.burst("\n", sees="STOKER  here")


async def test_an_answer_that_comes_after_a_switch_does_not_open_the_other_fleets_screen():
    async with console(views.led_fleet(), connections=TwoFleets()) as operator:
        await operator.burst("A", sees="y confirms")
        operator.source.open.clear()
        await operator.burst("y:ctx there\n", sees="STOKER  there")
        operator.source.open.set()
        await operator.sees("#9 has begun")
        assert operator.app.current_mode == "Fleet" and len(operator.source.submitted) == 1


class ScriptedPast(TimeTravel):
    """An hour of history with a gap in it. It answers once `open` is set."""

    def __init__(self, live):
        super().__init__(live)
        self.live, self.now, self.steps, self.open = live, None, [], asyncio.Event()

    state = property(lambda self: self.now)
    source = property(lambda self: views.FakeSource(views.busy_fleet(self.now.at)) if self.now else self.live)

    async def go_to(self, when):
        await self.open.wait()
        if when not in ("07:30", "-10s"):
            raise StokerError(f"{when} is outside the history")
        at, gap = views.NOW - (1800 if when == "07:30" else 10), (views.NOW - 900, views.NOW - 600)
        self.now = ReplayState(at, views.NOW - 3600, views.NOW, False, False, gaps=(gap,))

    async def step(self, seconds):
        await self.open.wait()
        self.steps.append(seconds)
        at = self.now.at + seconds
        self.now = dataclasses.replace(self.now, at=at, in_gap=self.now.gaps[0][0] <= at < self.now.gaps[0][1])

    async def tick(self):
        pass

    def toggle_playing(self):
        self.now = dataclasses.replace(self.now, playing=not self.now.playing)

    def leave(self):
        self.now = None


async def test_a_replay_is_unmistakable_has_no_actions_and_never_holds_up_the_keys():
    live = views.FakeSource(views.busy_fleet())
    past = ScriptedPast(live)
    async with ConsoleApp(live, travel=past).run_test(size=(80, 24), notifications=True) as pilot:
        operator = Operator(pilot, live)
        await operator.sees("? help")
        await operator.burst(":replay 07:30\nj", sees="►decode-0")
        assert "LIVE" in operator.screen()
        past.open.set()
        await operator.sees("REPLAY 2027-01-15 07:30:00 UTC")
        await operator.sees("►decode-0")
        banner, *_, footer = operator.screen().splitlines()
        assert "━●─" in banner and "─···" in banner and "paused" in banner and "LIVE" not in banner
        assert "[ ] step  p play  :live leave" in footer and "cordon" not in footer
        await operator.burst("RyAyp", sees="playing")
        operator.app.desk.controls.act(Verb.RESTART, ["decode-0"])
        await operator.sees("Actions are off: this is a replay")
        past.open.clear()
        await operator.burst("}}}]][k", sees="►prefill-0")
        past.open.set()
        await operator.sees("07:45:10 UTC")
        assert "GAP" in operator.screen() and len(past.steps) <= 2 and live.actions == []
        await operator.burst(":replay 01:00\n", sees="Cannot replay: 01:00 is outside")
        await operator.burst(":live\n", sees="● LIVE")
        await operator.sees("R restart")
        await operator.burst("[", sees="07:59:50 UTC")


def test_the_doctor_examines_the_context_in_use(monkeypatch):
    examined = []

    async def report(config, timed, output):
        examined.append(config)
        return []

    monkeypatch.setattr(doctor, "_report", report)
    assert context("add", "prod", EXAMPLE).exit_code == context("use", "prod").exit_code == 0
    assert CliRunner().invoke(build_app("doctor"), ["doctor"]).exit_code == 0
    assert examined == [load_fleet(Path(EXAMPLE))]
