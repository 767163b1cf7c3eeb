"""The nodes screen."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from stoker_agent.host.trend import TrendKeeper
from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.figures.nodes import SORTS, MemorySplit, gpu_memory, worker_memory
from stoker_console.ui.panels.nodes.layout import nodes_body
from stoker_console.ui.panels.nodes.page import node_page
from stoker_core.parallel.layout import Layout
from stoker_core.report import ExpertLoad, RankReport
from stoker_fleet.action import Verb
from stoker_fleet.leadership import Leadership
from stoker_fleet.operation import AutopilotMode, LeadStatus
from stoker_fleet.state import TREND_SAMPLES, TREND_STEP_S
from support import fleet_views as views
from support import node_views
from support.fleet_views import GIB, MIB
from support.keyboard import console

NASTY = "[/bold][link=x]\x1b[31m\x1b]0;title\x07漢字🔥\u202e\n" * 200


def words(lines):
    return "\n".join("".join(segment.text for segment in line) for line in lines)


def test_memory_splits_into_parts_that_add_up_to_what_the_system_says():
    worker = node_views.gpu_worker(0)
    gpu = node_views.gpu(0, worker)
    assert gpu_memory(gpu, [worker]) == MemorySplit(30 * GIB, 30 * GIB, 4 * GIB)
    assert gpu_memory(replace(gpu, memory_used_bytes=31 * GIB), [worker]) == MemorySplit(30 * GIB, GIB, 0)
    assert gpu_memory(replace(gpu, memory_used_bytes=None), [worker]) is None
    assert worker_memory(worker) == MemorySplit(0, 9 * GIB, 3 * GIB)
    assert worker_memory(views.worker()).weights_bytes == 257 * MIB


def test_a_trend_is_bounded_and_has_a_gap_where_nobody_looked():
    keeper, host = TrendKeeper(), views.host(gpus=3)
    for step in (0, 0.5, 1, 4):
        trend = keeper.hear(host, step * TREND_STEP_S)
    assert (trend.cpu_percent, trend.gpu_percent) == ([71, 71, None, None, 71], [60, 60, None, None, 60])
    assert keeper.hear(host, 1e12).ram_percent == [None] * (TREND_SAMPLES - 1) + [38]


def test_any_fleet_fills_any_terminal_exactly_and_text_stays_text():
    chance = random.Random(0)
    mixed = views.fleet(node_views.broken_node(), views.node("bare"), views.unheard_node("unheard"))
    for view in (node_views.hostile_rack(NASTY), node_views.rack(30), views.loading_fleet(), mixed, views.fleet()):
        for selected in range(min(3, len(view.nodes))) or [0]:
            for width, height in [(80, 20), *((chance.randint(50, 240), chance.randint(4, 70)) for _ in range(4))]:
                lines = nodes_body(view, view.nodes, selected, {NASTY}, width, height)
                assert len(lines) == height and set(map(width_of, lines)) == {width}
                assert "\x1b" not in words(lines)
        for node in view.nodes[:3]:
            page = node_page(node, view.at, 70)
            assert "\x1b" not in words(page) and max(map(width_of, page)) <= 70
        for key in SORTS.values():
            assert len(sorted(view.nodes, key=key)) == len(view.nodes)


def test_a_short_terminal_keeps_the_gpus_that_are_unwell():
    view = node_views.rack()
    shown = words(nodes_body(view, view.nodes, 0, (), 80, 12))
    assert all(phrase in shown for phrase in ("× Xid 79", "▲ throttled", "▲ link down", "+5 more"))


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen(size):
    async with console(node_views.rack(), size) as operator:
        await operator.burst(":gpus\n", sees="Xid 79")
        operator.assert_screen_is("nodes")
        operator.serve(node_views.workstation())
        await operator.sees("no NVIDIA driver")
        operator.assert_screen_is("nodes_cpu")
        operator.serve(views.fleet(views.unheard_node()))
        await operator.sees("? unknown")
        operator.assert_screen_is("nodes_empty")


async def test_keys_find_a_node_describe_it_and_drain_the_marked():
    async with console(node_views.rack(), (100, 40)) as operator:
        operator.app.go("Nodes", "decode-41")
        await operator.sees("►node-5")
        await operator.burst("/thermal\n", sees="►node-0")
        assert "node-5" not in operator.screen()
        await operator.burst("d", sees="GPU-00000003-7c1e-4b7a")
        await operator.burst("\x1b", sees="►node-0")
        await operator.burst("\x1b", sees="node-5")
        await operator.burst("j jjj D", sees="stoker drain")
        assert operator.source.actions == []
        await operator.pilot.press("y")
        await operator.until(lambda _: len(operator.source.actions) == 2)
        asked = [(action.verb, action.node, action.worker) for action in operator.source.actions]
        assert asked == [(Verb.DRAIN, "node-1", None), (Verb.DRAIN, "node-4", None)]


async def test_a_workers_ranks_stages_and_experts_are_shown_and_each_gpu_has_only_its_rank():
    worker = views.worker()
    ranks = tuple(
        RankReport("host", 70 + n, f"cuda:{n}", (30 * n, 30 * n + 30), (20 + n) * GIB, 9 * GIB, (33 + n) * GIB)
        for n in range(2)
    )
    report = replace(worker.report, layout=Layout(pp=2), ranks=ranks, experts=ExpertLoad((10, 70, 20), 2.1, 1.0))
    worker = replace(worker, report=report, rates=replace(worker.rates, stage_idle_shares=(0.05, 0.4)))
    gpu = replace(node_views.gpu(1, worker), device="cuda:1", memory_used_bytes=34 * GIB)
    assert gpu_memory(gpu, [worker]) == MemorySplit(21 * GIB, 9 * GIB, 4 * GIB)
    async with console(views.fleet(views.node(workers=[worker]))) as operator:
        await operator.press("d", sees="RANK")
        shown = " ".join(operator.screen().split())
    assert "1 1 30-59 40% 34 GiB 21 GiB 9 GiB cuda:1 71" in shown
    assert "3 experts: a layer's busiest gets 2.10x the mean" in shown and "#1 70.0% · #2 20.0%" in shown


async def test_the_lead_is_handed_over_by_key_or_from_the_palette_and_only_where_it_can_be():
    def led(node, leadership):
        lead = LeadStatus(AutopilotMode.OFF, [], []) if leadership and leadership.acting else None
        return dataclasses.replace(node, status=replace(node.status, leadership=leadership, lead=lead))

    rack, follower = node_views.rack(3), Leadership("node-0", 1)
    leaderships = replace(follower, acting=True), follower, replace(follower, store_error="no store here")
    async with console(rack, (120, 30)) as operator:
        await operator.burst(":nodes node-1\nP", sees="the lead moves by hand")
        operator.serve(dataclasses.replace(rack, nodes=tuple(map(led, rack.nodes, leaderships)), lead_id="node-0"))
        await operator.burst("kP", sees="node-0 leads already")
        await operator.burst("jjP", sees="node-2 cannot lead")
        await operator.burst("k\x10", sees="► All about the node")  # and none of Textual's own
        await operator.burst("promote\n", sees="$ stoker promote node-1")
        assert operator.source.promoted == []
        await operator.burst("y", sees="stepped down for node-1")
        assert operator.source.promoted == ["node-1"]


def test_zones_leave_room_for_the_trouble_at_80_columns():
    nodes = [node_views.changed(node, zone="rack-1") for node in node_views.rack().nodes]
    assert "GPU 3 Xid 79 +2" in words(nodes_body(views.fleet(*nodes), nodes, 0, (), 80, 20))
    assert "Zone         rack-1" in words(node_page(nodes[0], views.NOW, 70))
