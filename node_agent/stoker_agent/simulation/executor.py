"""A model that sleeps where a GPU would compute.

Its KV is eight bytes a token: a hash of the version and of every token so far. The next token is drawn from that, so
a wrong hand-off or cache hit gives wrong text, as it would with a real model.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_agent.simulation.gpu import Gpu
from stoker_agent.simulation.language import Grammar, vocabulary
from stoker_core.cost import StepShape
from stoker_core.kv_format import DTYPE_BYTES, CacheGroup, KvFormat
from stoker_core.protocol import Logprobs, Sampling
from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.plan import Masks, Plan, Sampled, StepResult, Work, mask_key
from stoker_core.speculation.verify import keep_agreed
from stoker_core.tiers.tier import Pieces, each_block

_CELL_BYTES = 8
_LAYER_S = 0.5  # at most, so that the watchdog sees a long step move
_SHORTEST_ANSWER_TOKENS = 256
_SENTENCES_PER_ENDING = 4  # after that, on average
_UNLIKELY_LOGIT = 20  # how far below its usual choices the model rates every other token


def kv_format(version_id: str, dtype: str, block_size: int) -> KvFormat:
    return KvFormat(version_id, dtype, block_size, (CacheGroup("full", 1, 1, _CELL_BYTES // 2 // DTYPE_BYTES[dtype]),))


@dataclass
class _Slot:
    sampling: Sampling
    prompt_length: int
    stop_token_ids: frozenset[int]
    blocks: list[int] = field(default_factory=list)


class SimulatedExecutor:
    def __init__(
        self,
        kv: KvFormat,
        block_count: int,
        gpu: Gpu,
        step_s: Callable[[StepShape], float],
        hangs: Callable[[], bool],
    ) -> None:
        """`step_s` is asked before each step, and may raise to end the process."""
        self.progress = 0
        self._root = int(kv.weights, 16)
        self._block_size = kv.block_size
        self._block_bytes = kv.block_bytes
        self._memory = memoryview(bytearray(block_count * kv.block_bytes))
        self._cells = self._memory.cast("q")
        self._gpu = gpu
        self._step_s = step_s
        self._hangs = hangs
        self._grammar = Grammar()
        self._slots: dict[int, _Slot] = {}

    async def execute(self, plan: Plan) -> StepResult:
        if plan.drafting:
            plan.drafting.fill(plan)
        step_s = self._step_s(StepShape.of(plan))  # to which a stream with a draft is a short prompt
        layers = math.ceil(step_s / _LAYER_S)
        with self._gpu.working():
            for _ in range(layers):
                await asyncio.sleep(step_s / layers)
                while self._hangs():
                    await asyncio.sleep(_LAYER_S)
                self.progress += 1
        for joined in plan.joined:
            self._slots[joined.slot] = _Slot(joined.sampling, joined.prompt_length, joined.stop_token_ids)
        result, masks = {}, plan.guidance.masks() if plan.guidance else {}
        for work in plan.work:
            slot = self._slots[work.slot]
            if work.new_blocks:
                slot.blocks += work.new_blocks[0]
            if work.drafted:
                result[work.slot] = self._verify(slot, work, masks)
                continue
            cell = self._extend(slot.blocks, work)
            if work.samples:
                result[work.slot] = self._sample(slot, work, cell, masks.get(work.slot))
        return result

    async def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        for block, staged in zip(blocks[0], each_block(into, self._block_bytes), strict=True):
            staged[:] = self._block(block)

    async def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        for block, staged in zip(blocks[0], each_block(data, self._block_bytes), strict=True):
            self._block(block)[:] = staged

    def _block(self, block: int) -> memoryview:
        return self._memory[block * self._block_bytes : (block + 1) * self._block_bytes]

    def _extend(self, blocks: list[int], work: Work) -> int:
        """Python hashes integers alike in every process."""
        cells, size, last = self._cells, self._block_size, work.start - 1
        cell = cells[blocks[last // size] * size + last % size] if work.start else self._root
        for position, token_id in enumerate(work.token_ids, work.start):
            cell = cells[blocks[position // size] * size + position % size] = hash((cell, token_id))
        return cell

    def _verify(self, slot: _Slot, work: Work, masks: Masks) -> Sampled:
        draws = []
        for guesses, token_id in enumerate(work.token_ids):
            one = Work(work.slot, work.start + guesses, [token_id], None, samples=True)
            draws.append(
                self._sample(slot, one, self._extend(slot.blocks, one), masks.get(mask_key(one.slot, guesses)))
            )
        return keep_agreed(work, draws)

    def _sample(self, slot: _Slot, work: Work, cell: int, mask: bytes | None) -> Sampled:
        grammar, sampling, last_token = self._grammar, slot.sampling, work.token_ids[-1]
        draw = hash((cell, sampling.seed if sampling.temperature else 0)) >> 16
        choices = grammar.after(last_token)
        made_tokens = work.start + len(work.token_ids) - slot.prompt_length
        may_end = made_tokens >= max(_SHORTEST_ANSWER_TOKENS, sampling.min_tokens)
        if may_end and last_token == grammar.full_stop and not (draw >> 16) % _SENTENCES_PER_ENDING:
            choices = [grammar.end_of_turn]
        if mask or sampling.logit_bias or sampling.min_tokens:
            choices = self._steer(slot, choices, made_tokens, mask, closes=last_token == grammar.full_stop)
        first = draw % len(choices)
        if sampling.logprobs is None:
            return Sampled([choices[first]])
        logprob = -math.log(len(choices))
        top = [(token_id, logprob) for token_id in (choices[first:] + choices[:first])[: sampling.logprobs]]
        return Sampled([choices[first]], [Logprobs(logprob, top)])

    def _steer(self, slot: _Slot, usual: list[int], made_tokens: int, mask: bytes | None, *, closes: bool) -> list[int]:
        """The first kind of token of which any is allowed. A string ends with its sentence, and so does the answer."""
        grammar, bias, stops = self._grammar, dict(slot.sampling.logit_bias), slot.stop_token_ids
        held = stops if made_tokens < slot.sampling.min_tokens else ()

        def allows(token_id: int) -> bool:
            if mask is None:
                return token_id not in held
            return 0 <= token_id < 8 * len(mask) and bool(mask[token_id >> 3] >> (token_id & 7) & 1)

        forced = [token_id for token_id, value in bias.items() if value >= _UNLIKELY_LOGIT]
        endings = [sorted(stops), grammar.closers] if mask else []
        kinds = [forced, *(endings if closes else ()), usual, *endings, grammar.marks, grammar.bytes]
        for kind in kinds:
            if allowed := [each for each in kind if allows(each) and bias.get(each, 0) > -_UNLIKELY_LOGIT]:
                break
        else:
            allowed = list(filter(allows, range(len(vocabulary()))))
        best = max(bias.get(each, 0) for each in allowed)
        return [each for each in allowed if bias.get(each, 0) == best]
