"""Time to first token on `agent` traffic over several llama-servers: Stoker's routing, round-robin and two peers.

Needs `make llama routers`. Every entrant gets new servers and, within a round, the very same requests at the same
times. Exits 1 unless Stoker's p90 is below round-robin's and no higher than that of each peer that ran.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from live_fleet import SMALL_MODEL, spread
from stoker_console.load.arrivals import poisson_schedule
from stoker_console.load.endpoint import Dialect, open_endpoint
from stoker_console.load.open_loop import OpenLoop, Outcome
from stoker_console.load.profiles import Profile, Scale
from stoker_console.load.schedule import Message, Phase, Request, Schedule
from stoker_console.load.summary import Goals, Summary, summarize
from support.fleet import eventually
from support.gguf_files import write_gguf
from support.llama_server import LlamaServer
from support.own_fleet import API_KEY, free_url, own_fleet

ROUTERS = Path(__file__).parents[1] / ".routers"
PEERS = ("sglang-router", "vllm-router")
ROUND_ROBIN = "Stoker, round_robin"
OURS = ("Stoker, cache", "Stoker, cache, with the header")
HOST = "127.0.0.1"
# So a server keeps every conversation that it has seen, and a miss is the router's doing. With several slots, a new
# conversation overwrites one that has its system prompt, or a turn is put in another slot than the last.
SERVER_FLAGS = "--parallel 1 --slot-prompt-similarity 0"

# Given the servers' URLs and a folder, it runs a router, and gives its URL and the key that it takes.
Front = Callable[[list[str], Path], AbstractContextManager[tuple[str, str | None]]]


class CannotFrontError(Exception):
    pass


@dataclass
class Entrant:
    name: str
    front: Front
    sends_header: bool = False
    rounds: list[list[Outcome]] = field(default_factory=list)
    busiest_shares: list[float] = field(default_factory=list)  # of each round's generated tokens
    problem: str | None = None

    @property
    def pooled(self) -> Summary:
        return figures([outcome for outcomes in self.rounds for outcome in outcomes])


@contextmanager
def stoker(routing: str, urls: list[str], folder: Path) -> Iterator[tuple[str, str | None]]:
    workers, engine = [{"url": url} for url in urls], {"engine": "llama.cpp"}
    with own_fleet(folder, [SMALL_MODEL], [workers], model_settings=engine, gateway={"routing": routing}) as fleet:
        fleet.wait_until_routed(len(urls))
        yield fleet.url, API_KEY


@contextmanager
def peer(package: str, urls: list[str], folder: Path) -> Iterator[tuple[str, str | None]]:
    """With its cache-aware policy, and otherwise its defaults."""
    if not (ROUTERS / package).exists():
        raise CannotFrontError("it is not installed: run `make routers`")
    url, log = free_url(HOST), folder / "router.log"
    command = [sys.executable, "-m", f"{package.replace('-', '_')}.launch_router", "--policy", "cache_aware"]
    command += ["--host", HOST, "--port", url.rpartition(":")[2], "--worker-urls", *urls]
    command += ["--prometheus-host", HOST, "--prometheus-port", free_url(HOST).rpartition(":")[2]]
    environment = os.environ | {"PYTHONPATH": str(ROUTERS / package)}

    def has_every_server() -> bool:
        if process.poll() is not None:
            raise CannotFrontError(f"it exited with {process.returncode}: {log.read_text()[-500:]}")
        with suppress(OSError), urllib.request.urlopen(f"{url}/workers", timeout=5) as response:
            return sum(worker["is_healthy"] for worker in json.load(response)["workers"]) == len(urls)
        return False

    with log.open("w") as out, subprocess.Popen(command, env=environment, stdout=out, stderr=out) as process:
        try:
            try:
                eventually(has_every_server)
            except AssertionError:
                raise CannotFrontError(f"it never listed every server as healthy: {log.read_text()[-500:]}") from None
            yield url, None
        finally:
            process.kill()


def version_of(package: str) -> str:
    return next((each.version for each in distributions(name=package, path=[str(ROUTERS / package)])), "")


async def ask_once(url: str, key: str | None, messages: tuple[Message, ...]) -> None:
    async with open_endpoint(url, key) as endpoint:
        reply, _ = await endpoint.ask(Request(messages, 2), Dialect("model"))
    if reply.failure:
        raise CannotFrontError(f"{reply.failure.kind}: {reply.failure.message}")


async def warm(servers: list[LlamaServer], system: Message) -> None:
    """A server in use has the system prompt in each slot. In so short a run, computing it would decide the p90."""
    urls = [server.url for server in servers for _ in json.loads(server.get("/slots"))]
    await asyncio.gather(*(ask_once(url, None, (system, Message("user", "Hello"))) for url in urls))


async def send(url: str, key: str | None, schedule: Schedule, with_header: bool) -> list[Outcome]:
    """As `stoker bench` does, but keeping each request's times, so that rounds can be pooled."""
    async with open_endpoint(url, key) as endpoint:
        run = OpenLoop(endpoint, Dialect("model", temperature=0, affinity=with_header), schedule)
        await run.run()
    return run.outcomes


def run_round(entrant: Entrant, model: Path, servers: int, flags: str, schedule: Callable[[], Schedule]) -> None:
    system = next(iter(schedule().arrivals)).request.messages[0]
    with ExitStack() as stack:
        running = [stack.enter_context(LlamaServer(model, "--alias", "model", *flags.split())) for _ in range(servers)]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, key = stack.enter_context(entrant.front([server.url for server in running], folder))
        asyncio.run(ask_once(url, key, (Message("user", "Hello"),)))
        asyncio.run(warm(running, system))
        before = [server.metric("tokens_predicted_total") for server in running]
        entrant.rounds.append(asyncio.run(send(url, key, schedule(), entrant.sends_header)))
        made = [server.metric("tokens_predicted_total") - count for server, count in zip(running, before, strict=True)]
        entrant.busiest_shares.append(max(made) / (sum(made) or 1))


def figures(outcomes: list[Outcome]) -> Summary:
    whole = Phase("all", 0.0, 1 + max(outcome.at_s for outcome in outcomes))
    return summarize(outcomes, whole, Goals(float("inf"), float("inf")))


def print_table(entrants: list[Entrant]) -> None:
    print("\nOver all rounds' requests together; then each round's own, as their median and range.\n")
    print("| Router | Requests | Failed | TTFT p50, ms | p90 | Cached | p50 by round | p90 | Cached, % | Busiest, % |")
    print("|---" * 10 + "|")
    for entrant in entrants:
        pooled, rounds = entrant.pooled, [figures(outcomes) for outcomes in entrant.rounds]
        cells = [
            entrant.name,
            pooled.requests,
            pooled.requests - pooled.completed,
            f"{pooled.ttft_ms.p50 or 0:.0f}",
            f"{pooled.ttft_ms.p90 or 0:.0f}",
            f"{pooled.cached_share or 0:.1%}",
            spread([each.ttft_ms.p50 or 0 for each in rounds]),
            spread([each.ttft_ms.p90 or 0 for each in rounds]),
            spread([100 * (each.cached_share or 0) for each in rounds]),
            spread([100 * share for share in entrant.busiest_shares]),
        ]
        print("|", *(f"{cell} |" for cell in cells))


def meets_marks(entrants: list[Entrant]) -> bool:
    results = {entrant.name: entrant.pooled for entrant in entrants}
    if any(name not in results or results[name].errors for name in (*OURS, ROUND_ROBIN)):
        print("MISSED: a request through Stoker failed")
        return False
    rivals = {name: each.ttft_ms.p90 for name, each in results.items() if name not in OURS and each.ttft_ms.p90}
    verdicts = []
    for ours in OURS:
        for rival, p90_ms in rivals.items():
            ratio = (results[ours].ttft_ms.p90 or 0) / p90_ms
            verdicts.append(ratio < 1 if rival == ROUND_ROBIN else ratio <= 1)
            print(f"{'met' if verdicts[-1] else 'MISSED'}: the p90 of {ours} is {ratio:.2f} of that of {rival}")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=3)
    parser.add_argument("--server-flags", default=SERVER_FLAGS, help="for each llama-server")
    parser.add_argument("--layers", type=int, default=3, help="of the model's 30; all would saturate 2 cores")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--duration", type=float, default=55.0, help="seconds of arrivals, for an entrant in a round")
    parser.add_argument("--rate", type=float, default=1.5, help="requests a second")
    # conda-forge's build takes longer for under 64 new tokens than for 200, so at a scale of 1 a hit can cost more.
    parser.add_argument("--input-scale", type=float, default=3.0, help="multiplies the prompts' lengths")
    parser.add_argument("--output-scale", type=float, default=0.25, help="short answers keep 2 cores unsaturated")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    entrants = [
        Entrant(OURS[0], partial(stoker, "cache")),
        Entrant(ROUND_ROBIN, partial(stoker, "round_robin")),
        Entrant(OURS[1], partial(stoker, "cache"), sends_header=True),
        *(Entrant(f"{package} {version_of(package)}".strip(), partial(peer, package)) for package in PEERS),
    ]
    checkpoint = Path(snapshot_download(SMALL_MODEL, allow_patterns=["config.json", "tokenizer*", "model.safetensors"]))
    scale = Scale(options.input_scale, options.output_scale)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_gguf(checkpoint, "F32", Path(scratch) / "model.gguf", with_text=True, first_layers=options.layers)
        for number in range(options.rounds):
            seed, first = options.seed + number, 2 * number % len(entrants)
            schedule = partial(poisson_schedule, Profile.AGENT, options.rate, options.duration, seed, scale)
            for entrant in (each for each in entrants[first:] + entrants[:first] if not each.problem):
                try:
                    run_round(entrant, model, options.servers, options.server_flags, schedule)
                except CannotFrontError as error:
                    entrant.problem = str(error)
                    print(f"{entrant.name} cannot front the servers: {error}", flush=True)
                else:
                    last = figures(entrant.rounds[-1])
                    print(f"round {number + 1}, {entrant.name}: p90 {last.ttft_ms.p90} ms", *last.errors, flush=True)
    ran = [entrant for entrant in entrants if not entrant.problem]
    print_table(ran)
    sys.exit(not meets_marks(ran))


if __name__ == "__main__":
    main()
