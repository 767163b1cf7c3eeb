"""How the time to route a request and the index's memory grow with the workers and the blocks that they hold.

Each prompt has 12,000 tokens. Every worker holds its first 512, and one holds its first 8,000. The time includes
hashing the prompt.
"""

import random
import statistics
import sys
import time
import tracemalloc
from array import array

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.protocol import KEY_BYTES, PROTOCOL_VERSION, CacheChanges, Offer, Role
from stoker_gateway.routing.index import PromptKeys
from stoker_gateway.routing.load import Demand, WorkerLoad
from stoker_gateway.routing.router import Router

KV = KvFormat("weights", "bfloat16", 16, (CacheGroup("full", 80, 8, 128),))
SHARED_TOKENS, HELD_TOKENS, PROMPT_TOKENS = 512, 8000, 12_000
PROMPTS = 40
EVERY_TIER = bytes([7])


def measure(workers: int, blocks: int) -> tuple[float, int]:
    """The median seconds to route, and the bytes of the index."""
    chance, router = random.Random(0), Router(lambda: 0.0)
    shared = chance.choices(range(100_000), k=SHARED_TOKENS)
    prompts = [shared + chance.choices(range(100_000), k=PROMPT_TOKENS - SHARED_TOKENS) for _ in range(PROMPTS)]
    tracemalloc.start()
    for number in range(workers):
        offer = Offer(
            PROTOCOL_VERSION, f"worker-{number}", "model", "v", Role.MIXED, KV, 100_000, 2**17, 2**20, 256, 2048
        )
        held = [[*shared, 0], *(prompt[:HELD_TOKENS] for prompt in prompts[number::workers])]
        keys = array("q", dict.fromkeys(key for tokens in held for key in PromptKeys(tokens).under(KV))).tobytes()
        keys += chance.randbytes(blocks // workers * KEY_BYTES - len(keys))
        router.workers.append(WorkerLoad(offer))
        router.workers[-1].index.apply(CacheChanges(0, keys, EVERY_TIER * (len(keys) // KEY_BYTES)))
    del keys, held
    index_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    seconds = []
    for number, prompt in list(enumerate(prompts)) * 10:
        started_s = time.perf_counter()
        route = router.route(Demand("model", "v", len(prompt), 100, PromptKeys(prompt)))
        seconds.append(time.perf_counter() - started_s)
        assert route and route.prefill is router.workers[number % workers]
        route.release()
    return statistics.median(seconds), index_bytes


def main() -> None:
    print("| Workers | Blocks | To route | Ratio | Index | Ratio | A block |\n" + "|---" * 7 + "|")
    first_s, first_bytes = None, None
    for workers, blocks in ((8, 500_000), (80, 500_000), (8, 5_000_000), (80, 5_000_000)):
        route_s, index_bytes = measure(workers, blocks)
        first_s, first_bytes = first_s or route_s, first_bytes or index_bytes
        times = f"{route_s * 1000:.2f} ms | {route_s / first_s:.2f}"
        memory = f"{index_bytes / 1e6:.0f} MB | {index_bytes / first_bytes:.2f} | {index_bytes / blocks:.0f} B"
        print(f"| {workers} | {blocks:,} | {times} | {memory} |", flush=True)
    sys.exit(route_s > 10 * first_s or index_bytes > 10.1 * first_bytes)


if __name__ == "__main__":
    main()
