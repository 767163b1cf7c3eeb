"""The cache screen: its figures, its drawing at any size, and its keys."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.figures.cache import PEERS, CacheFigures, hit_share, survival_s
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.cache.layout import CacheScene, cache_body
from stoker_console.ui.panels.cache.lists import Requests
from stoker_console.ui.panels.cache.page import cache_page, requests_page
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.cache_history import CacheSample, TierSample
from support import cache_views
from support import fleet_views as views
from support.fleet_views import NOW
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)

DEVICE, HOST, DISK, CLUSTER = TierName


def scene(view, selected=0, records=()):
    fleet = FleetFigures(view)
    whole = CacheFigures(fleet)
    shown = CacheFigures(fleet, fleet.workers[selected - 1]) if selected else whole
    return CacheScene(whole, shown, selected, Requests(records), prefers_prefixes=bool(selected % 2))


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
    for view in (hostile, young, large, cache_views.troubled_fleet(), views.fleet()):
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


async def test_selecting_a_worker_narrows_the_screen_and_its_pages():
    async with console(cache_views.cached_fleet()) as operator:
        operator.source.records = cache_views.route_records()
        await operator.press("5", sees="of 16 GiB")
        await operator.press("j", "j", "j", sees="Hit rate · w-2")
        assert "of 2 GiB" in operator.screen() and "of 512 GiB" in operator.screen()
        await operator.press("w", sees="Went to w-0: it had less work in flight. w-2 decoded it.")
        assert "req-29" not in operator.screen()
        await operator.press("escape", "v", sees="Hottest prefixes")
        await operator.press("d", sees="tokens declined")
        operator.serve(cache_views.cached_fleet(2))
        operator.source.refusal = StokerError("no gateway answers")
        await operator.press("escape", "v", "1", "5", sees="× no gateway answers")
        assert "Hit rate · fleet · 2 workers" in operator.screen()


async def test_changes_are_checked_previewed_and_default_to_no():
    async with console(cache_views.cached_fleet()) as operator:
        await operator.press("5", sees="S resize")
        await operator.press("F", sees="Flush the cache of every worker")
        await operator.press("enter", sees="$ stoker cache flush")
        await operator.press("enter", sees="S resize")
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
