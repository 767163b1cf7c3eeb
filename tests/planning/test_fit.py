import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import astuple

from stoker_core.cost import CostModel, StepRecorder, StepShape, StepTotals
from stoker_fleet.planning.fit import fit, jitter, pooled

TRUE = CostModel(0.017, 3.5e-4, 6.6e-9, 4e-4, 1.4e-7)


def steps(seed, count, noise=0.0):
    chance = random.Random(seed)
    for _ in range(count):
        tokens, streams = chance.choice([0, 0, chance.randint(2, 2048)]), chance.randint(0, 200)
        context = chance.randint(50, 4000) if tokens else 1000  # or it would count as jitter
        shape = StepShape(tokens, tokens * chance.randint(1, 30_000), streams, streams * context)
        yield shape, TRUE.step_s(shape) * chance.lognormvariate(0, noise)


def totals_of(measured):
    recorder = StepRecorder()
    for shape, seconds in measured:
        recorder.add_step(shape, seconds)
    return recorder.totals()


def test_the_costs_survive_the_wire_in_a_few_hundred_bytes():
    sent = msgspec.json.encode(totals_of(steps(0, 20_000)))
    assert len(sent) < 400
    assert astuple(fit(msgspec.json.decode(sent, type=StepTotals))) == pytest.approx(astuple(TRUE), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_pooled_totals_give_what_numpy_does_with_every_step(seed):
    measured = list(steps(seed, 600, noise=0.05))
    terms = np.array([(1, *astuple(shape)) for shape, _ in measured], dtype=float)
    roots = np.sqrt([seconds for _, seconds in measured])
    expected = np.linalg.lstsq(terms / roots[:, None], roots, rcond=None)[0]
    totals = pooled([totals_of(measured[:100]), totals_of(measured[100:])])
    assert astuple(fit(totals)) == pytest.approx(expected * (1 + jitter(totals) ** 2), 1e-4)


def test_a_host_with_slow_spells_is_predicted_at_its_mean_and_with_its_spread():
    shape = StepShape(streams=2, stream_context_tokens=200)
    totals = totals_of(([(shape, 0.02)] * 50 + [(shape, 0.03)] * 50) * 40)
    assert fit(totals).step_s(shape) == pytest.approx(0.025, rel=0.03)
    assert jitter(totals) == pytest.approx(0.2, abs=0.06)


def test_a_stall_hardly_moves_the_fit():
    measured = [*steps(0, 1000), (StepShape(streams=4, stream_context_tokens=4000), 60.0)]
    assert astuple(fit(totals_of(measured))) == pytest.approx(astuple(TRUE), rel=0.02)


def test_no_cost_is_negative_even_if_larger_steps_were_faster():
    cost = fit(
        totals_of((StepShape(streams=n, stream_context_tokens=100 * n * n), 0.05 - n / 1000) for n in range(1, 9))
    )
    assert min(astuple(cost)) == cost.stream_s == 0
    assert cost.fixed_s == pytest.approx(0.045, rel=0.02)


def test_steps_that_are_all_alike_are_still_predicted():
    shape = StepShape(streams=2, stream_context_tokens=200)
    assert fit(totals_of([(shape, 0.03)] * 50)).step_s(shape) == pytest.approx(0.03)
