"""What a gateway costs: on one core, beside a bare server of events, and beside asking a worker directly.

The workers are SIMULATED, except that a 256k-token prompt needs a tiny real model. The gateway has the first core, and
everything else the others. Linux only.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import msgspec
import psutil
from aiohttp import web
from tokenizers import Tokenizer

from live_fleet import SMALL_MODEL, LiveFleet, cpu_s, live_fleet, spread
from stoker_agent.simulation.language import text_files
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.host import allow_open_files
from stoker_core.protocol import FromWorker, Outputs, Submit, Welcome
from stoker_fleet.client.fleet_client import fleet_session, read_fleet
from stoker_fleet.fleet_file.files import load_fleet, read_token
from stoker_gateway.backend import Chat
from stoker_gateway.text.codec import TextCodec

STREAMS, WORKERS = 1000, 32
MARK_TOKENS_PER_S = 10_000
MARK_ADDED_MS = 3.0
MARK_STALL_MS = 50.0  # about one more gap between tokens
LONG_PROMPT_TOKENS = 256_000
WINDOW_S = 3.0
_SLOWDOWN = 2.5  # at which the workers offer a quarter more than the mark
_DOCS = Path(__file__).parent.parent / "docs"
_GATEWAY_CORE, *_OTHER_CORES = sorted(os.sched_getaffinity(0))


def chat(text: str, max_tokens: int) -> bytes:
    messages = [{"role": "user", "content": text}]
    body = {"model": "model", "messages": messages, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    return json.dumps(body).encode()


class Listener(asyncio.Protocol):
    """A client that only counts events, and so leaves the other cores to the workers."""

    def __init__(self) -> None:
        self.events = 0
        self.first = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")
        if self.events and not self.first.done():
            self.first.set_result(time.perf_counter())
        if b'"error"' in data:
            self.events = -sys.maxsize
            print(data.decode(errors="replace"), file=sys.stderr)


@asynccontextmanager
async def listening(url: str, bodies: list[bytes]) -> AsyncIterator[tuple[list[Listener], float]]:
    """With the time at which the last request was sent."""
    where, connections = urlsplit(url), []
    try:
        for body in bodies:
            connections.append(await asyncio.get_running_loop().create_connection(Listener, where.hostname, where.port))
            sent_s = time.perf_counter()
            head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: gateway\r\nContent-Length: %d\r\n\r\n" % len(body)
            connections[-1][0].write(head + body)
        yield [listener for _, listener in connections], sent_s
    finally:
        for transport, _ in connections:
            transport.abort()


async def relayed(url: str, server: psutil.Process, rounds: int) -> tuple[list[float], list[float]]:
    """Tokens a second, and the server's microseconds of CPU for each."""
    async with listening(url, [chat(f"Tell story {index}", 2000) for index in range(STREAMS)]) as (listeners, _):
        await asyncio.wait_for(asyncio.gather(*(each.first for each in listeners)), 60)
        await asyncio.sleep(1)
        rates, costs_us = [], []
        for _ in range(rounds):
            before, began_s, used_s = [each.events for each in listeners], time.perf_counter(), cpu_s(server)
            await asyncio.sleep(WINDOW_S)
            tokens = [each.events - earlier for each, earlier in zip(listeners, before, strict=True)]
            if min(tokens) <= 0 or min(before) < 0:
                raise RuntimeError("a stream stood still or failed")
            rates.append(sum(tokens) / (time.perf_counter() - began_s))
            costs_us.append(1e6 * (cpu_s(server) - used_s) / sum(tokens))
    return rates, costs_us


def _serve_bare_events(listener: socket.socket) -> None:
    """The least that aiohttp can do for a token: be woken, and write bytes that are ready."""
    event, turns = b"data: {%b}\n\n" % (200 * b" "), count()

    async def stream(request: web.Request) -> web.StreamResponse:
        response, tick = web.StreamResponse(), ticks[next(turns) % WORKERS]
        await response.prepare(request)
        while await tick.wait():
            await response.write(event)
        return response

    async def serve() -> None:
        app = web.Application()
        app.router.add_post("/v1/chat/completions", stream)
        await (runner := web.AppRunner(app, access_log=None, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener).start()
        for turn in count():
            await asyncio.sleep(STREAMS / WORKERS / MARK_TOKENS_PER_S / 2)
            ticks[turn % WORKERS].set()
            ticks[turn % WORKERS].clear()

    ticks = [asyncio.Event() for _ in range(WORKERS)]
    os.sched_setaffinity(0, {_GATEWAY_CORE})
    asyncio.run(serve())


@contextmanager
def bare_server() -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as listener:
        (process := get_context("spawn").Process(target=_serve_bare_events, args=(listener,), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", psutil.Process(process.pid)
        finally:
            process.kill()


def give_gateway_its_core(fleet: LiveFleet) -> psutil.Process:
    gateway = psutil.Process(fleet.status()["gateways"][0]["pid"])
    for process in psutil.Process(fleet.pid).children(recursive=True):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {_GATEWAY_CORE} if process == gateway else _OTHER_CORES)
    return gateway


def measure_streams(rounds: int) -> bool:
    flags = ("--simulate", WORKERS, "--mixed", WORKERS, "--slowdown", _SLOWDOWN, "--autopilot", "off")
    with live_fleet("simulated-70b", *map(str, flags)) as fleet:
        rates, costs_us = asyncio.run(relayed(fleet.url, give_gateway_its_core(fleet), rounds))
    with bare_server() as (url, server):
        _, bare_us = asyncio.run(relayed(url, server, rounds))
    shares = [rate * cost_us / 1e4 for rate, cost_us in zip(rates, costs_us, strict=True)]
    print(f"{STREAMS} streams: {spread(rates)} tokens/s (mark {MARK_TOKENS_PER_S}) at {spread(shares)}% of a core")
    ratio = statistics.median(costs_us) / statistics.median(bare_us)
    print(f"  a token takes {spread(costs_us)} us, and {spread(bare_us)} from a bare server: ratio {ratio:.2f}")
    return statistics.median(rates) >= MARK_TOKENS_PER_S


async def first_tokens_ms(fleet: LiveFleet, words: int, pairs: int) -> tuple[int, list[float], list[float]]:
    """A prompt's tokens; then the times through the gateway, and of a worker that is sent those tokens directly."""
    codec, chance = TextCodec(text_files().files), random.Random(words)
    decoder, through, direct = msgspec.msgpack.Decoder(FromWorker), [], []
    url = f"{(await read_fleet(config := load_fleet(fleet.file))).workers[0].url}/v1/requests"
    async with fleet_session(read_token(config)) as session, session.ws_connect(url) as worker:
        await worker.send_bytes(msgspec.msgpack.encode(Welcome()))
        for index in range(pairs):
            one, other = (" ".join(chance.choices(["time", "water", "story", "city"], k=words)) for _ in range(2))
            async with listening(fleet.url, [chat(one, 1)]) as ([listener], sent_s):
                through.append(1000 * (await asyncio.wait_for(listener.first, 10) - sent_s))
                await asyncio.sleep(0.02)
            prompt = codec.encode(Chat([{"role": "user", "content": other}]))
            message, sent_s = msgspec.msgpack.encode(Submit(str(index), prompt, len(prompt), 1)), time.perf_counter()
            await worker.send_bytes(message)
            while not isinstance(decoder.decode(await worker.receive_bytes(timeout=10)), Outputs):
                pass
            direct.append(1000 * (time.perf_counter() - sent_s))
            await asyncio.sleep(0.02)
    return len(prompt), through, direct


def measure_first_token(rounds: int) -> bool:
    added_ms = []
    with live_fleet("simulated-70b", "--simulate", "1", "--slowdown", "0.05") as fleet:
        give_gateway_its_core(fleet)
        for words in (200, 2000):
            tokens, through, direct = asyncio.run(first_tokens_ms(fleet, words, 20 * rounds))
            added_ms.append(statistics.median(through) - statistics.median(direct))
            print(f"TTFT at {tokens} tokens: {spread(through, 1)} ms, direct {spread(direct, 1)}: {added_ms[-1]:+.2f}")
    return added_ms[0] < MARK_ADDED_MS


def write_long_model(folder: Path) -> None:
    import torch

    from random_models import write_random_model

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = shape | {"vocab_size": 49_152, "max_position_embeddings": 2**18}
    write_random_model(folder, "llama", config, torch.device("cpu"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_checkpoint(SMALL_MODEL).folder / name, folder / name)


async def longest_stall_ms(url: str, text: str) -> float:
    """The slowest answer to `/health` while the prompt comes in. Streams wait for the same event loop."""
    async with aiohttp.ClientSession(url) as session, listening(url, [chat(text, 1)]) as (_, sent_s):
        longest_s = 0.0
        while (asked_s := time.perf_counter()) < sent_s + WINDOW_S:
            await (await session.get("/health")).read()
            longest_s = max(longest_s, time.perf_counter() - asked_s)
            await asyncio.sleep(0.002)
        if "stoker_requests_active 1" not in await (await session.get("/metrics")).text():
            raise RuntimeError(f"the prompt had not reached a worker after {WINDOW_S:g} s")
    return 1000 * longest_s


def measure_long_prompt(rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        write_long_model(Path(folder))
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        docs = "".join(each.read_text() for each in sorted(_DOCS.glob("*.md")))
        text = tokenizer.decode((8 * tokenizer.encode(docs).ids)[:LONG_PROMPT_TOKENS])
        began_s = time.perf_counter()
        tokens, alone_ms = len(tokenizer.encode_batch_fast([text])[0]), 1000 * (time.perf_counter() - began_s)
        with live_fleet(folder, "--mixed", "1", "--kv-device", "256MiB") as fleet:
            give_gateway_its_core(fleet)
            psutil.Process(fleet.status()["workers"][0]["pid"]).nice(19)  # it shares its core with this client
            stalls_ms = [asyncio.run(longest_stall_ms(fleet.url, f"{index} {text}")) for index in range(rounds)]
    print(f"A prompt of {tokens} tokens takes {alone_ms:.0f} ms to tokenize, and stalls others for {spread(stalls_ms)}")
    return statistics.median(stalls_ms) < MARK_STALL_MS


def main() -> int:
    parts = {"streams": measure_streams, "first-token": measure_first_token, "long-prompt": measure_long_prompt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not _OTHER_CORES:
        parser.error("it needs two cores")
    allow_open_files()
    os.sched_setaffinity(0, _OTHER_CORES)
    print(f"Median (range) of {arguments.rounds} rounds", flush=True)
    met = [parts[name](arguments.rounds) for name in ([arguments.only] if arguments.only else parts)]
    print("every mark is met" if all(met) else "a mark was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
