import itertools
import random

import pytest

from stoker_console.load.open_loop import Outcome
from stoker_console.load.prefix_reuse import ceiling_share
from stoker_console.load.replay import plan_replay
from stoker_console.load.reply import Failure, Reply
from stoker_console.load.spread import load_of
from stoker_console.load.target import Limit, Target, Workers
from stoker_console.load.trace_file import Trace, TraceRequest
from stoker_console.load.trace_lengths import fit_lengths
from stoker_console.load.trace_times import Pace, time_requests
from stoker_core.protocol import Role
from stoker_core.report import Capacity, WorkerReport
from stoker_fleet.state import State, WorkerStatus


def random_trace(chance):
    """A tree of prompts, with repeats, ids that recur after other blocks, and prompts that end within a block."""
    requests, new_ids = [], itertools.count(3)
    for index in range(20):
        earlier = chance.choice(requests).hash_ids if requests else ()
        hash_ids = earlier[: chance.randint(0, len(earlier))] + tuple(
            chance.choice([next(new_ids), chance.randrange(3)]) for _ in range(chance.randrange(5))
        )
        tokens = 512 * len(hash_ids) + chance.choice([0, -chance.randrange(512), chance.randrange(512)])
        requests.append(TraceRequest(float(index), max(0, tokens), chance.randrange(400), hash_ids))
    return requests


def replay_of(requests, limit_tokens=10**6, **scales):
    target = Target("model", Workers(), Limit(limit_tokens, "the test"))
    return plan_replay("trace", Trace("mooncake", requests), target, Pace(speed=1), **scales)


def prompts_of(replay, seed):
    return [arrival.request.token_ids for arrival in replay.schedule(seed).arrivals]


def common_length(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def answered(at_s, first_token_s=0.5, failure=None):
    return Outcome(at_s, Reply(Failure(failure, "") if failure else None, None if failure else first_token_s))


@pytest.mark.parametrize("seed", range(60))
def test_scaling_fits_and_keeps_the_prefix_structure(seed):
    chance = random.Random(seed)
    trace, limit = random_trace(chance), chance.choice([32, 100, 250, 1000, 3000, 10**6])
    replay = replay_of(trace, limit, input_scale=chance.choice([None, None, None, chance.uniform(0.001, 1.5)]))
    block, prompts = replay.lengths.block_tokens, prompts_of(replay, seed)
    assert block % 16 == 0 or block in (4, 8)
    for recorded, sent, prompt in zip(trace, replay.requests, prompts, strict=True):
        assert 0 < len(prompt) == sent.prompt_tokens <= limit - sent.output_tokens and sent.output_tokens > 0
        assert min(prompt) >= 128
        if replay.lengths.fits(recorded):
            assert sent.hash_ids == recorded.hash_ids
            assert abs(len(prompt) - recorded.prompt_tokens * block / 512) <= 16
            assert len(prompt) % min(16, block) == 0 or block == 512 or not sent.hash_ids
    for (one, one_prompt), (other, other_prompt) in itertools.combinations(zip(trace, prompts, strict=True), 2):
        shared = min(block * common_length(one.hash_ids, other.hash_ids), len(one_prompt), len(other_prompt))
        assert shared <= common_length(one_prompt, other_prompt) < shared + 4


@pytest.mark.parametrize("seed", range(30))
def test_the_ceiling_is_what_a_cache_of_the_very_tokens_would_serve(seed):
    chance = random.Random(seed)
    replay = replay_of(random_trace(chance), chance.choice([60, 150, 1000, 10**6]))
    prompts = prompts_of(replay, seed)
    cached = sum(
        max((common_length(prompt[:-1], earlier) for earlier in prompts[:index]), default=0) // 16 * 16
        for index, prompt in enumerate(prompts)
    )
    expected = pytest.approx(cached / sum(map(len, prompts)), abs=1e-6)
    assert ceiling_share(replay.requests, replay.lengths.block_tokens) == expected
    assert replay.ceiling([answered(request.at_s) for request in replay.requests]).share == expected


@pytest.mark.parametrize("limit", [100, 1000, 10**6])
def test_only_the_same_seed_repeats_a_first_kv_block(limit):
    replay = replay_of(random_trace(random.Random(1)), limit)
    assert prompts_of(replay, 1) == prompts_of(replay, 1)
    starts = [{prompt[:16] for prompt in prompts_of(replay, seed) if len(prompt) >= 16} for seed in range(-10, 10)]
    assert len(set().union(*starts)) == sum(map(len, starts)) > 0


def test_the_ceiling_is_of_what_reached_the_server_and_tells_what_overlapped():
    replay = replay_of([TraceRequest(float(at_s), 1024, 1, (1, 10 + at_s)) for at_s in range(3)])

    def ceiling(*outcomes):
        found = replay.ceiling(outcomes)
        return found and (found.share, found.overlapping_share)

    assert ceiling(answered(0), answered(1)) == (0.25, 0)  # stopped before the third
    assert ceiling(answered(0, first_token_s=1.5), answered(1)) == (0.25, 0.25)
    assert ceiling(answered(0, failure="http_429"), answered(1, failure="over_limit"), answered(2)) == (0, 0)
    assert ceiling(answered(0, failure="timeout"), answered(1))[0] == 0.5
    assert ceiling(answered(0, failure="timeout")) is None


@pytest.mark.parametrize(
    ("arguments", "block_tokens"),
    [
        ((10**6,), 512),
        ((5632,), 512),
        ((5631,), 496),
        ((176,), 16),
        ((175,), 8),
        ((32,), 4),
        ((10**6, 400), 32),
        ((10**6, 10), 16),
        ((32, None, 0.26), 128),
        ((10**6, None, 0.015), 8),
    ],
)
def test_lengths_are_the_longest_that_fit_unless_a_scale_is_given(arguments, block_tokens):
    assert fit_lengths([TraceRequest(0, 5120, 512, tuple(range(10)))], *arguments).block_tokens == block_tokens


def test_what_cannot_fit_loses_its_end_and_is_counted():
    replay = replay_of([TraceRequest(0, 5120, 10, tuple(range(10))), TraceRequest(1, 9, 900)], 600, input_scale=1)
    assert replay.requests == [TraceRequest(0, 590, 10, (0, 1)), TraceRequest(1, 9, 591)]
    assert "2 requests were still too long" in "".join(replay.describe())


@pytest.mark.parametrize(
    ("pace", "count", "speed", "duration_s"),
    [
        (Pace(), 120, 20, 60),
        (Pace(rate_per_s=0.5, duration_s=10), 5, 5, 10),
        (Pace(rate_per_s=100), 200, 1000, 2),
        (Pace(requests=150), 150, 20, 75),
        (Pace(requests=150, duration_s=5), 10, 20, 5),
        (Pace(requests=1), 1, 1, 0),
        (Pace(speed=10), 200, 10, 199),
        (Pace(speed=10, duration_s=5), 5, 10, 5),
        (Pace(speed=10, requests=3, duration_s=50), 3, 10, 2),
    ],
)
def test_the_flags_set_the_pace_and_the_end(pace, count, speed, duration_s):
    timing = time_requests([TraceRequest(10.0 * index, 1, 1) for index in range(200)], pace, default_rate_per_s=2)
    assert [request.at_s for request in timing.requests] == pytest.approx([10 * n / speed for n in range(count)])
    assert (timing.speed, timing.duration_s) == pytest.approx((speed, duration_s), abs=0.002)
    assert timing.requests[-1].at_s < timing.duration_s and not timing.sampled


def test_a_sample_keeps_the_reuse_that_the_start_of_a_trace_lacks():
    trace = [  # 300 conversations of four turns, which all have one system prompt
        TraceRequest(300.0 * turn + talk, 512 * (turn + 2), 1, (0, *range(10 * talk + 1, 10 * talk + turn + 2)))
        for turn in range(4)
        for talk in range(300)
    ]
    sample, start = (time_requests(trace, pace, 1).requests for pace in (Pace(), Pace(requests=60)))
    assert len(sample) == 60 and sample == sorted(sample) and sample[0].at_s == 0
    assert time_requests(trace, Pace(), default_rate_per_s=0.4).duration_s == 150
    assert ceiling_share(sample) == pytest.approx(ceiling_share(trace), abs=0.01)
    assert ceiling_share(start) < ceiling_share(trace) - 0.2


def test_the_defaults_follow_the_fleet():
    def workers(device, *roles, simulated=False):
        reports = [WorkerReport(r, device=device, capacity=Capacity(1, 900 - n, {})) for n, r in enumerate(roles)]
        ready = (WorkerStatus(f"w{n}", "node", "model", r.role, State.READY, report=r) for n, r in enumerate(reports))
        return Workers(tuple(ready), simulated)

    gpus = workers("cuda:0", Role.PREFILL, Role.MIXED, Role.DECODE)
    assert (gpus.rate_per_s, gpus.mean_prompt_tokens, gpus.smallest_pool.tokens) == (2, None, 898)
    assert (gpus.pool(Role.DECODE), workers("cpu", Role.DECODE).pool(Role.PREFILL)) == (["w1", "w2"], ["w0"])
    cpus, simulated = workers("cpu", Role.MIXED, Role.MIXED), workers("cuda:0", *[Role.MIXED] * 20, simulated=True)
    assert [(fleet.rate_per_s, fleet.mean_prompt_tokens) for fleet in (cpus, simulated)] == [(0.4, 400), (16, 400)]


def test_the_spread_counts_idle_workers_and_only_computed_tokens():
    def reply(worker, cached, **more):
        return Reply(prompt_tokens=100, cached_tokens=cached, chunks=5, prefill_worker=worker, **more)

    replies = [reply("a", 0), reply("b", 90), reply("b", 90), reply("c", 0, failure=Failure("timeout", ""))]
    replies.append(Reply(chunks=1, decode_worker="a"))
    load = load_of(replies, prefilling="abc", decoding="d")
    assert [(share.requests, share.tokens) for share in load.prefill.workers] == [(1, 100), (2, 20), (0, 0)]
    assert (load.prefill.requests_over_mean, load.prefill.tokens_over_mean, load.decode) == (2, 2.5, None)
