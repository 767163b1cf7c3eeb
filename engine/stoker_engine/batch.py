"""Turns a plan into the flat tensors that a forward pass takes."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.plan import Plan
from stoker_kernels.interface import AttentionBatch


@dataclass(frozen=True)
class GroupBatch:
    """Where a batch's tokens lie in one cache group."""

    slots: Tensor
    attention: AttentionBatch


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    groups: list[GroupBatch]
    sample_rows: Tensor  # the rows whose logits are wanted


class BatchBuilder:
    """Keeps each slot's block table, so that plans need only carry new blocks."""

    def __init__(self, kv_format: KvFormat, slots: int, max_tokens: int, device: torch.device) -> None:
        self._format = kv_format
        self._device = device
        self._tables = np.zeros((len(kv_format.layout), slots, kv_format.blocks_for(max_tokens)), np.int32)
        self._table_lengths = [0] * slots

    def build(self, plan: Plan) -> Batch:
        self._extend_tables(plan)
        work = plan.work
        lengths = [len(item.token_ids) for item in work]
        starts = [0, *accumulate(lengths)]
        contexts = [item.start + length for item, length in zip(work, lengths, strict=True)]
        owners = np.repeat(np.arange(len(work)), lengths)
        positions = np.arange(starts[-1]) + (np.array(contexts) - starts[1:])[owners]
        block_indices, offsets = np.divmod(positions, self._format.block_size)
        query_starts = self._upload(np.array(starts, np.int32))
        context_lengths = self._upload(np.array(contexts, np.int32))

        groups = []
        for all_tables in self._tables:
            tables = all_tables[[item.slot for item in work], : self._format.blocks_for(max(contexts))]
            slots = tables[owners, block_indices].astype(np.int64) * self._format.block_size + offsets
            attention = AttentionBatch(query_starts, context_lengths, self._upload(tables), max(lengths), max(contexts))
            groups.append(GroupBatch(self._upload(slots), attention))
        token_ids = np.array([token_id for item in work for token_id in item.token_ids], np.int64)
        sample_rows = np.array([end - 1 for item, end in zip(work, starts[1:], strict=True) if item.samples], np.int64)
        return Batch(self._upload(token_ids), self._upload(positions), groups, self._upload(sample_rows))

    def _extend_tables(self, plan: Plan) -> None:
        for joined in plan.joined:
            self._table_lengths[joined.slot] = 0
        for item in plan.work:
            if item.new_blocks:
                first = self._table_lengths[item.slot]
                end = self._table_lengths[item.slot] = first + len(item.new_blocks[0])
                self._tables[:, item.slot, first:end] = item.new_blocks

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
