"""The `Executor` of a worker with several ranks."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NoReturn

from msgspec.structs import replace

from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.plan import Plan, StepResult
from stoker_core.tiers.tier import Pieces
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.ranks.culprit import culprit
from stoker_engine.ranks.group import Follower, RankGroup, next_message
from stoker_engine.ranks.messages import Done, Pulse, Wish, framed
from stoker_engine.ranks.proposer import SamplingRankProposer
from stoker_engine.ranks.whole_blocks import WholeBlocks
from stoker_engine.startup import Engine


class GroupExecutor(ThreadedExecutor):
    """A step has ended once every rank has finished it, and no rank starts one before its stage has finished the last.

    So a rank that leaves out a collective cannot make up for it with one of the next step, and never yields a token.
    """

    def __init__(self, engine: Engine, step_thread: ThreadPoolExecutor, group: RankGroup) -> None:
        super().__init__(engine.runner, step_thread)
        self._group, self._layout = group, engine.footprint.layout
        parts = [rank.kv for rank in engine.footprint.ranks]
        lines = {each.rank: each.lines["copies"] for each in group.followers}
        self._whole = WholeBlocks(engine.kv_format, parts, engine.runner.store, lines)
        # No more plans than stages are in flight, which bounds each of these.
        self._unsent = {each.rank: asyncio.Queue[bytes]() for each in group.followers}
        self._awaited = {each.rank: deque[asyncio.Future[Done]]() for each in group.followers}
        self._turns = [asyncio.Lock() if self._layout.tp > 1 else nullcontext() for _ in range(self._layout.pp)]
        self._mask_thread, self._in_order = ThreadPoolExecutor(1, "masks"), asyncio.Lock()
        self._last_step: asyncio.Future[None] | None = None
        self._steps_given = [engine.runner.pulse.steps] * self._layout.pp
        self._loop, self._awaits_drafts = asyncio.get_running_loop(), False
        draft = engine.footprint.ranks[0].setup.draft
        self.proposer = SamplingRankProposer(draft, self._ask_for_drafts) if draft else None

    @property
    def progress(self) -> int:
        return sum(pulse.progress for pulse in self._pulses())

    @property
    def culprit(self) -> str | None:
        found = culprit(self._layout, self._pulses(), self._group.silent, self._steps_given)
        if not found and self._awaits_drafts:
            return f"rank {self._layout.sampling_rank} is behind: it stands in the middle of a draft"
        return found

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for follower in self._group.followers:
                tasks.create_task(self._send_plans(follower))
                tasks.create_task(self._collect_results(follower))

    async def execute(self, plan: Plan) -> StepResult:
        earlier, this = self._last_step, asyncio.get_running_loop().create_future()
        self._last_step = this
        async with self._in_order:
            if plan.drafting:  # here, so that every rank gets the same drafts
                if self.proposer:
                    self.proposer.begin(plan)
                await asyncio.wrap_future(self._mask_thread.submit(plan.drafting.fill, plan))
                plan = replace(plan, drafting=None)
            sent, stages = replace(plan, guidance=None), self._layout.pp
            messages = [framed(_without_pixels(sent))] * stages
            if plan.guidance and stages > 1:  # the sampler is in another process; the other plans keep the stages busy
                masks = await asyncio.wrap_future(self._mask_thread.submit(plan.guidance.masks))
                plan, messages[-1] = sent, framed(replace(_without_pixels(sent), masks=masks))
        results = await asyncio.gather(
            *(self._on_stage(stage, plan, each, earlier) for stage, each in enumerate(messages))
        )
        if earlier:
            await earlier
        this.set_result(None)
        return results[-1]

    async def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        async with self._group.blaming():
            await self.copy(lambda: self._whole.read_blocks(blocks, into))

    async def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        async with self._group.blaming():
            await self.copy(lambda: self._whole.write_blocks(blocks, data))

    async def _on_stage(
        self, stage: int, plan: Plan, message: bytes, earlier: asyncio.Future[None] | None
    ) -> StepResult:
        """The result of the stage's first rank."""
        ranks = range(stage * self._layout.tp, (stage + 1) * self._layout.tp)
        if self.proposer and 0 < stage == self._layout.pp - 1:
            await self._let_drafts_pass(earlier)
        async with self._turns[stage], self._group.blaming():
            self._steps_given[stage] += 1
            answers = [self._give(rank, message) for rank in ranks if rank]
            results = [await super().execute(plan)] if stage == 0 else []
            return [*results, *[(await answer).result for answer in answers]][0]

    async def _let_drafts_pass(self, earlier: asyncio.Future[None] | None) -> None:
        """The streams of the step before are planned as it ends. Behind this step, their drafts would idle stage 0."""
        if earlier:
            await earlier
        async with self._in_order:
            pass

    def _ask_for_drafts(self, wishes: list[Wish]) -> list[list[int]]:
        """It blocks, so it is not for the event loop."""
        self._awaits_drafts = True
        try:
            if self._layout.sampling_rank == 0:
                return self._step_thread.submit(self._runner.propose, wishes).result()
            return asyncio.run_coroutine_threadsafe(self._ask_follower(wishes), self._loop).result()
        finally:
            self._awaits_drafts = False

    async def _ask_follower(self, wishes: list[Wish]) -> list[list[int]]:
        return (await self._give(self._layout.sampling_rank, framed(wishes))).drafts

    def _give(self, rank: int, message: bytes) -> asyncio.Future[Done]:
        self._awaited[rank].append(answer := asyncio.get_running_loop().create_future())
        self._unsent[rank].put_nowait(message)
        return answer

    def _pulses(self) -> list[Pulse]:
        return [self._runner.pulse, *(each.beat.pulse or Pulse() for each in self._group.followers)]

    async def _send_plans(self, follower: Follower) -> NoReturn:
        async with self._group.blaming():
            while True:
                message = await self._unsent[follower.rank].get()
                await asyncio.get_running_loop().sock_sendall(follower.lines["steps"], message)

    async def _collect_results(self, follower: Follower) -> NoReturn:
        async with self._group.blaming():
            while True:
                done = await next_message(follower.lines["steps"], Done)
                if done.proposer_failure:
                    self._runner.fuse.failure = f"{done.proposer_failure} (rank {follower.rank})"
                if not (answer := self._awaited[follower.rank].popleft()).cancelled():
                    answer.set_result(done)


def _without_pixels(plan: Plan) -> Plan:
    """Only rank 0 has the vision tower."""
    if not any(work.images for work in plan.work):
        return plan
    bare = [replace(work, images=tuple(replace(image, packed=b"") for image in work.images)) for work in plan.work]
    return replace(plan, work=bare)
