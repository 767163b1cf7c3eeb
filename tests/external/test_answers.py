"""Other engines' event streams, split anywhere, cut short or damaged, and how their prompts are routed."""

import json
import random
from dataclasses import replace

import pytest

from stoker_core.external import nominal_format
from stoker_core.protocol import Engine, ExternalOffer, HandOff, Offer, Relayed, Role
from stoker_gateway.backend import CallPiece, Chat, Placement, Usage, joined
from stoker_gateway.external.answer import Answer
from stoker_gateway.external.chunks import ServerError
from stoker_gateway.external.legs import Reply
from stoker_gateway.external.outline import outline
from stoker_gateway.routing.index import WorkerIndex
from stoker_gateway.routing.load import Demand, WorkerLoad
from stoker_gateway.routing.router import Router

FORMAT = nominal_format("weights")


def chunk(delta, output_tokens, **more):
    return {"choices": [{"delta": delta, **more}], "usage": {"prompt_tokens": 40, "completion_tokens": output_tokens}}


def call(**fields):
    return {"tool_calls": [{"index": 0, **fields}]}


CHUNKS = [
    chunk({"role": "assistant", "content": ""}, 0),
    chunk({"reasoning": "hm"}, 1),
    chunk({"content": "é\n\ndata: 猫"}, 4),
    chunk(call(id="c1", function={"name": "look"}), 5),
    chunk(call(function={"arguments": '{"a": 1}'}), 9),
    chunk({}, 10, finish_reason="tool_calls"),
    {"usage": {"prompt_tokens": 40, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 32}}},
]


def stream(chunks, newline="\n"):
    events = [f"data: {json.dumps(each, ensure_ascii=False)}" for each in chunks]
    return "".join(event + 2 * newline for event in [": ping", *events, "data: [DONE]"]).encode()


def read(data, chance, cached_tokens=None):
    reply, answer, deltas = Reply("w", streamed=True), Answer(Placement("w", "w"), 0, cached_tokens), []
    while data:
        size = chance.choice([1, 2, 7, 300])
        reply.feed(Relayed("r", 200, data[:size]))
        data = data[size:]
    reply.feed(Relayed("r", 200, last=True))
    deltas += filter(None, map(answer.take, reply.chunks))
    if reply.error:
        raise reply.error
    return [*deltas, answer.end()]


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_reads_the_same_however_it_is_split(seed):
    chance = random.Random(seed)
    whole = joined(read(stream(CHUNKS, chance.choice(["\n", "\r\n"])), chance))
    assert (whole.text, whole.reasoning, whole.finish_reason) == ("é\n\ndata: 猫", "hm", "tool_calls")
    assert whole.calls == (CallPiece(0, '{"a": 1}', "c1", "look"),)
    assert whole.usage == Usage(40, 32, 10) and not whole.malformed_call


def test_a_stream_that_ends_before_its_finish_is_an_error():
    data, chance = stream(CHUNKS), random.Random(0)
    for end in range(0, data.index(b"\n\n", data.index(b"finish_reason")) + 2, 3):
        with pytest.raises(ServerError, match="cut its answer short"):
            read(data[:end], chance)


def test_a_damaged_stream_is_an_error_or_has_counts_that_never_fall():
    chance, errors = random.Random(0), 0
    for _ in range(1000):
        data = bytearray(stream(CHUNKS))
        data[chance.randrange(len(data))] = chance.choice(b'0129-"{[,:\n\xff')
        try:
            usages = [delta.usage for delta in read(bytes(data), chance)]
        except ServerError:
            errors += 1
            continue
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            counts = [getattr(usage, name) for usage in usages]
            assert counts == sorted(counts) and counts[0] >= 0
        assert usages[-1].cached_tokens <= usages[-1].prompt_tokens
    assert 300 < errors < 1000


@pytest.mark.parametrize(
    ("event", "status"),
    [
        ({"error": {"message": "no", "code": 400}}, 400),
        ({"object": "error", "message": "no", "code": 503}, 503),
        ({"error": "no"}, 500),
    ],
)
def test_an_error_in_a_stream_keeps_its_status(event, status):
    with pytest.raises(ServerError) as caught:
        read(stream([event]), random.Random(0))
    assert (caught.value.status, caught.value.detail) == (status, "no")


def test_the_prefill_servers_cached_count_replaces_the_decode_servers():
    assert {delta.usage.cached_tokens for delta in read(stream(CHUNKS), random.Random(0), cached_tokens=16)} == {16}


def router_over(*roles, hand_off=None):
    router, server = Router(lambda: 0.0), ExternalOffer(Engine.SGLANG, "m", hand_off)
    for number, role in enumerate(roles):
        offer = Offer(3, f"w{number}", "m", "v", role, FORMAT, 0, 8192, 8192, 8, 2048, external=server)
        router.workers.append(WorkerLoad(offer))
    return router


def demand_of(texts):
    keys = outline(Chat([{"role": "user", "content": text} for text in texts]), "", 8000, FORMAT)
    return Demand("m", "v", len(keys.token_ids), 16, keys)


def test_conversations_spread_and_then_stay_where_their_prefix_is():
    router, chance, homes = router_over(*[Role.MIXED] * 3), random.Random(0), {}
    talks = {number: [] for number in range(9)}
    for number in [*talks, *chance.choices(list(talks), k=40)]:
        talks[number].append(chance.randbytes(150).hex())
        route = router.route(demand := demand_of(talks[number]))
        route.decode.index.assume(demand.prompt.under(FORMAT), 512)
        route.release()
        assert homes.setdefault(number, route.decode.id) == route.decode.id
    assert sorted(homes.values()) == ["w0"] * 3 + ["w1"] * 3 + ["w2"] * 3


@pytest.mark.parametrize(("answer_s", "in_flood", "chosen"), [(1, False, "w0"), (60, False, "w1"), (1, True, "w1")])
def test_a_turn_waits_for_its_full_server_only_if_that_is_sooner_than_a_miss(answer_s, in_flood, chosen):
    router, demand = router_over(Role.MIXED, Role.MIXED), demand_of(["long history " * 600])
    home = router.workers[0]
    home.index.assume(demand.prompt.under(FORMAT), 512)
    home.requests = home.offer.max_running
    assert router.route(demand_of(["long history " * 600])).decode.id == "w1"  # the wait is not known yet
    router.workers[1] = WorkerLoad(router.workers[1].offer)
    home.turnover.note(computed_tokens=1000, prefill_s=0.5, total_s=answer_s)
    assert router.route(replace(demand, in_flood=in_flood)).decode.id == chosen
    home.requests = 2 * home.offer.max_running
    assert router.route(demand).decode.id == "w1"


def test_the_assumed_cache_is_bounded_and_never_has_a_tail_without_its_head():
    index, chance = WorkerIndex(), random.Random(0)
    prompts = [[(number % 3, 0), *((number, block) for block in range(1, 30))] for number in range(40)]
    for _ in range(300):
        index.assume([hash(key) for key in chance.choice(prompts)[: chance.randint(1, 30)]], pool_blocks=25)
        assert 0 < len(index) <= 100
        for prompt in prompts:
            held = [index.fastest_tier(hash(key)) is not None for key in prompt]
            assert held == sorted(held, reverse=True)


@pytest.mark.parametrize("role", [Role.PREFILL, Role.DECODE])
def test_one_pool_alone_serves_with_vllm_and_not_with_sglang(role):
    demand = demand_of(["hello there"])
    assert router_over(role, hand_off=HandOff.NIXL).route(demand)
    alone = router_over(role, role, hand_off=HandOff.SGLANG)
    assert not alone.can_serve(demand) and alone.route(demand) is None
    assert router_over(Role.PREFILL, Role.DECODE, hand_off=HandOff.SGLANG).route(demand).split
