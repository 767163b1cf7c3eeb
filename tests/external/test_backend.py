"""The gateway's backend for other engines, under its wrappers, with an adapter that answers from a script."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import prometheus_client
import pytest
from msgspec import structs

from stoker_core.external import nominal_format
from stoker_core.protocol import Engine, ExternalOffer, Forward, Offer, Relayed, Role, Sampling
from stoker_fleet.api_keys import KeyTerms
from stoker_fleet.config import GatewayEntry
from stoker_fleet.control import GatewaySpec
from stoker_gateway.backend import Chat, GenerationRequest, ImageUrl, RequestError
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.external.backend import ExternalBackend
from stoker_gateway.images.sources import Fetcher
from stoker_gateway.metrics import MeasuredBackend, TrafficLog
from stoker_gateway.openai_api.exchange import generate_whole
from stoker_gateway.tenants.limits import LimitedBackend
from stoker_gateway.tenants.meter import MeteredBackend
from stoker_gateway.tenants.outbox import Outbox

REQUEST = GenerationRequest("r", "m", "word " * 32, Sampling(), 4, key="k")
HELLO = [{"role": "user", "content": "hello"}]
FINISH = {"choices": [{"finish_reason": "stop"}]}


def word(**more):
    return {"choices": [{"text": "a"}], **more}


def usage(output_tokens, **more):
    return {"usage": {"prompt_tokens": 40, "completion_tokens": output_tokens, **more}}


class Gateway:
    def __init__(self, folder, *chunks, tokens_per_minute=10**9):
        self.chunks, self.forwards, self.uses = chunks, [], []
        dispatcher, server = Dispatcher(30, 8), ExternalOffer(Engine.VLLM, "m")
        self.dispatcher = dispatcher
        offer = Offer(3, "w", "m", "v", Role.MIXED, nominal_format("v"), 0, 1024, 8192, 8, 2048, external=server)
        self.worker, self._link = dispatcher.join(offer, self._receive)
        spec = GatewaySpec(GatewayEntry("http://127.0.0.1:1"), ["m"], "n", {"n": "http://127.0.0.1:1"})
        self.directory, self.traffic = Directory(spec, None, dispatcher, None), TrafficLog()
        self.outbox = Outbox("n", folder, self._credit)
        external = ExternalBackend(["m"], self.directory, dispatcher, Tally(dispatcher.versions))
        metered = MeteredBackend(
            MeasuredBackend(external, self.traffic, prometheus_client.CollectorRegistry()), self.outbox
        )
        terms = KeyTerms("acme", tokens_per_minute=tokens_per_minute)
        self.backend = LimitedBackend(metered, lambda _: terms, metered.count_refusal, lambda: 0.0)

    def _receive(self, message):
        if isinstance(message, Forward):
            self.forwards.append(message)
            data = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self.chunks).encode()
            answer = Relayed(message.request_id, 200, data, last=True)
            asyncio.get_running_loop().call_soon(self._link.receive, answer)

    async def _credit(self, credit):
        self.uses += credit.uses

    def open(self, **changes):
        return aclosing(self.backend.generate(replace(REQUEST, **changes)))

    async def ask(self, **changes):
        async with self.open(**changes) as deltas:
            return [delta async for delta in deltas][-1]


async def test_a_prompt_is_counted_with_its_cached_tokens_however_late_they_are_told(tmp_path):
    gateway = Gateway(tmp_path, word(**usage(1)), FINISH, usage(1, prompt_tokens_details={"cached_tokens": 32}))
    async with gateway.open() as deltas:
        async for _ in deltas:
            await gateway.outbox.deliver()
            sample = gateway.traffic.now()
            assert (sample.prompt_tokens, sample.cached_tokens) in [(0, 0), (40, 32)]
    assert [(use.input_tokens, use.cached_tokens) for use in gateway.uses if use.cached_tokens] == [(40, 32)]
    assert sum(use.requests for use in gateway.uses) == 1


async def test_a_client_that_leaves_pays_for_the_prompt_as_told_so_far(tmp_path):
    gateway = Gateway(tmp_path, word(**usage(1)), word(**usage(2)))
    async with gateway.open() as deltas:
        await anext(deltas)
    await gateway.outbox.deliver()
    assert [(use.requests, use.input_tokens, use.output_tokens) for use in gateway.uses] == [(1, 40, 1)]
    assert (gateway.worker.requests, gateway.worker.kv_tokens, gateway.worker.pace.streams) == (0, 0, 0)


async def test_leaving_before_the_prompt_is_counted_does_not_evade_a_limit(tmp_path):
    gateway = Gateway(tmp_path, word(), FINISH, usage(1), tokens_per_minute=30)
    async with gateway.open() as deltas:
        await anext(deltas)
    with pytest.raises(RequestError, match="over its limit"):
        await gateway.ask()


async def test_a_token_that_comes_in_several_chunks_is_one_token(tmp_path):
    counts = [word(timings={"prompt_n": 40, "predicted_n": count}) for count in (1, 2, 3)]
    gateway = Gateway(tmp_path, counts[0], word(), counts[1], word(), counts[2], FINISH, usage(3))
    assert (await gateway.ask()).usage.completion_tokens == 3


@pytest.mark.parametrize("counts", [{"timings": {"prompt_n": 2**60}}, {"timings": {"cache_n": 2**60, "prompt_n": 1}}])
async def test_an_absurd_count_never_reaches_the_bill(tmp_path, counts):
    with pytest.raises(RequestError, match="not an OpenAI answer"):
        await Gateway(tmp_path, word(**counts), FINISH).ask()


async def test_a_leap_in_the_count_is_not_timed_token_by_token(tmp_path):
    gateway = Gateway(tmp_path, word(), word(**usage(2**21)), FINISH)
    await gateway.ask()
    assert sum(sample.inter_token.total for sample in [*gateway.traffic.since(0), gateway.traffic.now()]) < 10_000


async def test_a_prompt_over_the_context_holds_no_more_than_the_context(tmp_path):
    gateway = Gateway(tmp_path, word(), FINISH)
    async with gateway.open() as deltas:
        await anext(deltas)
        assert (await gateway.ask(id="long", prompt="word " * 10**5)).finish_reason


async def test_a_request_too_large_to_relay_is_refused_and_cuts_no_other(tmp_path, monkeypatch):
    async def fetch(_, images):
        return {image.url: bytes(20 * 2**20) for image in images}

    monkeypatch.setattr(Fetcher, "fetch", fetch)
    gateway, images = Gateway(tmp_path, FINISH), (ImageUrl("http://images.invalid/a", "messages"),) * 3
    with pytest.raises(RequestError) as caught:
        await gateway.ask(prompt=Chat([{"role": "user", "content": [{"type": "image"}] * 3}], images=images))
    assert (caught.value.status, len(gateway.forwards), gateway.worker.requests) == (413, 0, 0)


@pytest.mark.parametrize(
    "prompt",
    [[], Chat(HELLO, {"chat_template": "{{ 1 }}"}), Chat(HELLO, {"deep": json.loads("[" * 500 + "]" * 500)})],
    ids=["empty", "own template", "deep"],
)
async def test_what_no_server_should_see_is_refused(tmp_path, prompt):
    gateway = Gateway(tmp_path, FINISH)
    with pytest.raises(RequestError) as caught:
        await gateway.ask(prompt=prompt)
    assert (caught.value.status, gateway.forwards) == (400, [])


async def test_a_retry_goes_ahead_of_a_line_that_has_filled_meanwhile(tmp_path):
    gateway = Gateway(tmp_path, word(), FINISH)
    dispatcher, calls = gateway.dispatcher, []
    gateway.worker.requests = 8
    _, failing = dispatcher.join(
        structs.replace(gateway.worker.offer, worker_id="failing", max_running=1), calls.append
    )
    retried = asyncio.create_task(gateway.ask(id="retried"))
    while not isinstance(calls[-1], Forward):
        await asyncio.sleep(0.001)
    line = [asyncio.create_task(gateway.ask(id=f"new{number}")) for number in range(8)]
    while dispatcher.admission.waiting < 8:
        await asyncio.sleep(0.001)
    failing.receive(Relayed(calls[-1].request_id, 500, b"{}", last=True))
    while sum(isinstance(call, Forward) for call in calls) < 2:
        await asyncio.sleep(0.001)
    gateway.worker.requests = 7
    dispatcher.reconsider()
    assert (await retried).finish_reason and gateway.forwards[0].request_id == "retried-2/0"
    for task in line:
        task.cancel()


async def test_several_choices_fetch_their_images_once(tmp_path, monkeypatch):
    fetches = []

    async def fetch(_, images):
        fetches.append(images)
        return {image.url: b"pixels" for image in images}

    monkeypatch.setattr(Fetcher, "fetch", fetch)
    gateway, images = Gateway(tmp_path, word(), FINISH), (ImageUrl("http://images.invalid/a", "messages"),)
    request = replace(REQUEST, prompt=Chat([{"role": "user", "content": [{"type": "image"}]}], images=images))
    await generate_whole(gateway.backend, request, 3)
    assert len(fetches) == 1 and [b"cGl4ZWxz" in forward.body for forward in gateway.forwards] == [True] * 3


async def test_a_new_gateway_that_has_met_a_server_does_not_wait_for_it(tmp_path):
    directory = Gateway(tmp_path).directory
    directory._settled_at_s = float("inf")
    await asyncio.wait_for(directory.settle("m"), 2)
