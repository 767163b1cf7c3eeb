"""The autopilot at the helm of the real scheduler and router, in virtual time."""

from itertools import pairwise

import pytest

from stoker_core.cost import CostModel
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.operation import AutopilotMode, Operation, OperationState, Rebalance, Reload, Scale
from stoker_fleet.state import Pin
from stoker_fleet.view import Targets
from support.virtual_fleet import GPU, MODEL, Device, Traffic, VirtualFleet

TARGETS = Targets(ttft_ms=1500, inter_token_ms=36)
DOCUMENTS = Traffic(7, (750, 1250), (8, 24))  # keeps 2.6 prefill workers busy
STORIES = Traffic(7, (30, 60), (100, 200))  # and this 2.7 decode workers


def piloted(*split, **options):
    return VirtualFleet(*split, **{"targets": TARGETS, "mode": AutopilotMode.ACT} | options)


async def good_share(fleet, phases):
    requests = [request for traffic, duration_s in phases for request in await fleet.run(traffic, duration_s)]
    await fleet.run(None, 10)
    return sum(request.is_good(TARGETS) for request in requests) / len(requests)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))])
async def test_it_follows_shifts_and_beats_every_fixed_split(seed):
    phases = [(DOCUMENTS, 40), (STORIES, 40), (DOCUMENTS, 40)]
    fleet = piloted(3, 2, seed=seed)
    share = await good_share(fleet, phases)
    assert share > 0.85
    for prefill in (3, 4):  # fewer cannot keep up with two of the three phases
        assert share > await good_share(VirtualFleet(prefill, 5 - prefill, seed=seed), phases) + 0.1
    assert 2 <= len(fleet.history) <= 4
    assert all(later.started_at - earlier.ended_at >= 10 for earlier, later in pairwise(fleet.history))
    (to_stories,) = [each for each in fleet.history if 40 < each.started_at < 50]
    assert "decode load" in to_stories.reason and "with 1 prefill + 4 decode" in to_stories.reason


@pytest.mark.parametrize("per_s", [2, 7, *(pytest.param(per_s, marks=pytest.mark.full) for per_s in (5, 9, 14))])
async def test_steady_traffic_does_not_make_it_flap_however_heavy(per_s):
    fleet = piloted(2, 2, seed=per_s)
    traffic = Traffic(per_s, (100, 900), (20, 100), max_tokens=2048)
    await fleet.run(traffic, 30)
    settled = len(fleet.history)
    await fleet.run(traffic, 90)
    assert settled <= 2 and len(fleet.history) == settled


async def test_a_burst_moves_nothing():
    fleet = piloted(1, 3, spare=4)
    await fleet.run(Traffic(20, (750, 1250), (8, 24)), 1)
    await fleet.run(None, 30)
    assert not fleet.history


async def test_it_only_advises_by_default_and_says_nothing_when_off():
    fleet = piloted(1, 4, mode=AutopilotMode.ADVISE)
    await fleet.run(DOCUMENTS, 15)
    advice, note = fleet.pilot.advice(MODEL)
    assert (advice.change, note, fleet.history) == (Rebalance(MODEL, 4, 1), None, [])
    assert "prefill load 2" in advice.reason
    fleet.mode = AutopilotMode.OFF
    assert fleet.pilot.advice(MODEL) == (None, None)


async def test_advice_goes_as_soon_as_it_is_followed():
    fleet = piloted(1, 4, mode=AutopilotMode.ADVISE)
    await fleet.run(DOCUMENTS, 15)
    advice, _ = fleet.pilot.advice(MODEL)
    await fleet.begin(advice.change, advice.reason)
    assert fleet.pilot.advice(MODEL) == (None, None)


async def test_it_says_so_when_there_are_no_targets():
    fleet = piloted(1, 4, targets=None)
    await fleet.run(DOCUMENTS, 10)
    assert not fleet.history and "no latency targets" in fleet.pilot.advice(MODEL)[1]


async def test_it_keeps_the_minimum_pool_sizes():
    fleet = piloted(1, 4, min_decode=2)
    await fleet.run(DOCUMENTS, 30)
    assert fleet.split == (3, 2, 0)


async def test_it_leaves_mixed_workers_alone_until_they_miss_a_target():
    fleet = piloted(0, 0, 5)
    await fleet.run(Traffic(1, (30, 60), (100, 200)), 20)
    assert not fleet.history
    await fleet.run(Traffic(8, (750, 1250), (8, 24)), 20)
    assert fleet.split == (4, 1, 0)


async def test_it_works_around_a_pin_and_never_undoes_an_operators_move():
    fleet = piloted(1, 4)
    fleet.workers["w1"].pin, fleet.workers["w2"].pin = Pin.MOVED, Pin.PINNED
    await fleet.run(DOCUMENTS, 15)
    assert not fleet.history and "pins allow" in fleet.pilot.advice(MODEL)[1]
    fleet.workers["w1"].pin = None
    await fleet.run(DOCUMENTS, 10)
    assert fleet.split == (4, 1, 0) and fleet.workers["w2"].role is Role.DECODE


async def test_it_waits_for_another_operation_and_then_for_the_cool_down():
    fleet = piloted(1, 4)
    reload = Operation(1, Reload(MODEL, "new"), [MODEL], "ann@host", "reload", 0.0)
    fleet.history.append(reload)
    await fleet.run(DOCUMENTS, 15)
    assert fleet.pilot.advice(MODEL) == (None, "Waiting for operation 1 to end.")
    reload.state, reload.ended_at = OperationState.DONE, fleet.now
    await fleet.run(DOCUMENTS, 9)
    assert fleet.history == [reload] and "Cooling down" in fleet.pilot.advice(MODEL)[1]
    await fleet.run(DOCUMENTS, 5)
    assert fleet.split == (4, 1, 0)


async def test_it_adds_what_an_overload_needs_and_later_retires_only_its_own():
    fleet = piloted(1, 1, spare=8, cooldown_s=5)
    await fleet.run(DOCUMENTS, 100)
    assert 5 <= len(fleet.workers) <= 6
    assert "Most requests are late" in fleet.history[1].reason, "the first seconds understate this seed's rate"
    assert await good_share(fleet, [(DOCUMENTS, 20)]) > 0.9
    await fleet.run(Traffic(0.5, (750, 1250), (8, 24)), 120)
    assert list(fleet.workers) == ["w0", "w1"]
    assert 2 <= sum(isinstance(operation.change, Scale) for operation in fleet.history) <= 5
    assert "1 prefill + 1 decode are enough" in fleet.history[-1].reason


@pytest.mark.parametrize(
    ("options", "ceiling", "cause"),
    [
        ({"spare": 1}, None, "no GPU is spare"),
        ({"spare": 8, "max_added_workers": 1}, None, "max_added_workers is 1"),
        ({"spare": 8}, 3, "an operator scaled it down to 3"),
    ],
)
async def test_it_adds_no_more_than_it_may_and_says_why(options, ceiling, cause):
    fleet = piloted(1, 1, **options)
    fleet.ceiling = ceiling
    await fleet.run(DOCUMENTS, 45)
    assert fleet.split == (2, 1, 0) and cause in fleet.pilot.advice(MODEL)[1]
    await fleet.run(None, 200)
    assert fleet.split == (1, 1, 0)


async def test_it_adds_nothing_for_a_target_that_no_fleet_could_meet():
    fleet = piloted(2, 2, spare=8, targets=Targets(ttft_ms=100))
    await fleet.run(Traffic(1, (750, 1250), (8, 24)), 60)
    assert len(fleet.workers) == 4 and "nor would more workers" in fleet.pilot.advice(MODEL)[1]


async def test_a_target_out_of_reach_does_not_keep_the_workers_that_a_rush_needed():
    fleet = piloted(2, 1, spare=2, targets=Targets(ttft_ms=100), cooldown_s=2)
    await fleet.run(DOCUMENTS, 30)
    assert len(fleet.workers) > 3
    await fleet.run(Traffic(0.5, (750, 1250), (8, 24)), 90)
    assert len(fleet.workers) == 3


async def test_it_gives_prefill_to_the_hardware_that_is_good_at_it():
    weak = Device("weak", CostModel(0.017, 1.4e-3, 2e-8, 1.5e-3, 1.4e-7), GPU.capacity)
    fleet = piloted(2, 2, devices=(weak, GPU))
    await fleet.run(Traffic(3.5, (750, 1250), (20, 60)), 30)
    prefilling = [worker.device.name for worker in fleet.workers.values() if worker.role is Role.PREFILL]
    assert prefilling.count("gpu") == 2


async def test_it_survives_a_failed_look_and_does_not_hammer_a_lead_that_refuses(monkeypatch):
    fleet, attempts = piloted(1, 4), []

    async def refuse(change, reason):
        attempts.append(fleet.now)
        raise StokerError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(fleet, "worker_ceiling", lambda model: 1 / 0)
        await fleet.run(DOCUMENTS, 5)
        assert "ZeroDivisionError" in fleet.pilot.advice(MODEL)[1]
    monkeypatch.setattr(fleet, "begin", refuse)
    await fleet.run(DOCUMENTS, 20)
    assert len(attempts) == 2 and "refused: the disk is full" in fleet.pilot.advice(MODEL)[1]
