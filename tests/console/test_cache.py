"""The cache screen: its figures, its drawing at any size, and its keys."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from stoker_console.cli.cache_summary import print_summary, summarize
from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.figures import cache as cache_figures
from stoker_console.ui.figures.cache import PEERS, CacheFigures, hit_share, survival_s
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.cache.layout import CacheScene, cache_body
from stoker_console.ui.panels.cache.lists import Requests, WorkerRows
from stoker_console.ui.panels.cache.page import cache_page, requests_page
from stoker_console.ui.screens import cache as cache_screen
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.cache_history import CacheSample, TierSample
from support import cache_views, server_views
from support import fleet_views as views
from support.fleet_views import NOW
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)

DEVICE, HOST, DISK, CLUSTER = TierName


def scene(view, selected=0, records=()):
    fleet = FleetFigures(view)
    whole = CacheFigures(fleet)
    shown = CacheFigures(fleet, fleet.workers[selected - 1]) if selected else whole
    return CacheScene(
        whole,
        shown,
        selected,
        Requests(records),
        prefers_prefixes=bool(selected % 2),
        rows=WorkerRows([None, *fleet.workers]),
    )


def words(lines):
    return "\n".join("".join(segment.text for segment in line) for line in lines)


def worker_with(id, *history):
    plain = views.worker(id)
    return replace(plain, rates=replace(plain.rates, cache=history[-1], cache_history=list(history)))


def test_workers_add_up_but_the_cluster_stores_size_does_not():
    def sample(prompts, hits, evictions, idle_s):
        tier = TierSample(100, 40, hit_tokens_per_s=hits, read_bytes_per_s=5)
        host = tier._replace(evicted_blocks_per_s=evictions, evicted_idle_s_per_s=evictions * idle_s)
        return CacheSample(NOW - 100, {HOST: host, CLUSTER: tier}, prompts, peer_tokens_per_s=10)

    workers = [worker_with("a", sample(100, 40, 1, 50)), worker_with("b", sample(900, 0, 9, 10))]
    cache = scene(views.fleet(views.node(workers=workers))).fleet
    assert (cache.now.tiers[HOST].used_bytes, cache.now.tiers[CLUSTER].used_bytes) == (80, 40)
    assert cache.now.tiers[CLUSTER].read_bytes_per_s == 10
    assert [hit_share(cache.recent, each) for each in (None, HOST, PEERS)] == pytest.approx([0.1, 0.04, 0.02])
    assert survival_s(cache.recent.tiers[HOST]) == pytest.approx(14)


def test_a_sample_holds_until_the_next_and_a_restart_is_a_gap():
    def busy(age_s, prompts):
        return CacheSample(NOW - age_s, {DEVICE: TierSample(100, 40)}, prompts)

    worker = worker_with("a", busy(100, 5), CacheSample(NOW - 60), busy(40, 7))
    series = scene(views.fleet(views.node(workers=[worker]))).fleet.series(50)
    assert [each and each.prompt_tokens_per_s for each in series] == [5] * 23 + [None] * 7 + [7] * 20


def test_gateways_hot_prefixes_are_merged():
    first, second = cache_views.cached_fleet().nodes
    view = views.fleet(first, cache_views.with_status(second, gateway=first.status.gateway))
    assert [prefix.hits for prefix in scene(view).fleet.hot_prefixes[:2]] == [800, 400]
    assert [prefix.hits for prefix in scene(view, selected=1).shown.hot_prefixes[:2]] == [800, 266]


@pytest.mark.parametrize(
    ("view", "selected", "said", "unsaid"),
    [
        (cache_views.cached_fleet(2, [DEVICE]), 0, ["Host off · Disk off · Cluster off"], ["store:"]),
        (cache_views.troubled_fleet(), 0, ["3 of 8 workers reporting", "Cluster n/a", "master down"], ["Cluster off"]),
        (cache_views.troubled_fleet(), 1, ["disk tier: /mnt/nvme0 is full", "3 failed reads"], ["OOM"]),
        (cache_views.troubled_fleet(), 8, ["w-7 · ? stale · 42 s old", "Device n/a · Host n/a"], ["B/s", "Host off"]),
        (views.loading_fleet(), 0, ["no gateway reports", "Device n/a"], ["B/s", " 0%", " off"]),
    ],
)
def test_off_unknown_and_zero_are_told_apart(view, selected, said, unsaid):
    screen = words(cache_body(scene(view, selected), 200, 47))
    assert [each for each in said if each not in screen] == [each for each in unsaid if each in screen] == []


def test_every_size_is_filled_exactly_whatever_the_text():
    nasty, chance = "[/x]\x1b[31m模型\n" * 30, random.Random(0)
    node = cache_views.troubled_fleet().nodes[0]
    status = views.with_every_text(node.status, nasty)
    hostile = views.fleet(dataclasses.replace(node, id=nasty, status=status, workers=tuple(status.workers)))
    records = views.with_every_text(cache_views.route_records(count=3), nasty)
    young, large = cache_views.cached_fleet(2, [DEVICE, DISK], age_s=12), cache_views.cached_fleet(256)
    paged = cache_views.paged_fleet()
    first, second = paged.nodes
    traces = replace(first.status.gateway.report.traces, computed_by_tenant={nasty: 5})
    gateway = replace(first.status.gateway, report=replace(first.status.gateway.report, traces=traces))
    paged = views.fleet(cache_views.with_status(first, gateway=gateway), dataclasses.replace(second, id=nasty))
    for view in (hostile, young, large, cache_views.troubled_fleet(), paged, views.fleet()):
        for selected in {0, len(view.workers)}:
            drawn = scene(view, selected, records)
            for width, height in [(80, 20), *((chance.randint(50, 240), chance.randint(20, 70)) for _ in range(4))]:
                lines = cache_body(drawn, width, height)
                assert len(lines) == height and set(map(width_of, lines)) == {width}
            pages = cache_page(drawn.shown, 70) + requests_page(drawn.shown, drawn.requests, 70)
            assert "\x1b" not in words(lines + pages + cache_body(drawn, 50, 0))


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen(size):
    async with console(cache_views.cached_fleet(simulated=True), size) as operator:
        operator.source.records = cache_views.route_records()
        await operator.press("5", sees="best cache")
        await operator.sees("S resize")
        operator.assert_screen_is("cache")


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen_with_a_leak_and_a_full_disk_and_with_nothing(size):
    async with console(cache_views.paged_fleet(), size) as operator:
        await operator.burst(":kv\n", sees="none yet")
        for fact in ("9 min old, expired, its peer is gone", "FULL", "8 KiB free · 12 write errors", "tenant key-2"):
            assert fact in operator.screen()
        operator.assert_screen_is("cache_paged")
        operator.serve(views.loading_fleet())
        await operator.sees("Device n/a")
        operator.assert_screen_is("cache_empty")


async def test_a_filter_narrows_to_expired_leases_and_the_remedy_is_the_selected_workers():
    async with console(cache_views.paged_fleet()) as operator:
        await operator.burst(":kv\n/expired\n", sees="Hit rate · w-1")
        assert "w-0" not in operator.screen() and "88% ownerless" in operator.screen()
        await operator.press("j", "A", sees="$ stoker reclaim w-5")
        await operator.press("escape", "escape", "g", "L", sees="$ stoker reclaim")
        assert operator.source.actions == []
        await operator.pilot.press("y")
        await operator.until(lambda _: len(operator.source.actions) == 2)
        assert {(each.verb, each.worker) for each in operator.source.actions} == {
            (Verb.RECLAIM, w) for w in ("w-1", "w-5")
        }
        await operator.press("j", "space", sees="*►w-0")
        await operator.press("L", sees="nothing to reclaim")


@pytest.mark.parametrize("readonly", [False, True])
async def test_the_details_lead_to_the_remedy_unless_read_only(readonly):
    async with console(cache_views.paged_fleet(), readonly=readonly) as operator:
        operator.app.screen.desk.go("Cache", "node-1")
        await operator.sees("Hit rate · w-4")
        await operator.press("enter", sees="full, bypassed")
        assert ("A  Trim the disk tier" in operator.screen()) != readonly
        await operator.press("A", sees="Hit rate · w-4" if readonly else "Expected loss of hits: about 4.0%")
        assert ("Yes, trim" in operator.screen()) != readonly


def test_the_command_line_has_the_same_facts(capsys):
    view = cache_views.paged_fleet()
    print_summary(view, summary := summarize(view, None))
    printed = capsys.readouterr().out
    for fact in (
        "3.5 GiB ownerless",
        "Oldest lease: on w-1, 9 min old, expired, its peer is gone",
        "Disk of node-1: FULL and bypassed, 8 KiB free, 12 write errors, 4 checksum failures",
        "tenant key-2 writes most",
        "w-5 has leaked 900 KV blocks: run `stoker reclaim w-5`",
    ):
        assert fact in printed
    assert summary.total.tiers[DISK].full and summary.total.tiers[DISK].volume_free_bytes == 8192
    assert not summarize(view, "w-0").ownership.ownerless_bytes


def test_other_engines_servers_have_no_totals(capsys):
    view = server_views.routed(server_views.server())
    summary = summarize(view, None)
    print_summary(view, summary)
    assert summary.total is None and "another engine's server" in capsys.readouterr().out


async def test_selecting_a_worker_narrows_the_screen_and_its_pages():
    async with console(cache_views.cached_fleet()) as operator:
        operator.source.records = cache_views.route_records()
        await operator.press("5", sees="of 16 GiB")
        await operator.press("j", "j", "j", sees="Hit rate · w-2")
        assert "of 2 GiB" in operator.screen() and "of 512 GiB" in operator.screen()
        await operator.press("w", sees="Sent to w-0 because it had less work in flight, and handed to w-2")
        assert "req-29" not in operator.screen()
        await operator.press("escape", "v", sees="Hottest prefixes")
        await operator.press("d", sees="tokens declined")
        operator.serve(cache_views.cached_fleet(2))
        operator.source.refusal = StokerError("no gateway answers")
        await operator.press("escape", "v", "1", "5", sees="× no gateway answers")
        assert "Hit rate · w-1" in operator.screen()


async def test_changes_are_checked_previewed_and_default_to_no():
    async with console(cache_views.cached_fleet()) as operator:
        await operator.press("5", sees="S resize")
        await operator.press("F", sees="Flush the cache of every worker")
        await operator.press("enter", sees="$ stoker cache flush")
        await operator.press("escape", sees="S resize")
        await operator.press("j", "S", sees="Resize the cache of w-0")
        await operator.press(*"disk", "enter", sees="Size: '' is not a size")
        await operator.press("tab", "0", "enter", sees="$ stoker cache resize node-0 --tier disk")
        assert operator.source.cache_changes == []
        await operator.press("y", sees="Done: Turn off the disk")
        await operator.press("T", sees="Trim the cache of w-0")
        await operator.press(*"cluster", "enter", sees="× the cluster tier can only be flushed")
        await operator.press("ctrl+u", "tab", ".", "2", "enter", sees="--keep 20%")
        await operator.press("y", sees="Done: Trim")
        assert operator.source.cache_changes == [
            CacheChange(CacheVerb.RESIZE, "node-0", DISK, 0),
            CacheChange(CacheVerb.TRIM, "w-0", keep_share=0.2),
        ]


def test_a_large_fleets_history_is_added_up_between_views_and_only_once(monkeypatch):
    added, over_workers = [], cache_figures._over_workers
    monkeypatch.setattr(cache_figures, "_over_workers", lambda these: added.append(len(these)) or over_workers(these))
    view, settled = cache_views.cached_fleet(600, [DEVICE]), {}

    def draw(later_s):
        """The figures, and how often drawing them went over all the workers."""
        nodes = [cache_views.with_status(node, at=NOW + later_s) for node in view.nodes]
        fleet = FleetFigures(views.fleet(*nodes, at=NOW + later_s))
        added.clear()
        whole = CacheFigures(fleet, settled=settled)
        cache_body(CacheScene(whole, whole, 0, Requests(), False, WorkerRows([None, *fleet.workers])), 200, 47)
        return whole, added.count(600)

    first, passes = draw(0)
    assert (first.recent_s, passes) == (2, 2)  # the present, and one slot
    assert sum(iter(first.catch_up, False)) == 59
    full, passes = draw(0)
    assert (full.recent_s, passes) == (60, 1)
    four = [cache_views.with_status(cache_views.cached_fleet(4, [DEVICE]).nodes[0], at=NOW - 4)]
    expected = [150 * each.tiers[DEVICE].active_bytes for each in scene(views.fleet(*four)).fleet.series(60)]
    assert [sample.tiers[DEVICE].active_bytes for sample in full.series(60)] == pytest.approx(expected)
    later, passes = draw(2)
    assert (passes, sum(iter(later.catch_up, False)), len(settled)) == (1, 1, 60)
    assert draw(600)[0].recent_s == 2  # and not the minute before it was left


async def test_the_screen_of_a_large_fleet_fills_in_by_itself(monkeypatch):
    monkeypatch.setattr(cache_screen, "_CATCH_UP_PAUSE_S", 0.001)
    async with console(cache_views.cached_fleet(40, [DEVICE])) as operator:
        await operator.press("5", sees="Hit rate")
        await operator.sees("last 60 s")
