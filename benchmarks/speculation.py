"""Decode speed with speculation on and off, through a worker's service and a real model.

Two engines are loaded, one with no proposer. Each prompt goes to both, greedily. They take short turns, since a shared
host's speed drifts. Steps with a prompt are not timed, nor those that capture a graph, which a worker does once for
each size. The prediction is tokens per step times what a plain step costs over what the mean speculating step should:
the proposer's own time, and the target's time for as many rows, which is timed apart on the engine with no proposer.
"""

import argparse
import asyncio
import dataclasses
import gc
import os
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice
from unittest import mock

from msgspec.structs import replace

from speculation_cases import Case, Question, cases
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.garbage import collect_seldom
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Duty, FromWorker, Outputs, Refused, Role, Sampling, Submit
from stoker_core.scheduling.plan import Joined, Plan, StepResult, Work
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS, NGRAM
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.forward import PLAIN_RUNS
from stoker_engine.startup import start_engine
from stoker_engine.worker import speculation_of
from stoker_gateway.backend import BareText, Chat
from stoker_gateway.text.codec import TextCodec
from stoker_kernels.cpu.graphs import CpuGraphs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_CASES = ["copying", "prose", "8 streams", "32 streams"]  # the default model calls no tool
GREEDY = Sampling(temperature=0)
TURN, TURN_S = asyncio.Lock(), 0.2
CAPTURES = mock.patch.object(CpuGraphs, "capture", autospec=True, side_effect=CpuGraphs.capture).start()


@dataclass
class Tally:
    """Of the steps with no prompt."""

    seconds: float = 0.0
    stream_steps: int = 0
    proposing_s: float = 0.0
    token_ids: list[int] = field(default_factory=list)  # that were written
    shapes: Counter[tuple[int, int]] = field(default_factory=Counter)  # of steps with one stream: context, rows


class Worker(ThreadedExecutor):
    def __init__(self, spec: WorkerSpec) -> None:
        checkpoint, thread = open_checkpoint(spec.source), ThreadPoolExecutor(1)
        self.engine = engine = thread.submit(start_engine, spec, checkpoint, lambda _: None).result()
        super().__init__(engine.runner, thread)
        config = ServiceConfig(
            spec.id, spec.model, checkpoint.version, engine.kv_format, engine.kv_blocks, engine.limits, (spec.host, 0),
            speculation=speculation_of(spec, engine),
        )  # fmt: skip
        self.service = WorkerService(config, Duty(spec.role), self, source=None)
        self.codec, self.tally = TextCodec(checkpoint.text_files.files), Tally()
        self._heard, self._ended_s, self._turn_ends_s = asyncio.Queue[FromWorker](), 0.0, 0.0
        self.service.connect(self._heard.put_nowait)

    async def execute(self, plan: Plan) -> StepResult:
        if time.perf_counter() > self._turn_ends_s:
            waited_from_s = time.perf_counter()
            TURN.release()
            await self._take_turn()
            self._ended_s += time.perf_counter() - waited_from_s
        captures = CAPTURES.call_count
        result = await super().execute(plan)
        began_s, self._ended_s, tally = self._ended_s, time.perf_counter(), self.tally
        decodes = not plan.joined and all(len(work.token_ids) - work.drafted == 1 for work in plan.work)
        if decodes and CAPTURES.call_count == captures:
            tally.seconds += self._ended_s - began_s
            tally.token_ids += [token_id for each in result.values() for token_id in self._until_stop(each.token_ids)]
            tally.stream_steps += len(result)
            tally.proposing_s += getattr(plan.drafting, "proposing_s", 0.0)
            tally.shapes.update((work.start, len(work.token_ids)) for work in plan.work if len(plan.work) == 1)
        return result

    async def _take_turn(self) -> None:
        await TURN.acquire()
        self._turn_ends_s = time.perf_counter() + TURN_S

    def _until_stop(self, token_ids: list[int]) -> list[int]:
        stops = [index for index, token_id in enumerate(token_ids) if token_id in self.codec.eos_token_ids]
        return token_ids[: stops[0] + 1] if stops else token_ids

    async def answers(self, batch: list[Question], max_tokens: int) -> dict[str, list[int]]:
        await self._take_turn()
        for index, question in enumerate(batch):
            prompt = self.codec.encode(Chat([{"role": "user", "content": question.text}], tools=question.tools))
            prompt += self.codec.encode(BareText(question.opening)) if question.opening else []
            request = Submit(str(index), prompt, len(prompt), max_tokens, GREEDY, self.codec.eos_token_ids)
            self.service.receive(self._heard.put_nowait, request)
        answers, unfinished = dict[str, list[int]](), len(batch)
        while unfinished:
            if isinstance(message := await self._heard.get(), Refused):
                sys.exit(message.message)
            for output in message.outputs if isinstance(message, Outputs) else ():
                answers.setdefault(output.request_id, []).extend(output.token_ids)
                unfinished -= output.finish is not None
        TURN.release()
        return answers

    def relative_cost(self, tally: Tally) -> float:
        """The mean of its steps, in plain ones. It overwrites cached KV, so nothing may be served afterwards."""
        context = round(statistics.fmean(start for start, _ in tally.shapes.elements()))
        blocks = [list(range(self.engine.kv_format.blocks_for(context + 1 + MAX_DRAFT_TOKENS)))]
        written = cycle(tally.token_ids)  # real text, since the experts that a step reads depend on it

        def step_s(rows: int) -> float:
            token_ids, own_blocks = list(islice(written, rows)), blocks * len(self.engine.kv_format.layout)
            plan = Plan([Joined(0, GREEDY, [0], 1)], [Work(0, context, token_ids, own_blocks, True, drafted=rows - 1)])
            began_s = time.perf_counter()
            self._step_thread.submit(self.engine.runner.execute, plan).result()
            return time.perf_counter() - began_s

        @cache
        def cost(rows: int) -> float:
            for _ in range(PLAIN_RUNS + 1):  # until it has its graph
                step_s(rows)
            return statistics.median(step_s(rows) / step_s(1) for _ in range(3))

        return statistics.fmean(cost(rows) if rows > 1 else 1 for _, rows in tally.shapes.elements())


async def measure(case: Case, off: Worker, on: Worker, options: argparse.Namespace) -> tuple[Tally, Tally, str]:
    off.tally, on.tally, differing, obeyed = Tally(), Tally(), 0, []
    for batch in case.batches[: options.batches]:
        first, second = await asyncio.gather(off.answers(batch, options.tokens), on.answers(batch, options.tokens))
        differing += sum(first[name] != second[name] for name in first)
        if sign := batch[0].sign:
            obeyed.append(sign.encode() in b"".join(map(on.codec.token_bytes, first["0"])))
    remarks = f"; {sum(obeyed)} of {len(obeyed)} answers did as told" if obeyed else ""
    return off.tally, on.tally, f"; {differing} answers differ{remarks}"


def judge(case: Case, worker: Worker, off: Tally, on: Tally, remarks: str) -> bool:
    off_rate, on_rate = len(off.token_ids) / off.seconds, len(on.token_ids) / on.seconds
    per_step = len(on.token_ids) / on.stream_steps
    gain, line = on_rate / off_rate, f"{case.name:10} {off_rate:6.1f} off {on_rate:6.1f} on"
    line += f"  {gain:.2f}x (target {case.target})  {per_step:.2f} tokens a step"
    if on.shapes.total() == on.stream_steps:
        predicted = per_step / (worker.relative_cost(on) + on.proposing_s / on.stream_steps * off_rate)
        line += f"  {gain / predicted:.0%} of the predicted {predicted:.2f}x"
    print(line + remarks)
    return gain >= case.target


async def run(options: argparse.Namespace) -> bool:
    spec = WorkerSpec("bench", "model", options.model, Role.MIXED, "127.0.0.1", threads=options.threads)
    spec = replace(spec, kv_device_bytes=options.kv_mib * 2**20)
    order = AUTO if options.length is None else options.length
    off, on = Worker(spec), Worker(replace(spec, speculate=options.speculate, speculate_tokens=order))
    gc.freeze()
    print(f"{options.model} with {options.speculate}, length {order}, on {on.engine.hardware.name}; tokens a second")
    chosen = [case for case in cases() if case.name in options.cases]
    chosen = [dataclasses.replace(case, target=options.mark or case.target) for case in chosen]
    async with asyncio.TaskGroup() as tasks:
        stepping = [tasks.create_task(each.service.run()) for each in (off, on)]
        for each in (off, on):
            await each.answers([Question("Count to twenty.")], 16)  # captures the graph
        figures = [await measure(case, off, on, options) for case in chosen]
        for task in stepping:
            task.cancel()
    met = [judge(case, off, *own) for case, own in zip(chosen, figures, strict=True)]
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores, with {options.threads} threads")
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--speculate", default=NGRAM, help="ngram, a draft model or an EAGLE-3 head")
    parser.add_argument("--length", type=int, choices=range(MAX_DRAFT_TOKENS + 1), metavar="0..15", help="else auto")
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in cases()], default=USUAL_CASES)
    parser.add_argument("--tokens", type=int, choices=range(16, 513), default=128, metavar="16..512")
    parser.add_argument("--batches", type=int, choices=range(1, 25), metavar="1..24", help="of each case; else all")
    parser.add_argument("--mark", type=float, help="the least gain in every case; else each one's own, for ngram")
    parser.add_argument("--kv-mib", type=int, default=512, help="for each of the two engines")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    collect_seldom()  # as a worker does
    met = asyncio.run(run(options))
    print("every target is met" if met else "a target is missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
