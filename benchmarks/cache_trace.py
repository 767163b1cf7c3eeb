"""SIMULATED: a Mooncake trace at full size over 8 mixed workers, routed by cost and round-robin.

The gateway's dispatcher, router and index and the workers' schedulers, tiers and pulls are the real ones. A step, a
tier's read and the wire are sleeps in virtual time. Each worker is a 70B model on four H100s.
"""

import argparse
import asyncio
import statistics
import sys
from array import array
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from stoker_agent.simulation import costs
from stoker_agent.simulation.fabric import Fabric, Port, SimulatedLane
from stoker_agent.simulation.tiers import simulated_tiers
from stoker_console.load.prefix_reuse import ceiling_share
from stoker_console.load.trace_file import HASH_BLOCK_TOKENS, TraceRequest, read_trace
from stoker_core.cache_report import TierBudget, TierName
from stoker_core.cost import StepShape
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.protocol import Duty, Offer, Role, Sampling
from stoker_core.scheduling.limits import Limits
from stoker_core.scheduling.plan import Sampled
from stoker_core.serving.peers import PeerSource
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.routing.policies import POLICIES
from support.virtual_time import run_in_virtual_time

WORKERS = 8
DEVICE_TOKENS, HOST_TOKENS, DISK_TOKENS = 1_000_000, 1_250_000, 5_000_000  # each worker's: 50M in all lower tiers
KV = KvFormat("trace", "float16", 256, (CacheGroup("full", 1, 1, 1),))  # its bytes only stand in for the model's
MODEL_KV = KvFormat("trace", "float16", 256, (CacheGroup("full", *costs.KV_SHAPE),))
TOKEN_BYTES = MODEL_KV.block_bytes // MODEL_KV.block_size
SLOWDOWN = 1 / 4  # four GPUs, each with its own link
CHUNK_BYTES = 8 * KV.block_bytes
LIMITS = Limits(2**31, 2**18, 256, dict.fromkeys(Role, 2048))
OUTPUT_STRIDE = 4  # a simulated output token stands for so many, and takes as long as they would


class SleepingExecutor:
    progress = 0

    def __init__(self) -> None:
        self._cost = costs.cost_model(costs.GPU_TYPES["h100"], SLOWDOWN)

    async def execute(self, plan):
        shape = StepShape.of(plan)
        streams_s = self._cost.step_s(StepShape(0, 0, shape.streams, shape.stream_context_tokens))
        await asyncio.sleep(self._cost.step_s(shape) + (OUTPUT_STRIDE - 1) * streams_s * bool(shape.streams))
        self.progress += 1
        return {work.slot: Sampled([0]) for work in plan.work if work.samples}

    async def read_blocks(self, blocks, into) -> None:
        """No test of content is made here, so there is nothing to copy."""

    write_blocks = read_blocks


def start_worker(index: int, fabric: Fabric, dispatcher: Dispatcher, held: ExitStack) -> WorkerService:
    blocks, scale = DEVICE_TOKENS // KV.block_size, MODEL_KV.block_bytes // KV.block_bytes
    config = ServiceConfig(f"worker-{index}", "model", "trace", KV, blocks, LIMITS, ("sim", index), CHUNK_BYTES)
    port = Port(CHUNK_BYTES, MODEL_KV.block_bytes, lambda _: False)
    wire = PeerSource(lambda: SimulatedLane(fabric, port))
    lower = simulated_tiers(KV.block_bytes, scale, blocks, SLOWDOWN)
    service = WorkerService(config, Duty(Role.MIXED), SleepingExecutor(), wire, lower)
    service.tiers.set_budget(TierBudget(HOST_TOKENS * TOKEN_BYTES, DISK_TOKENS * TOKEN_BYTES))
    held.enter_context(fabric.holding(config.kv_address, port, service))
    soon, links = asyncio.get_running_loop().call_soon, []

    def at_gateway(message) -> None:
        if isinstance(message, Offer):
            links.append(dispatcher.join(message, lambda each: soon(service.receive, at_gateway, each))[1])
        else:
            links[0].receive(message)

    service.connect(at_gateway)
    return service


def prompt_of(request: TraceRequest) -> list[int]:
    prompt: list[int] = []
    for hash_id in request.hash_ids:
        prompt += [hash_id + 1] * HASH_BLOCK_TOKENS
    return prompt[: request.prompt_tokens]


async def replay(trace: list[TraceRequest], policy: str) -> dict:
    now_s, dispatcher = asyncio.get_running_loop().time, Dispatcher(600, 100_000, POLICIES[policy])
    requests, ttfts_s, misses = Counter(), array("d"), Counter()

    async def send(number: int, request: TraceRequest) -> None:
        began_s, outputs = now_s(), max(1, request.output_tokens // OUTPUT_STRIDE)
        async for tokens in dispatcher.run(Job(str(number), "model", "trace", prompt_of(request), outputs, Sampling())):
            if record := tokens.placement.record:
                ttfts_s.append(now_s() - began_s)
                requests[record.chosen.worker] += 1
                misses.update({cause: getattr(record.misses, cause) for cause in record.misses.__struct_fields__})

    with ExitStack() as held:
        fabric = Fabric(SLOWDOWN)
        services = [start_worker(index, fabric, dispatcher, held) for index in range(WORKERS)]
        running = [asyncio.create_task(service.run()) for service in services]
        async with asyncio.TaskGroup() as tasks:
            for number, request in enumerate(trace):
                await asyncio.sleep(request.at_s + 1 - now_s())
                tasks.create_task(send(number, request))
        reports = [service.report() for service in services]
        for task in running:
            task.cancel()
    prompt_tokens = sum(report.kv.prompt_tokens for report in reports)
    hits = {name.value: sum(report.kv.tiers[name].hit_tokens for report in reports) for name in list(TierName)[:3]}
    hits["peers"] = sum(report.kv.peers.hit_tokens for report in reports)
    loads = {
        "requests": list(requests.values()),
        "prompt tokens": [report.kv.prompt_tokens for report in reports],
        "computed tokens": [report.prefilled_tokens + report.generated_tokens for report in reports],
    }
    return {
        "hit_rate": sum(hits.values()) / prompt_tokens,
        "hits": {source: tokens / prompt_tokens for source, tokens in hits.items()},
        "misses": {cause: tokens / prompt_tokens for cause, tokens in misses.items()},
        "busiest": {name: max(load) / statistics.mean(load) for name, load in loads.items()},
        "peer_bytes": sum(report.kv.peers.read_bytes // KV.block_bytes for report in reports) * MODEL_KV.block_bytes,
        "ttft_s": (statistics.median(ttfts_s), statistics.quantiles(ttfts_s, n=100)[98]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="such as Mooncake's conversation_trace.jsonl")
    parser.add_argument("--policies", nargs="+", choices=list(POLICIES), default=list(POLICIES))
    arguments = parser.parse_args()
    trace = read_trace(arguments.trace)
    most, results = ceiling_share(trace), {}
    print(f"SIMULATED: {len(trace):,} requests, whose ceiling is {most:.1%}", flush=True)
    for policy in arguments.policies:
        result = results[policy] = run_in_virtual_time(replay(trace, policy))
        print(f"{policy}: hit rate {result['hit_rate']:.2%}, {result['hit_rate'] / most:.1%} of the ceiling")
        for part in ("hits", "misses"):
            print(f"  {part}:", ", ".join(f"{name} {share:.2%}" for name, share in result[part].items()))
        print("  busiest over the mean:", ", ".join(f"{name} {x:.3f}" for name, x in result["busiest"].items()))
        print(f"  from peers: {result['peer_bytes'] / 1e9:,.0f} GB")
        print("  TTFT p50 {:.2f} s, p99 {:.2f} s".format(*result["ttft_s"]), flush=True)
    if len(results) == len(POLICIES):
        ours, peer_share = results["cache"], results["cache"]["peer_bytes"] / results["round_robin"]["peer_bytes"]
        print(f"bytes from peers, over round-robin's: {peer_share:.3f}")
        sys.exit(ours["hit_rate"] < 0.95 * most or max(ours["busiest"].values()) > 1.25 or peer_share > 0.5)


if __name__ == "__main__":
    main()
