"""A worker that speculates sends several tokens at once. A client must get what it would have one by one."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from stoker_core.protocol import Finish, Logprobs
from stoker_gateway.backend import Delta, Placement, Usage, joined
from stoker_gateway.dispatch.flight import Tokens
from stoker_gateway.metrics import MeasuredBackend, TrafficLog
from stoker_gateway.native.answer import Answer
from support.checkpoints import END_OF_TURN
from support.tool_models import asking, codec_of

PLACEMENT = Placement("p", "d")
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Ås 中"}}\n</tool_call>'
WRITTEN = f"<think>\nIt is cold.\n</think>\n\nLet me see.\n{CALL}\n{CALL}\nDone."


def seen(request, messages, finish):
    codec, deltas = codec_of("hermes"), []
    answer = Answer(codec, request, codec.encode(request.prompt))
    for place, token_ids in enumerate(messages, 1):
        logprobs = [Logprobs(-token_id / 100, []) for token_id in token_ids]
        deltas.append(
            answer.extend(Tokens(token_ids, logprobs, finish if place == len(messages) else None, 0, PLACEMENT))
        )
        if deltas[-1].finish_reason:
            break
    whole = joined(deltas)
    calls = [(call.name, call.arguments) for call in whole.calls]
    return whole.text, whole.reasoning, calls, whole.logprobs, whole.usage, whole.finish_reason


@pytest.mark.parametrize("finish", [Finish.STOP, Finish.LENGTH])
@pytest.mark.parametrize("fields", [{}, {"parallel_tool_calls": False}, {"stop": ["me s"]}, {"tools": None}])
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.sets(st.integers(1, 150), max_size=12))
def test_however_tokens_are_grouped_the_answer_is_the_same(fields, finish, cuts):
    request = asking(**fields)
    token_ids = codec_of("hermes").encode_rendered(WRITTEN) + [END_OF_TURN] * (finish is Finish.STOP)
    edges = [0, *sorted(cut for cut in cuts if cut < len(token_ids)), len(token_ids)]
    messages = [token_ids[first:end] for first, end in pairwise(edges)]
    assert seen(request, messages, finish) == seen(request, [[each] for each in token_ids], finish)


async def test_tokens_that_come_together_share_their_wait(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now_s, time=lambda: 0)
    monkeypatch.setattr("stoker_gateway.metrics.time", clock)
    now_s = 0.0

    async def generate(_):
        nonlocal now_s
        for now_s, tokens in ((1.0, 1), (1.4, 5), (1.5, 6)):  # noqa: B007 (the clock reads it)
            yield Delta("", Usage(3, 0, tokens), PLACEMENT)

    registry, traffic = CollectorRegistry(), TrafficLog()
    backend = MeasuredBackend(SimpleNamespace(models=lambda: ["m"], generate=generate), traffic, registry)
    assert len([delta async for delta in backend.generate(asking())]) == 3
    gaps = traffic.now().inter_token
    assert (gaps.total, gaps.percentile_s(100)) == (5, pytest.approx(0.1, rel=0.05))
    assert registry.get_sample_value("stoker_inter_token_latency_seconds_count", {"model": "m"}) == 5
