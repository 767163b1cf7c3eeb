"""A split on the Models screen, by key presses, and what `stoker split` refuses."""

from contextlib import asynccontextmanager
from dataclasses import replace as replace_view

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from stoker_console.cli import build_app
from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.panels.split import split_box
from stoker_core.external import Ability, ExternalReport
from stoker_core.protocol import Engine, Role
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis.memory import Memory
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.previews.direct import plan_actions
from stoker_fleet.split import Split
from stoker_fleet.split_view import compare, preview_split, splits_of
from stoker_fleet.state import GatewayReport
from stoker_fleet.traffic import VersionTraffic
from support import fleet_views as views
from support.keyboard import console

SPLIT = Split("chat", "chat-new", 25, serial=3)


def traffic(model, completed, ttft_s, failed=0, serial=SPLIT.serial):
    side = VersionTraffic(SPLIT.model, model, serial, completed, failed, completed // 10, completed * 180)
    for _ in range(completed):
        side.ttft.add(ttft_s)
        side.inter_token.add(ttft_s / 10)
    return side


def migrating(*sides):
    theirs = views.worker("vllm-0", Role.MIXED, model=SPLIT.model)
    external = ExternalReport("http://127.0.0.1:8001", launched=False, engine=Engine.VLLM)
    theirs = replace(theirs, external=True, report=replace(theirs.report, external=external))
    gateway = views.gateway(report=GatewayReport(splits=list(sides)))
    node = views.node(workers=[theirs, views.worker("ours-0", Role.MIXED, model=SPLIT.to)], gateway=gateway)
    return views.fleet(replace_view(node, status=replace(node.status, splits=[SPLIT])))


OLD = traffic("chat", 300, 0.3)
FAILING = migrating(OLD, traffic("chat-new", 90, 0.2, failed=10))


@asynccontextmanager
async def on_screen(view, size=(80, 24), **options):
    async with console(view, size, **options) as operator:
        operator.changes = []

        async def set_split(*change):
            operator.changes.append(change)

        operator.source.set_split = set_split
        await operator.burst(":split\n", sees="Split of chat: 25% to chat-new")
        yield operator


@pytest.mark.parametrize(
    ("new", "verdict", "advice"),
    [
        (traffic("chat-new", 100, 0.2), "good", "nothing speaks against"),
        (traffic("chat-new", 100, 3.0), "bad", "its p90 inter-token latency"),
        (traffic("chat-new", 0, 0.2, failed=2), "bad", "100% of its requests failed"),
        (traffic("chat-new", 4, 0.2), "unknown", "too few answers"),
        (traffic("chat-new", 100, 0.2, failed=50, serial=2), "unknown", "too few answers"),
    ],
)
def test_the_advice(new, verdict, advice):
    view = migrating(OLD, new)
    comparison = compare(view, splits_of(view)["chat"])
    assert comparison.verdict == verdict and advice in comparison.advice


def test_a_preview_warns_of_more_for_a_bad_side_and_of_a_side_with_no_worker():
    def warning(to, percent):
        return preview_split(FAILING, ["chat", "chat-new", "empty"], "chat", to, percent).warning

    assert "10% of its requests failed" in warning("chat-new", 50)
    assert warning("chat-new", 5) is warning("", 0) is None
    assert warning("empty", 50) == "empty has no ready worker, so the other side takes its share"
    assert warning("empty", 100) == "empty has no ready worker, so requests for chat will fail"


def test_a_restart_lets_a_servers_streams_finish_if_the_far_side_serves_on():
    adopted, ours = FAILING.workers
    launched = replace(adopted.report.external, launched=True, abilities=frozenset({Ability.RESTART}))
    theirs = replace(adopted, report=replace(adopted.report, external=launched))
    workers = [theirs, ours]
    (node,) = FAILING.nodes
    view = views.fleet(replace_view(node, status=replace(node.status, workers=workers), workers=tuple(workers)))
    (alone,), _ = plan_actions(view, Verb.RESTART, [(theirs.node, theirs)])
    actions, preview = plan_actions(view, Verb.RESTART, [(each.node, each) for each in workers])
    assert alone.drain_s > 0 and {each.drain_s for each in actions} == {0}
    assert preview.warning == "No other worker serves chat, chat-new, so their requests will wait"


def test_a_name_is_not_stranded_while_the_far_side_serves_it():
    theirs, ours = FAILING.workers
    _, preview = plan_actions(FAILING, Verb.DRAIN, [(theirs.node, theirs)])
    assert (preview.warning, preview.name_to_type) == ("chat-new will take all new requests for chat", None)
    assert plan_actions(FAILING, Verb.DRAIN, [(ours.node, ours)])[1].name_to_type == "chat-new"
    (node,) = FAILING.nodes
    for percent, unserved in ((0, True), (25, False)):
        status = replace(node.status, workers=[ours], splits=[replace(SPLIT, percent=percent)])
        view = views.fleet(replace_view(node, status=status, workers=(ours,)))
        assert Scene(view, Memory()).is_unserved("chat") is unserved


async def test_both_sides_are_shown_and_a_share_is_checked_and_previewed():
    async with on_screen(FAILING) as operator:
        operator.assert_screen_is("split")
        await operator.burst("jW5\n", sees="is not a share from 0%")
        await operator.burst("%\n", sees="stoker split chat --to chat-new 5%")
        assert operator.changes == []
        await operator.burst("y", sees="Done")
        await operator.burst("Woff\n", sees="stoker split chat --off")
        await operator.burst("y", sees="")
        await operator.until(lambda _: operator.changes == [("chat", "chat-new", 5), ("chat", "", 0)])


def test_hostile_names_stay_inside_the_frame():
    name = "[/bold]\x1b[2J\x1b]0;x\x07界\u202e\t" * 30
    lines = split_box(compare(FAILING, Split(name, f"{name}2", 5)), 80)
    assert {width_of(line) for line in lines} == {80}
    assert not any("\x1b" in part.text for line in lines for part in line)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((["chat", share], "is not a share") for share in ("25", "101%", "nan%", "%")),
        (["chat", "--to", "chat-new"], "--to MODEL 25%"),
        (["--off"], "NAME --off"),
        (["chat", "5%", "--off"], "neither a share nor --to"),
    ],
)
def test_bad_usage_is_refused_before_any_fleet_is_read(tmp_path, arguments, cause):
    result = CliRunner().invoke(build_app("split"), ["split", *arguments, "--fleet", str(tmp_path / "none.toml")])
    assert result.exit_code == 2 and cause in result.output
