"""What previews and `stoker cache` make of the workers' reports."""

import dataclasses
import shlex

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from stoker_console.cli import build_app, cache
from stoker_console.cli.cache_summary import print_summary, summarize
from stoker_core.cache_report import KvReport, PeerReport, TierBudget, TierName, TierReport, Tiers
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.previews.cache import preview_cache_change, sizes_after
from support import fleet_views as views
from support.fleet_views import GIB, MIB

DEVICE, HOST, DISK, CLUSTER = TierName
RESIZE, TRIM, FLUSH = CacheVerb


def worker(id, **changes):
    """A token takes 1 MiB."""
    tiers = Tiers(
        TierReport(800 * MIB, GIB, 500, 200 * MIB, 100 * MIB, evicted_blocks=4, evicted_idle_s=10),
        TierReport(GIB, 2 * GIB, 200),
        TierReport(3 * GIB, 4 * GIB),
        TierReport(5 * GIB, 9 * GIB, 50),
    )
    budget = TierBudget(2 * GIB, 4 * GIB, 8 * GIB)
    kv = KvReport(64, tiers=tiers, peers=PeerReport(50), prompt_tokens=1000, token_bytes=MIB, budget=budget)
    plain = views.worker(id)
    return replace(plain, report=replace(plain.report, kv=kv, device_free_bytes=2 * GIB), **changes)


def fleet(last=None):
    """Two nodes on one host, which has 8 GiB."""
    second = [worker("c"), last or worker("d")]
    return views.fleet(views.node("n0", [worker("a"), worker("b")]), views.node("n1", second))


def test_a_resize_leaves_a_margin_on_the_card_that_the_worker_really_has():
    """Under CUDA_VISIBLE_DEVICES=1, the workers' cuda:0 is the driver's second card."""
    cards = [GpuStatus(0, memory_total_bytes=80 * GIB), GpuStatus(1, memory_total_bytes=4 * GIB, device="cuda:0")]
    on_gpu = replace(worker("a"), report=replace(worker("a").report, device="cuda:0"))
    node = views.node("n0", [on_gpu])
    node = dataclasses.replace(node, status=replace(node.status, host=replace(node.status.host, gpus=cards)))
    assert "Resize" in preview_cache_change(views.fleet(node), CacheChange(RESIZE, "a", DEVICE, 2 * GIB)).summary
    with pytest.raises(StokerError, match="does not fit"):
        preview_cache_change(views.fleet(node), CacheChange(RESIZE, "a", DEVICE, 3 * GIB))


def test_a_trim_counts_what_goes_and_what_requests_hold():
    preview = preview_cache_change(fleet(), CacheChange(TRIM, "n0", keep_share=0.25))
    assert preview.effects == [
        "Device: 1000 MiB of 1.56 GiB goes (1,000 tokens); requests hold 600 MiB, which stays",
        "Host: 1.5 GiB of 2 GiB goes (1,536 tokens)",
        "Disk: 4.5 GiB of 6 GiB goes (4,608 tokens)",
        "Expected loss of hits: about 52.5% of prompt tokens, of the 70.0% that these tiers have served so far; "
        "the hottest prefixes stay",
        "Still cached: 5 GiB in the cluster tier",
    ]


def test_the_shared_store_is_counted_once():
    preview = preview_cache_change(fleet(), CacheChange(FLUSH, tier=CLUSTER))
    assert preview.effects[0] == "Cluster: 5 GiB of 5 GiB goes (5,120 tokens)"
    total = summarize(fleet(), None).total
    assert (total.tiers[CLUSTER].capacity_bytes, total.tiers[DISK].capacity_bytes) == (9 * GIB, 16 * GIB)
    assert (total.hit_rate, total.tiers[CLUSTER].hit_rate) == (0.8, 0.05)
    assert (total.tiers[DEVICE].reusable_bytes, total.tiers[DEVICE].mean_survival_s) == (2000 * MIB, 2.5)


def test_a_disk_resize_is_the_nodes_and_is_shared_out():
    change = CacheChange(RESIZE, "n1", DISK, 2 * GIB)
    assert preview_cache_change(fleet(), change).effects[:3] == [
        "Size: 8 GiB → 2 GiB",
        "Each worker's share: 1 GiB",
        "Disk: 4 GiB of 6 GiB goes (4,096 tokens)",
    ]
    assert sizes_after(fleet(), change) == {"n0": 8 * GIB, "n1": 2 * GIB}


def test_a_device_resize_says_who_restarts():
    def effects(size):
        return "\n".join(preview_cache_change(fleet(), CacheChange(RESIZE, "n0", DEVICE, size)).effects)

    assert "2 workers restart, one at a time" in effects(2 * GIB) and "holds 2,048 tokens" in effects(2 * GIB)
    assert "No worker restarts" in effects(GIB + MIB)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (CacheChange(FLUSH, "z"), "there is no worker or node 'z'"),
        (CacheChange(FLUSH, "a", CLUSTER), "cannot be flushed for a alone"),
        (CacheChange(TRIM, tier=CLUSTER), "can only be flushed"),
        (CacheChange(TRIM, keep_share=float("nan")), "keeps a share"),
        (CacheChange(RESIZE, size_bytes=GIB), "needs a tier"),
        (CacheChange(RESIZE, tier=HOST, size_bytes=-1), "and a size"),
        (CacheChange(RESIZE, "a", DISK, GIB), "name n0, not a"),
        (CacheChange(RESIZE, "a", HOST, 3 * GIB), "would take 9 GiB together, and it has 8 GiB of RAM"),
        (CacheChange(RESIZE, "a", DEVICE, 0), "only the lower tiers"),
        (CacheChange(RESIZE, "a", DEVICE, MIB), "one block of a takes 16,777,216"),
        (CacheChange(RESIZE, None, DEVICE, 2 * GIB), "has room for 1.5 GiB for each of a, b, c, d"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(change, message):
    with pytest.raises(StokerError, match=message):
        preview_cache_change(fleet(), change)


def test_what_is_left_out_is_named(capsys):
    view = fleet(views.down_worker("d", Role.DECODE, "killed"))
    view = dataclasses.replace(view, nodes=(dataclasses.replace(view.nodes[0], error="refused"), view.nodes[1]))
    warning = preview_cache_change(view, CacheChange(FLUSH)).warning
    assert "cannot be reached: n0" in warning and "not serving: d" in warning
    with pytest.raises(StokerError, match="cannot reach n0"):
        preview_cache_change(view, CacheChange(FLUSH, "a"))
    with pytest.raises(StokerError, match="not serving: d"):
        preview_cache_change(view, CacheChange(RESIZE, "n1", DEVICE, GIB))
    print_summary(view, summarize(view, "n1"))
    assert "! d is down, so it has no figures" in capsys.readouterr().out
    print_summary(view, summarize(view, "d"))
    assert "d: no worker is reporting" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        CacheChange(FLUSH),
        CacheChange(FLUSH, tier=CLUSTER),
        CacheChange(TRIM, "a", HOST, keep_share=0.125),
        CacheChange(RESIZE, "n0", DISK, 1234567),
        CacheChange(RESIZE, None, HOST, 0),
    ],
)
def test_the_command_in_a_preview_asks_for_the_same_change(change, monkeypatch):
    asked = []
    monkeypatch.setattr(cache, "fleet_of", lambda *_: None)
    monkeypatch.setattr(cache, "change_cache", lambda _, change, *flags: asked.append(change))
    CliRunner().invoke(build_app("cache"), shlex.split(preview_cache_change(fleet(), change).command)[1:])
    assert asked == [change]
