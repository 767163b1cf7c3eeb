"""The keys that every screen shares."""

import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from textual.binding import Binding
from textual.events import Paste

from stoker_console.ui.app import ConsoleApp
from stoker_console.ui.commands import Command, completions, resolve
from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.habits import HabitsApp
from stoker_console.ui.keys import key_name
from stoker_console.ui.navigation import SCREENS
from stoker_console.ui.panels.footer import typing_row
from stoker_console.ui.panels.header import Session, header
from stoker_console.ui.time_travel import ReplayState
from stoker_console.ui.typing_line import TypingLine
from stoker_core.errors import StokerError
from support import fleet_views as views
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)

TABS = tuple(screen.TAB for screen in SCREENS)
quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def words(line):
    return "".join(part.text for part in line)


@pytest.mark.parametrize("width", [80, 100, 120, 200])
def test_the_header_always_has_the_context_the_modes_the_age_and_every_screen(width):
    view = views.with_incidents(views.led_fleet(simulated=True), views.incident(), views.incident("i-2"))
    lost = views.node("node-1", age_s=42.0, error="connection refused")
    past = ReplayState(views.NOW, views.NOW - 900, views.NOW + 900, False, False)
    for nodes, changes, phrases in (
        (view.nodes, {}, ["LIVE 1 s"]),
        ((*view.nodes, lost), {"readonly": True}, ["LIVE", "stale 42 s", "READ-ONLY"]),
        (view.nodes, {"frozen_for_s": 7.0, "readonly": True}, ["FROZEN 7 s", "READ-ONLY"]),
        (view.nodes, {"replay": past}, ["REPLAY", "08:00:00 UTC", "━●─", "paused"]),
    ):
        fleet = FleetFigures(dataclasses.replace(view, nodes=nodes))
        for tab in TABS:
            first, second = header(
                fleet, Session("a note", screens=TABS, screen=tab, context="eu-west", **changes), width, 2
            )
            assert max(width_of(first), width_of(second)) <= width
            assert all(phrase in words(first) for phrase in ["eu-west", "SIMULATED", "▲ 2", *phrases]), words(first)
            numbered, more = (
                "Fleet.*Pools.*Models.*Op.*Cache.*Inc.*Nodes.*Req.*fer.*Logs",
                "Queue.*Usage.*Audit.*Spec.*Try",
            )
            folded = f"{numbered} >5 more" if tab in TABS[:10] else f"1 2 3.*Logs {more}"
            assert re.search(folded if width == 80 else f"{numbered}.*{more}", words(second)), words(second)


async def test_a_burst_reaches_the_bars_and_is_never_taken_for_commands():
    async with console(views.large_fleet(24)) as operator:
        await operator.burst(":qRDy\n", sees="There is no command :qRDy")
        await operator.burst("2/qaRy", sees="0 of 6")
        await operator.burst("\x1b:fl\n/w-1 prefill\n", sees="2 of 24")
        assert "►w-12" in operator.screen() and "/w-1 prefill" in operator.screen()
        await operator.burst("/!decode", sees="6 of 24")
        await operator.burst("\x1b", sees="? help")
        assert "/!decode" not in operator.screen()
        operator.app.post_message(Paste(":nodes\nq"))
        await operator.sees(":nodes q")
        assert operator.app.is_running and operator.app.current_mode == "Fleet" and operator.source.actions == []


async def test_every_name_opens_its_screen_and_esc_goes_back_the_way_it_came():
    async with console(views.led_fleet()) as operator:
        commands = operator.app.list_commands()
        names = [name for command in commands for name in command.names]
        assert len(names) == len(set(names))
        await operator.burst(":mod\t", sees=":models")
        await operator.burst("\n:kv\n:l\n", sees=":l could be")
        assert operator.app.current_mode == "Cache"
        for expected in ("Models", "Fleet", "Fleet"):
            await operator.burst("\x1b", sees="? help")
            assert operator.app.current_mode == expected
        await operator.burst(":fleet w-5\n", sees="►w-5")
        await operator.press("colon", "up", sees=":fleet w-5")
        await operator.burst("\x1b", sees="? help")
        for tab in TABS:
            await operator.burst(f":{tab}\n", sees="STOKER")
            assert operator.app.current_mode == tab


async def test_sorting_marking_and_copying():
    async with console(views.large_fleet(8), (120, 30)) as operator:
        await operator.burst("j j s", sees="2 marked")
        assert "↓ busy" in operator.screen() and "►w-2" in operator.screen()
        await operator.burst("g", sees="►w-5")
        await operator.burst("ig", sees="↑ busy")
        await operator.burst("c", sees="Copied: w-0")
        assert operator.app.clipboard == "w-0" and list(operator.app.copied) == ["w-0"]
        operator.app.clear_notifications()
        await operator.burst("D", sees="$ stoker drain w-1 w-2")
        assert "Running requests (4)" in operator.screen() and "left: 2 prefill, 4 decode" in operator.screen()
        await operator.burst("y", sees="Asked to drain all 2")
        assert [(each.worker, each.incarnation) for each in operator.source.actions] == [("w-1", 1), ("w-2", 1)]
        await operator.burst("\x1b", sees="↑ busy")
        assert "marked" not in operator.screen()


async def test_the_selection_stays_near_when_its_row_goes_and_a_mark_goes_with_its_row():
    workers = views.large_fleet(8).workers
    async with console(views.fleet(views.node(workers=workers))) as operator:
        await operator.burst("jjjj ", sees="1 marked")
        operator.serve(views.fleet(views.node(workers=workers[:4] + workers[5:])))
        await operator.until(lambda screen: "►w-5" in screen and "marked" not in screen)
        await operator.burst("/nothing\nR", sees="0 of 7")
        await operator.burst("\x1b", sees="►w-5")


@pytest.mark.parametrize("readonly", [False, True])
async def test_the_palette_has_the_screens_actions_and_every_screen(readonly):
    async with console(views.led_fleet(), readonly=readonly) as operator:
        await operator.burst("\x10drain", sees="No action matches" if readonly else "► Drain it")
        if not readonly:
            await operator.burst("\n", sees="$ stoker drain w-0")
        await operator.burst("\x1b\x10audit\n", sees="STOKER")
        assert operator.app.current_mode == "Audit"
        await operator.burst("1\x10replay when\n", sees="replay WHEN: show the past")


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_help_begins_with_the_open_screen_and_reaches_every_other(size):
    async with console(views.led_fleet(), size) as operator:
        await operator.burst("3?", sees="Keys on Models")
        assert "Keys on every screen" in operator.screen() and "reload" in operator.screen()
        await operator.press("G", sees="unknown, which is not zero")


async def test_the_theme_is_switched():
    def background():
        return next(iter(operator.app.screen._compositor.render_strips()[5])).style.bgcolor.get_truecolor().red

    async with console(views.busy_fleet()) as operator:
        assert background() < 50
        await operator.burst(":theme pink\n", sees="there is no theme 'pink'")
        await operator.burst(":theme\n", sees="? help")
        await operator.until(lambda _: background() > 200)


def test_every_key_of_every_screen_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/console.md").read_text(encoding="utf-8")
    keys_by_title = {}
    for section in manual.split("\n## ")[1:]:
        title, _, body = section.partition("\n")
        keys_by_title[title] = body
    rows = re.split(r"\n\| (?=\[?\w)", keys_by_title["Keys of each screen"])
    shared = keys_by_title["Keys on every screen"]
    for owner in (HabitsApp, ConsoleApp, *SCREENS):
        own = "".join(row for row in rows if hasattr(owner, "TAB") and row.lstrip("[").startswith(owner.TAB))
        for binding in owner.BINDINGS:
            assert isinstance(binding, Binding)
            name = key_name(binding.key.split(",")[0])
            assert name.isdigit() or f"`{name}`" in own + shared, f"{name} on {owner.__name__}"


@quickly
@given(st.text("lLiveogs q\x1b[", max_size=12))
def test_any_line_is_a_command_or_a_clear_refusal(line):
    commands = [Command(names, "", print) for names in (("live",), ("logs", "log"), ("q", "quit"))]
    offered = completions(commands, line)
    assert all(resolve(commands, each) for each in offered)
    try:
        command, _ = resolve(commands, line)
    except StokerError:
        assert len(offered) != 1
    else:
        assert any(name.startswith(line.split()[0].lower()) for name in command.names)


@quickly
@given(st.lists(st.sampled_from(["left", "right", "home", "end", "backspace", "delete", "ctrl+w", "模"]) | st.text()))
def test_a_typed_line_stays_plain_and_keeps_its_cursor_in_sight(keys):
    line = TypingLine("模型" * 30)
    for key in keys:
        line.edit(key, key)
        row = typing_row(":", line, [], 40)
        assert 0 <= line.cursor <= len(line.value) and "\x1b" not in line.value
        assert width_of(row) <= 40 and any(part.style.reverse for part in row)
