import random

import pytest

from stoker_fleet.planning.workload import MAX_REPLAYED, workload_of
from stoker_fleet.traffic import RequestShape


def arrivals(chance, start_s, end_s, per_s, prompt=(100, 900), output=(20, 200)):
    at = start_s
    while (at := at + chance.expovariate(per_s)) < end_s:
        length = chance.randint(*output)
        yield RequestShape(at, chance.randint(*prompt), length, 0, length, True)


@pytest.mark.parametrize("per_s", [0.5, 5, 30])
def test_steady_traffic_is_used_whole(per_s):
    for seed in range(20):
        shapes = list(arrivals(random.Random(seed), 0, 100, per_s))
        load = workload_of(shapes, 100)
        assert load.requests == len(shapes) and len(load.prompts) <= MAX_REPLAYED


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("after", "prompt_tokens", "output_tokens"),
    [
        ({"per_s": 20, "prompt": (20, 60)}, 40, 110),
        ({"per_s": 20, "output": (900, 1100)}, 500, 1000),
        ({"per_s": 80}, 500, 110),
    ],
)
def test_only_the_traffic_since_a_shift_counts(seed, after, prompt_tokens, output_tokens):
    chance = random.Random(seed)
    load = workload_of([*arrivals(chance, 0, 100, 20), *arrivals(chance, 100, 106, **after)], 106)
    expected = (after["per_s"], prompt_tokens, output_tokens)
    assert (load.requests_per_s, load.prompt_tokens, load.output_tokens) == pytest.approx(expected, rel=0.25)


def test_unfinished_answers_are_estimated_neither_at_their_limit_nor_from_the_short_ones():
    chance, shapes, lengths = random.Random(1), [], []
    for shape in arrivals(chance, 0, 30, 40):
        lengths.append(chance.choice([50, 600]))
        done = min(lengths[-1], int(30 * (30 - shape.at)))
        shapes.append(RequestShape(shape.at, 100, 30_000, 0, done, done == lengths[-1]))
    finished = [shape.output_tokens for shape in shapes if shape.finished]
    assert sum(finished) / len(finished) < 0.7 * sum(lengths) / len(lengths)
    assert workload_of(shapes, 30).output_tokens == pytest.approx(sum(lengths) / len(lengths), rel=0.1)


def test_requests_that_were_turned_away_count_as_the_others_do():
    served = [RequestShape(n, 1000, 64, 800, 64, True) for n in range(0, 40, 2)]
    refused = [RequestShape(n, 1000, 64) for n in range(1, 40, 2)]
    load = workload_of(sorted(served + refused, key=lambda shape: shape.at), 40)
    assert (load.requests_per_s, load.uncached_tokens, load.output_tokens) == (1, 200, 64)
    assert load.input_output_ratio == 1000 / 64
