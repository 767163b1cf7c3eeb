"""A whole gateway in this process, over workers that come and go."""

import asyncio
import gc
from contextlib import asynccontextmanager, suppress
from types import FunctionType, ModuleType

import aiohttp
import pytest

from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.config import GatewayEntry
from stoker_fleet.control import GatewaySpec
from stoker_fleet.session import fleet_session
from stoker_fleet.traffic import TrafficSample
from stoker_gateway.dispatch import directory, tally
from stoker_gateway.native import prompts
from stoker_gateway.routing import index, ledger
from stoker_gateway.routing.flood import Flood
from stoker_gateway.server import Gateway
from stoker_gateway.tenants.outbox import Outbox
from stoker_gateway.tracing import book, paths
from stoker_gateway.tracing.book import LiveRequest
from support.passing_workers import MODEL, PassingWorkers

BY_THE_CLOCK = (TrafficSample, Flood, Outbox, book._Slice)
OF_THE_PROCESS = (type, ModuleType, FunctionType, asyncio.AbstractEventLoop, asyncio.Future, aiohttp.ClientSession)


@asynccontextmanager
async def running(folder):
    listeners = listen("127.0.0.1"), listen("127.0.0.1")
    url, agent_url = (f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners)
    workers = PassingWorkers(agent_url)
    spec = GatewaySpec(GatewayEntry(url), [MODEL], "node", {"node": agent_url}, directory=str(folder))
    async with serving(workers.app, listeners[1], 0.01), fleet_session("token") as session:

        async def ask(**fields):
            body = {"model": MODEL, "prompt": [0, 1] * 20, "max_tokens": 3, **fields}
            async with session.post(f"{url}/v1/completions", json=body) as response:
                assert response.status == 200, await response.text()
                return await response.json()

        gateway = Gateway(spec, session, "token")
        task = asyncio.create_task(gateway.run(listeners[0]))
        try:
            async with asyncio.timeout(60):
                yield gateway, workers, ask
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


def held_by(root):
    found, fresh = {}, [root]
    while fresh:
        found |= {id(each): each for each in fresh}
        fresh = [each for each in gc.get_referents(*fresh) if id(each) not in found]
        fresh = [each for each in fresh if not isinstance(each, OF_THE_PROCESS + BY_THE_CLOCK)]
    return list(found.values())


async def test_nothing_grows_with_workers_versions_or_requests(tmp_path, monkeypatch):
    for module, bound in ((ledger, "MAX_ROUTE_RECORDS"), (book, "MAX_RECENT"), (tally, "MAX_SHAPES")):
        monkeypatch.setattr(module, bound, 1)
    monkeypatch.setattr(paths, "MAX_PULLS", 1)
    monkeypatch.setattr(index, "MAX_GHOSTS", 2)
    monkeypatch.setattr(directory, "_RECONNECT_S", 0.005)
    counts = []
    async with running(tmp_path) as (gateway, workers, ask):
        for numbers in (range(3), range(3, 33)):
            for number in numbers:
                await workers.replace(f"v{number}", **{f"p{number}": "prefill", f"d{number}": "decode"})
                await ask(), await ask()
            await workers.replace("last", **{f"last{number}": "mixed"})
            await ask()
            await workers.replace("last", **{f"later{number}": "mixed"})
            await ask()
            held = held_by(gateway)
            counts.append(len(held))
    assert not {each for each in held if isinstance(each, str)} & {f"{kind}{n}" for kind in "vpd" for n in range(30)}
    assert counts[1] - counts[0] < 30  # less than one object for each round


async def test_a_request_is_freed_as_it_ends_with_no_collection(tmp_path):
    async with running(tmp_path) as (_, workers, ask):
        await workers.replace("v", w="mixed")
        gc.collect()
        gc.disable()
        try:
            await ask(n=2)
            assert not [each for each in gc.get_objects() if type(each) is LiveRequest]
        finally:
            gc.enable()


async def test_several_choices_read_their_prompt_once(tmp_path, monkeypatch):
    reads, read = [], prompts._read
    monkeypatch.setattr(prompts, "_read", lambda *arguments: reads.append(1) or read(*arguments))
    async with running(tmp_path) as (_, workers, ask):
        await workers.replace("v", w="mixed")
        answer = await ask(n=4)
    assert [choice["text"] for choice in answer["choices"]] == ["bbb"] * 4 and len(reads) == 1
    assert [request.token_ids for request in workers.submitted] == [[0, 1] * 20] * 4
    assert len({request.sampling.seed for request in workers.submitted}) == 4


async def test_a_removed_worker_no_longer_sets_how_long_a_prompt_may_be(tmp_path):
    async with running(tmp_path) as (_, workers, ask):
        await workers.replace("v", large="mixed")
        await ask(max_tokens=100)
        workers.kv_tokens = 64
        await workers.replace("v", small="mixed")
        await workers.replace("v", also_small="mixed")
        with pytest.raises(AssertionError, match="exceed the largest KV pool of 64 tokens"):
            await ask(max_tokens=100)
