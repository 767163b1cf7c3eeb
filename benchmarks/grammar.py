"""Decode speed with and without a grammar, through one worker's service and a real model.

Every request is made twice with the same seed, once held to a JSON Schema and once free, in alternating order. Both run
for the same number of steps: the schema is a list too long to finish. Prompts and compilation are not timed.
"""

import argparse
import asyncio
import gc
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from live_fleet import spread
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.garbage import collect_seldom
from stoker_core.grammar.compiler import Compiler
from stoker_core.grammar.schema import json_rule
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Duty, FromWorker, Outputs, Refused, Role, Sampling, Submit
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Overlapped
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_engine.executor import OverlappedExecutor, ThreadedExecutor
from stoker_engine.startup import start_engine
from stoker_gateway.backend import Chat
from stoker_gateway.text.codec import TextCodec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 0.10
QUESTION = "List many people as JSON, each with a name, an age, an email address, a role and some skills."
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "email": {"type": "string", "format": "email"},
    "role": {"enum": ["engineer", "manager", "designer"]},
    "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}


class Bench:
    def __init__(self, service: WorkerService, codec: TextCodec) -> None:
        self._service, self._stops = service, codec.eos_token_ids
        self._prompt = codec.encode(Chat([{"role": "user", "content": QUESTION}]))
        self._heard = asyncio.Queue[tuple[float, FromWorker]]()
        service.connect(self._hear)

    async def tokens_per_s(self, streams: int, steps: int, seed: int, grammar: str) -> float:
        """Over the steps in which every stream decodes."""
        stops = self._stops if grammar else frozenset()
        for index in range(streams):
            sampling = Sampling(0.7, seed=seed * streams + index)
            request = Submit(str(index), self._prompt, len(self._prompt), steps, sampling, stops, grammar=grammar)
            self._service.receive(self._hear, request)
        full_steps_s, unfinished = [], streams
        while unfinished:
            at_s, message = await self._heard.get()
            if isinstance(message, Refused):
                sys.exit(message.message)
            if isinstance(message, Outputs):
                unfinished -= sum(output.finish is not None for output in message.outputs)
                full_steps_s += [at_s] * (len(message.outputs) == streams)
        return streams * (len(full_steps_s) - 1) / (full_steps_s[-1] - full_steps_s[0])

    def _hear(self, message: FromWorker) -> None:
        self._heard.put_nowait((time.perf_counter(), message))


async def compare(bench: Bench, streams: int, steps: int, rounds: int) -> float:
    grammar = f"start: {json_rule(SCHEMA)}"
    await bench.tokens_per_s(streams, 24, 0, grammar)  # captures the graph
    rates: dict[str, list[float]] = {"": [], grammar: []}
    for seed in range(rounds):
        for each in sorted(rates, reverse=bool(seed % 2)):
            rates[each].append(await bench.tokens_per_s(streams, steps, seed, each))
    costs = [100 * (1 - guided / free) for free, guided in zip(*rates.values(), strict=True)]
    print(f"{streams:3} streams: {spread(rates[''])} free, {spread(rates[grammar])} guided; costs {spread(costs, 1)}%")
    return statistics.median(costs) / 100


async def run(options: argparse.Namespace) -> bool:
    spec = WorkerSpec("bench", "model", options.model, Role.MIXED, "127.0.0.1", threads=options.threads)
    checkpoint, thread = open_checkpoint(options.model), ThreadPoolExecutor(1)
    engine = thread.submit(start_engine, spec, checkpoint, lambda _: None).result()
    overlaps, files = engine.hardware.device.type == "cuda", checkpoint.text_files.files
    config = ServiceConfig(
        spec.id, spec.model, checkpoint.version, engine.kv_format, engine.kv_blocks, engine.limits, (spec.host, 0),
        cadence=Overlapped() if overlaps else ONE_AT_A_TIME, compiler=Compiler(files, engine.limits.vocab_size),
    )  # fmt: skip
    executor = (OverlappedExecutor if overlaps else ThreadedExecutor)(engine.runner, thread)
    service = WorkerService(config, Duty(spec.role), executor, source=None)
    bench = Bench(service, TextCodec(files))
    gc.freeze()
    print(f"{options.model} on {engine.hardware.name}; tokens a second: median (range) of {options.rounds} rounds")
    async with asyncio.TaskGroup() as tasks:
        stepping = tasks.create_task(service.run())
        costs = [await compare(bench, streams, options.steps, options.rounds) for streams in options.streams]
        stepping.cancel()
    return max(costs) < LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, nargs="+", choices=range(1, 33), default=[1, 16], metavar="1..32")
    parser.add_argument("--steps", type=int, choices=range(32, 513), default=96, metavar="32..512")
    parser.add_argument("--rounds", type=int, choices=range(1, 51), default=15, metavar="1..50")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    collect_seldom()  # as a worker does
    met = asyncio.run(run(options))
    print(f"a grammar costs {'under' if met else 'over'} {LIMIT:.0%} of decode speed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
