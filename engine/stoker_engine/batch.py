"""Turns a plan into the flat tensors that a forward pass takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker_core.checkpoint.architecture import Latent
from stoker_core.kv_format import KvFormat
from stoker_core.parallel.kv_parts import KvPart
from stoker_core.parallel.overhead import ABSORBED_ROWS
from stoker_core.scheduling.plan import Plan, Work
from stoker_kernels.interface import AttentionBatch

Integers = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True)
class LongRows:
    """Those of one sequence."""

    rows: slice
    table: Tensor
    context_length: int


@dataclass(frozen=True)
class LatentBatch:
    """Short rows come first, and only they are in the group's `attention`."""

    visible: Tensor  # for each short row, how many of this rank's slots it sees
    long: list[LongRows]


@dataclass(frozen=True)
class GroupBatch:
    """Where a batch's tokens lie in one cache group."""

    slots: Tensor
    attention: AttentionBatch
    latent: LatentBatch | None = None


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    groups: list[GroupBatch]
    sampling: list[Work]
    sample_rows: Tensor  # the last row of each of those


class BatchBuilder:
    """Keeps each slot's block tables, so that plans need only carry new blocks.

    A chunked group's table has room for one chunk, and each chunk overwrites the last.
    """

    def __init__(
        self,
        kv_format: KvFormat,
        part: KvPart,
        latent: Latent | None,
        slots: int,
        max_tokens: int,
        device: torch.device,
    ) -> None:
        self._format, self._own_tokens = kv_format, part.tokens
        self._latent = latent
        self._device = device
        widths = [kv_format.blocks_for(group.chunk_tokens or max_tokens) for group in kv_format.layout]
        self._tables = [np.zeros((slots, width), np.int32) for width in widths]
        self._appended = [[0] * slots for _ in widths]

    def build(self, plan: Plan) -> Batch:
        self._extend_tables(plan)
        work = sorted(plan.work, key=lambda item: len(item.token_ids)) if self._latent else plan.work
        lengths = np.array([len(item.token_ids) for item in work])
        starts = np.concatenate([[0], lengths.cumsum()])
        firsts = np.array([item.start for item in work])
        owners = np.repeat(np.arange(len(work)), lengths)
        positions = np.arange(starts[-1]) + (firsts - starts[:-1])[owners]

        groups = []
        for group, all_tables in zip(self._format.layout, self._tables, strict=True):
            unseen = firsts // group.chunk_tokens * group.chunk_tokens if group.chunk_tokens else np.zeros_like(firsts)
            contexts = firsts + lengths - unseen
            tables = all_tables[[item.slot for item in work], : self._format.blocks_for(int(contexts.max()))]
            block_indices, offsets = np.divmod(positions - unseen[owners], self._format.block_size)
            blocks = tables[owners, block_indices].astype(np.int64)
            if self._latent:
                groups.append(self._latent_group(self._latent, starts, contexts, tables, blocks, positions))
            else:
                slots = self._upload(blocks * self._format.block_size + offsets)
                groups.append(GroupBatch(slots, self._attention(starts, contexts, tables)))
        token_ids = np.array([token_id for item in work for token_id in item.token_ids], np.int64)
        sample_rows = starts[1:][[item.samples for item in work]] - 1
        sampling = [item for item in work if item.samples]
        return Batch(self._upload(token_ids), self._upload(positions), groups, sampling, self._upload(sample_rows))

    def _attention(self, starts: Integers, contexts: Integers, tables: Integers) -> AttentionBatch:
        uploads = [self._upload(each.astype(np.int32, copy=False)) for each in (starts, contexts, tables)]
        longest_query, longest_context = int(np.diff(starts).max(initial=0)), int(contexts.max(initial=0))
        return AttentionBatch(uploads[0], uploads[1], uploads[2], longest_query, longest_context)

    def _latent_group(
        self,
        latent: Latent,
        starts: Integers,
        contexts: Integers,
        tables: Integers,
        blocks: Integers,
        positions: Integers,
    ) -> GroupBatch:
        own = self._own_tokens

        def held_of(token_counts: Integers) -> Integers:
            return (token_counts - 1 - own.start) // own.step + 1

        slots = blocks * len(own) + positions % self._format.block_size // own.step
        slots[positions % own.step != own.start] = -1
        short = int(((np.diff(starts) < latent.break_even_rows) & (starts[1:] <= ABSORBED_ROWS)).sum())
        long = [
            LongRows(slice(int(starts[index]), int(starts[index + 1])), self._upload(tables[index]), int(context))
            for index, context in enumerate(contexts[short:], short)
        ]
        visible = self._upload(held_of(positions[: starts[short]] + 1).astype(np.int32))
        attention = self._attention(starts[: short + 1], held_of(contexts[:short]), tables[:short])
        return GroupBatch(self._upload(slots), attention, LatentBatch(visible, long))

    def _extend_tables(self, plan: Plan) -> None:
        for group, (tables, appended) in enumerate(zip(self._tables, self._appended, strict=True)):
            for joined in plan.joined:
                appended[joined.slot] = 0
            for item in plan.work:
                if item.new_blocks:
                    new, first = item.new_blocks[group], appended[item.slot] % tables.shape[1]
                    tables[item.slot, first : first + len(new)] = new
                    appended[item.slot] += len(new)

    def _upload(self, array: Integers) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
