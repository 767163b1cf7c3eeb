import asyncio
import threading
from types import SimpleNamespace

import pytest

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.protocol import Sampling
from stoker_gateway.backend import Chat, GenerationRequest, RequestError
from stoker_gateway.native import prompts
from stoker_gateway.native.backend import NativeBackend
from stoker_gateway.native.models import ServedModel
from stoker_gateway.routing import index

KV_FORMAT = KvFormat("", "bfloat16", 16, (CacheGroup("full", 1, 1, 8),))
LONG = "x" * prompts.LONG_FROM


class StuckOnLongPrompts:
    def __init__(self):
        self.go_on = threading.Event()

    def encode(self, prompt, limit_tokens):
        if prompt != "short":
            assert self.go_on.wait(30)
        return [1, 2, 3]


@pytest.fixture
def model():
    yield (model := ServedModel("v", StuckOnLongPrompts(), 100, 1000, {"w": 1000}, {"w": KV_FORMAT}))
    model.codec.go_on.set()


@pytest.mark.parametrize("long", [LONG, Chat([{"role": "user", "content": LONG[::2]}] * 2)], ids=["text", "chat"])
async def test_long_prompts_neither_delay_nor_crowd_out_a_short_one(model, monkeypatch, long):
    monkeypatch.setattr(prompts, "MAX_WAITING", 8)
    reader = prompts.PromptReader()
    waiting = [asyncio.create_task(reader.read(model, long)) for _ in range(8)]
    await asyncio.sleep(0)
    with pytest.raises(RequestError, match="8 prompts are waiting"):
        await reader.read(model, long)
    assert (await reader.read(model, "short")).token_ids == [1, 2, 3]
    assert not any(each.done() for each in waiting)
    model.codec.go_on.set()
    await asyncio.gather(*waiting)
    assert (await reader.read(model, long)).token_ids == [1, 2, 3]


async def test_queued_prompts_do_not_crowd_out_a_clients(model, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_WAITING", 1)
    fleet = SimpleNamespace(choose=lambda *_: model, require_open_to=lambda *_: None)
    backend = NativeBackend(["m"], fleet, None, None, fleet)

    def first_token(prompt, *, background):
        return anext(backend.generate(GenerationRequest("id", "m", prompt, Sampling(), 5000, background=background)))

    stuck = asyncio.ensure_future(first_token("slow", background=True))
    await asyncio.sleep(0)
    with pytest.raises(RequestError, match="waiting to be tokenized"):
        await first_token("short", background=True)
    with pytest.raises(RequestError, match="3 prompt tokens and `max_tokens`"):  # so it was tokenized
        await first_token("short", background=False)
    stuck.cancel()


async def test_the_event_loop_is_left_no_hashing(model, monkeypatch):
    keys = await prompts.PromptReader().read(model, list(range(40)))
    expected = index.PromptKeys(list(range(40))).under(KV_FORMAT)
    monkeypatch.delattr(index, "extend_chain")
    assert keys.under(KV_FORMAT) == expected and len(expected) == 2


@pytest.mark.parametrize(("token_ids", "message"), [([], "empty"), ([-1], "0 to 99"), ([5, 100], "0 to 99")])
async def test_token_ids_that_no_model_could_take_are_refused(model, token_ids, message):
    with pytest.raises(RequestError, match=message):
        await prompts.PromptReader().read(model, token_ids)
