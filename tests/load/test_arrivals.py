import math
from collections import defaultdict
from itertools import pairwise
from statistics import mean

import pytest

from stoker_console.load.arrivals import TURN_GAP_S, poisson_schedule
from stoker_console.load.closed_loop import PHASE_S, phase_at
from stoker_console.load.profiles import Profile, Scale


def arrivals(profile, rate_per_s=5, duration_s=60, seed=1, scale=None):
    return list(poisson_schedule(profile, rate_per_s, duration_s, seed, scale).arrivals)


def lengths(some):
    """The mean words in, and tokens out."""
    words = [sum(len(message.content.split()) for message in arrival.request.messages) for arrival in some]
    return mean(words), mean(arrival.request.max_tokens for arrival in some)


def test_gaps_are_exponential_at_the_rate_asked_for():
    times_s = [arrival.at_s for arrival in arrivals(Profile.WRITE, rate_per_s=50, duration_s=200)]
    gaps_s = sorted(later - earlier for earlier, later in pairwise(times_s))
    assert times_s[0] == 0 and times_s[-1] < 200 and gaps_s[0] >= 0
    assert len(times_s) == pytest.approx(10_000, rel=0.04)
    distance = max(abs(1 - math.exp(-50 * gap_s) - rank / len(gaps_s)) for rank, gap_s in enumerate(gaps_s))
    assert distance < 1.63 / math.sqrt(len(gaps_s))  # Kolmogorov-Smirnov, at 1%


@pytest.mark.parametrize("profile", Profile)
def test_a_seed_fixes_everything_and_another_shares_no_prompt(profile):
    first = arrivals(profile)
    assert first == arrivals(profile)
    assert not {one.request.messages for one in first} & {one.request.messages for one in arrivals(profile, seed=-1)}


@pytest.mark.parametrize("profile", Profile)
def test_scales_change_lengths_and_not_times(profile):
    plain, longer, terser = (arrivals(profile, scale=scale) for scale in (None, Scale(input=3), Scale(output=0.5)))
    assert [arrival.at_s for arrival in plain] == [arrival.at_s for arrival in longer]
    assert 1.8 < lengths(longer)[0] / lengths(plain)[0] < 3.2  # instructions stay as they are
    assert lengths(terser)[1] / lengths(plain)[1] == pytest.approx(0.5, rel=0.1)
    assert {arrival.request.max_tokens for arrival in arrivals(profile, scale=Scale(1e-9, 1e-9))} == {1}


def test_agents_share_a_system_prompt_and_each_turn_extends_the_last():
    sessions = defaultdict(list)
    for arrival in arrivals(Profile.AGENT, duration_s=200):
        sessions[arrival.request.session].append(arrival)
    assert len({turns[0].request.messages[0] for turns in sessions.values()}) == 1
    assert max(map(len, sessions.values())) == 8 and mean(map(len, sessions.values())) > 4
    for turns in sessions.values():
        for earlier, later in pairwise(turns):
            assert later.request.messages[:-2] == earlier.request.messages
            assert later.at_s >= earlier.at_s + TURN_GAP_S


def test_shift_summarizes_and_then_writes():
    schedule = poisson_schedule(Profile.SHIFT, 5, 60, seed=1)
    assert [(phase.name, phase.end_s) for phase in schedule.phases] == [("summarize", 30), ("write", 60)]
    every = list(schedule.arrivals)
    assert lengths([arrival for arrival in every if arrival.at_s < 30]) == pytest.approx((1000, 32), rel=0.1)
    assert lengths([arrival for arrival in every if arrival.at_s >= 30]) == pytest.approx((39, 256), rel=0.1)


def test_built_in_shift_alternates():
    phases = [phase_at(Profile.SHIFT, turn * PHASE_S) for turn in (0, 0.9, 1, 2)]
    assert phases == ["summarize", "summarize", "write", "summarize"]
    assert phase_at(Profile.AGENT, PHASE_S) == "agent"
