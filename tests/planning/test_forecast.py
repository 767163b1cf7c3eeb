"""Forecasts against what the real scheduler and router then do."""

from dataclasses import replace

import msgspec
import pytest

from stoker_core.cost import CostModel
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import Rebalance
from stoker_fleet.view import Targets
from support.virtual_fleet import GPU, MODEL, Device, Traffic, VirtualFleet, p90s

DOCUMENTS = Traffic(10, (750, 1250), (16, 48))
STORIES = Traffic(4, (30, 60), (100, 200))
CHAT = Traffic(8, (100, 900), (20, 120), max_tokens=4096)


def row(forecast, split):
    (found,) = [each for each in forecast.splits if (each.prefill, each.decode, each.mixed) == split]
    return found


@pytest.mark.parametrize(
    ("traffic", "splits"),
    [
        (DOCUMENTS, [(5, 3, 0), (6, 2, 0), (0, 0, 8)]),
        (STORIES, [(1, 7, 0), (5, 3, 0), (0, 0, 8)]),
        (CHAT, [(3, 5, 0), (5, 3, 0), (0, 0, 8), (1, 3, 4)]),
    ],
)
async def test_other_splits_do_within_30_percent_of_the_forecast(traffic, splits):
    watched = VirtualFleet(4, 4)
    await watched.run(traffic, 40)
    for split in splits:
        predicted = row(await watched.pilot.forecast(MODEL, Rebalance(MODEL, *split[:2])), split)
        fleet = VirtualFleet(*split)
        requests = await fleet.run(traffic, 40)
        await fleet.run(traffic, 6)
        assert not predicted.overloaded
        assert (predicted.ttft_p90_s, predicted.inter_token_p90_s) == pytest.approx(p90s(requests), rel=0.3), split


def drafting(acceptance, max_running):
    capacity = msgspec.structs.replace(GPU.capacity, max_running=max_running)
    return (replace(GPU, capacity=capacity, draft_tokens=4, acceptance=acceptance),)


@pytest.mark.parametrize("acceptance", [0.5, 0.95])
async def test_the_forecast_counts_the_tokens_that_drafts_win(acceptance):
    """At 50%, the p90 is still a whole step. At 95% it is not, and one decode worker keeps up only by its drafts."""
    devices, traffic = drafting(acceptance, 128), replace(STORIES, per_s=3 if acceptance < 0.9 else 6)
    watched, fleet = VirtualFleet(1, 3, devices=devices), VirtualFleet(3, 1, devices=devices)
    await watched.run(traffic, 20)
    predicted = row(await watched.pilot.forecast(MODEL), (3, 1, 0))
    requests = await fleet.run(traffic, 20)
    await fleet.run(traffic, 6)
    assert not predicted.overloaded
    assert (predicted.ttft_p90_s, predicted.inter_token_p90_s) == pytest.approx(p90s(requests), rel=0.3)


@pytest.mark.parametrize("why", ["full batches", "set to 0"])
async def test_it_counts_on_no_drafts_where_there_will_be_none(why):
    watched = VirtualFleet(1, 3, devices=drafting(0.95, 16 if why == "full batches" else 128))
    await watched.run(replace(STORIES, per_s=6), 20)
    assert not row(await watched.pilot.forecast(MODEL), (1, 3, 0)).overloaded
    if why == "set to 0":
        for worker in watched.workers.values():
            worker.speculation.order = 0
    assert row(await watched.pilot.forecast(MODEL), (3, 1, 0)).overloaded


async def test_overloaded_splits_are_those_whose_queue_grows():
    watched = VirtualFleet(4, 4, targets=Targets(ttft_ms=1500))
    await watched.run(DOCUMENTS, 30)
    forecast = await watched.pilot.forecast(MODEL)
    assert forecast.input_output_ratio == pytest.approx(1000 / 32, rel=0.1)
    assert len(forecast.splits) == 8 and forecast.current == row(forecast, (4, 4, 0))
    assert forecast.best.meets_targets and forecast.caveat is None
    assert msgspec.json.decode(msgspec.json.encode(forecast), type=Forecast) == forecast
    for split in ((2, 6, 0), (5, 3, 0)):
        fleet = VirtualFleet(*split)
        early, late = await fleet.run(DOCUMENTS, 8), await fleet.run(DOCUMENTS, 22)
        await fleet.run(None, 30)
        assert row(forecast, split).overloaded == (p90s(late)[0] > 2 * p90s(early)[0]) == (split[0] == 2)
        assert row(forecast, split).meets_targets == (split[0] != 2)


async def test_it_says_what_data_it_lacks():
    fleet = VirtualFleet(1, 1)
    forecast = await fleet.pilot.forecast(MODEL)
    assert not forecast.splits and "Too little traffic: 0 of the 8" in forecast.caveat
    await fleet.run(Traffic(1, (50, 60), (1, 1)), 20)
    forecast = await fleet.pilot.forecast(MODEL)
    assert not forecast.splits and "and 0 with streams" in forecast.caveat

    fleet = VirtualFleet(1, 1)
    await fleet.run(Traffic(1, (50, 60), (20, 30)), 15)
    await fleet.run(None, 30)
    forecast = await fleet.pilot.forecast(MODEL)
    assert forecast.current.meets_targets is None
    assert "traffic that ended" in forecast.caveat and "rests on only" in forecast.caveat


async def test_it_says_what_it_assumes_of_hardware_that_has_had_one_role():
    other = Device("other", CostModel(0.03, 1e-3, 0, 1e-3, 0), GPU.capacity)
    fleet = VirtualFleet(1, 1, devices=(GPU, other))
    await fleet.run(Traffic(1, (200, 400), (20, 30)), 40)
    forecast = await fleet.pilot.forecast(MODEL)
    assert forecast.splits
    assert "gpu has hardly decoded" in forecast.caveat and "other has hardly prefilled" in forecast.caveat
