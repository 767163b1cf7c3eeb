"""The stand-ins take the documented exchanges, made by hand here, and reject what departs from them."""

import asyncio

import aiohttp
import pytest

from support.stand_ins import Sglang, Vllm, answer_words

BODY = {"model": "weights-1", "prompt": "A stoker feeds the fire. " * 8, "max_tokens": 4}
TEXT = "".join(answer_words("weights-1", BODY, 4))
ID = {"X-Request-Id": "one"}
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NO_REMOTE = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))


async def post(server, body, headers=ID):
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{server.url}/v1/completions", json=body, headers=headers) as answer,
    ):
        return await answer.json()


async def nixl(prefill, decode, change):
    first = await post(prefill, BODY | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL | NO_REMOTE})
    return await post(decode, BODY | {"kv_transfer_params": first["kv_transfer_params"] | change})


async def mooncake(prefill, decode, change):
    address = f"http://127.0.0.1:{prefill.bootstrap_port}"
    async with aiohttp.ClientSession() as session, session.get(f"{address}/query") as answer:
        engine_id = (await answer.json())["0"]["engine_id"]
    first = BODY | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL | {"transfer_id": "x"}}
    params = {"do_remote_decode": False, "do_remote_prefill": True, "transfer_id": "x"}
    params |= {"remote_bootstrap_addr": address, "remote_engine_id": engine_id} | change
    legs = post(prefill, first, ID | {"X-data-parallel-rank": "0"}), post(decode, BODY | {"kv_transfer_params": params})
    return (await asyncio.gather(*legs))[1]


def in_room(prefill):
    return BODY | {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port, "bootstrap_room": 7}


async def sglang(prefill, decode, change):
    return (await asyncio.gather(post(prefill, in_room(prefill)), post(decode, in_room(prefill) | change)))[1]


@pytest.mark.parametrize(
    ("exchange", "change", "departure"),
    [
        (nixl, {}, None),
        (nixl, {"tp_size": 2}, "changed on the way"),
        (mooncake, {}, None),
        (mooncake, {"remote_engine_id": "old"}, "remote_engine_id"),
        (mooncake, {"cache_only": True}, "cache_only"),
        (sglang, {}, None),
        (sglang, {"max_tokens": 3}, "differ in max_tokens"),
    ],
)
async def test_a_hand_off_passes_only_as_documented(exchange, change, departure):
    def side(role):
        return Sglang(role=role) if exchange is sglang else Vllm(role=role, connector=exchange.__name__)

    with side("prefill") as prefill, side("decode") as decode:
        answer = await exchange(prefill, decode, change)
    assert prefill.departures == []
    if departure:
        assert "choices" not in answer and departure in decode.departures[0]
    else:
        assert answer["choices"][0]["text"] == TEXT and decode.departures == []
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached == (answer["usage"]["prompt_tokens"] - 1 if exchange is mooncake else 0)


async def test_a_leg_whose_other_never_comes_is_a_departure():
    with Sglang(role="prefill", meet_s=0.05) as prefill:
        assert (await post(prefill, in_room(prefill)))["code"] == 400
    assert "sent in turn" in prefill.departures[0]


@pytest.mark.parametrize(
    ("engine", "extra"),
    [
        (Vllm, {"cache_prompt": True}),
        (Vllm, {"seed": 2**63}),
        (Vllm, {"min_tokens": 5}),
        (Vllm, {"stream_options": {"include_usage": True}}),
        (Vllm, {"kv_transfer_params": TO_PREFILL}),
        (Sglang, {"top_k": 0}),
        (Sglang, {"temperature": None}),
        (Sglang, {"bootstrap_room": 1}),
    ],
)
async def test_a_field_that_the_engine_would_not_take_is_a_departure(engine, extra):
    with engine() as server:
        assert (await post(server, BODY))["choices"][0]["text"] == TEXT
        assert "choices" not in await post(server, BODY | extra)
    [departure] = server.departures
    assert next(iter(extra)).partition("_")[0] in departure
