import json

import pytest

from stoker_console.load.open_loop import Outcome
from stoker_console.load.reply import Failure, Reply, ReplyReader
from stoker_console.load.schedule import Phase
from stoker_console.load.summary import Goals, Percentiles, summarize
from stoker_console.load.table import caveats, table
from stoker_core.sse import Event

GOALS = Goals(ttft_ms=1000, inter_token_ms=250)


def read(*timed_chunks):
    reader = ReplyReader()
    for now_s, chunk in timed_chunks:
        reader.take(Event(b"", json.dumps(chunk).encode()), now_s)
    return reader.close()


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def answered(ttft_s, gaps_s, prompt_tokens=100, cached_tokens=None):
    return Reply(None, ttft_s, ttft_s + sum(gaps_s), gaps_s, len(gaps_s) + 1, prompt_tokens, None, cached_tokens)


def test_only_chunks_with_output_are_timed():
    reply = read(
        (0.25, delta(role="assistant", content="")),
        (1.0, delta(reasoning_content="hm")),
        (1.25, delta(content=None)),
        (1.5, delta(content="two tokens")),
        (1.75, delta("length")),
        (9.0, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}),
    )
    assert (reply.failure, reply.first_token_s, list(reply.gaps_s), reply.finished_s) == (None, 1.0, [0.5], 1.75)
    assert (reply.prompt_tokens, reply.output_tokens, reply.cached_tokens) == (7, 3, None)


def test_tokens_without_text_are_timed_by_their_end():
    reply = read((2.0, delta("length") | {"usage": {"completion_tokens": 2}}))
    assert (reply.failure, reply.first_token_s, reply.finished_s) == (None, 2.0, 2.0)


def test_figures_follow_their_definitions():
    outcomes = [
        Outcome(0, answered(0.5, [0.125, 0.375], cached_tokens=80)),  # good: the mean gap counts, not the longest
        Outcome(1, answered(2.0, [0.125])),  # a late first token
        Outcome(2, answered(0.25, [0.5, 0.5])),  # slow tokens
        Outcome(3, Reply(Failure("timeout", ""), first_token_s=0.001, chunks=50)),
        Outcome(3.5, answered(0.5, [], prompt_tokens=None)),  # good
        Outcome(3.75, answered(1.0, [0.25], prompt_tokens=20)),  # good, at both limits; it ends at 5 s
        Outcome(4, answered(60, [])),  # the next phase's
    ]
    summary = summarize(outcomes, Phase("first", 0, 4), GOALS)
    assert (summary.requests, summary.completed, summary.good, summary.errors) == (6, 5, 3, {"timeout": 1})
    assert (summary.prompt_tokens, summary.output_tokens, summary.cached_share) == (320, 11, 0.25)
    assert summary.elapsed_s == 5
    assert (summary.requests_per_s, summary.output_tokens_per_s, summary.goodput_per_s) == (1, 2.2, 0.6)
    assert summary.ttft_ms == Percentiles(500, 2000, 2000)
    assert summary.inter_token_ms == Percentiles(250, 500, 500)
    assert summary.end_to_end_ms == Percentiles(1250, 2125, 2125)
    assert summarize(outcomes, Phase("second", 4, 8), GOALS).elapsed_s == 60


def test_percentiles_are_by_nearest_rank():
    outcomes = [Outcome(0, answered(rank / 1000, [])) for rank in range(200, 0, -1)]
    assert summarize(outcomes, Phase("all", 0, 1), GOALS).ttft_ms == Percentiles(100, 180, 198)


@pytest.mark.parametrize("end_s", [0, 1])
def test_what_was_not_measured_is_unknown(end_s):
    summary = summarize([], Phase("empty", 0, end_s), GOALS)
    assert (summary.prompt_tokens, summary.cached_share, summary.ttft_ms.p50) == (None, None, None)
    assert table([summary])[-1].split() == ["End", "to", "end", "n/a"]


def test_a_client_that_fell_behind_says_so():
    outcomes = [Outcome(0, answered(3, []), send_lag_s=2)]
    assert "fell behind by 2 s" in caveats(summarize(outcomes, Phase("all", 0, 1), GOALS), outcomes)[-1]
