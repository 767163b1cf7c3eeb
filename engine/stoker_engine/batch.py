"""Turns a plan into the flat tensors that a forward pass takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker_core.checkpoint.architecture import Latent
from stoker_core.images import Image
from stoker_core.kv_format import KvFormat
from stoker_core.parallel.kv_parts import KvPart
from stoker_core.parallel.overhead import ABSORBED_ROWS
from stoker_core.scheduling.plan import AWAITED, Plan, Work
from stoker_engine.bus import ALIGNMENT_BYTES, upload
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
class ImageRows:
    """The part of an image that is in a batch."""

    image: Image
    tokens: slice  # of the image's own
    rows: slice


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    real: Tensor  # 1 for each row, and 0 for padding
    groups: list[GroupBatch]
    sampling: list[Work]
    sample_rows: Tensor | None  # the last row of each, and one for each guess; None if every row gets logits
    images: tuple[ImageRows, ...] = ()
    work: Sequence[Work] = ()  # in the order of the rows


@dataclass(frozen=True)
class _Rows:
    """A batch on the host. Padding is sequences with no rows, and rows after `starts[-1]`."""

    slots: Integers  # of each sequence, as are the next three
    firsts: Integers
    lengths: Integers
    starts: Integers
    owners: Integers  # of each real row
    positions: Integers
    count: int  # with the padding


class _Longest(NamedTuple):
    """In tokens, of any one sequence."""

    query: int
    context: int


class BatchBuilder:
    """Keeps each slot's block tables on the host and on the device, so that only new blocks ever travel.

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
        self._device, self._max_tokens = device, max_tokens
        widths = [kv_format.blocks_for(group.chunk_tokens or max_tokens) for group in kv_format.layout]
        self._tables = [np.zeros((slots, width), np.int32) for width in widths]
        self._device_tables = [torch.empty(slots, width, dtype=torch.int32, device=device) for width in widths]
        self._appended = [[0] * slots for _ in widths]
        self._latest_tokens = torch.zeros(slots, dtype=torch.int64, device=device)
        most_array_bytes = 8 * (2 * slots + 1) + ALIGNMENT_BYTES  # padding never doubles a batch
        self._fixed = torch.empty((8 + 5 * len(widths)) * most_array_bytes, dtype=torch.uint8, device=device)

    def build(self, plan: Plan, padded_rows: int | None = None) -> Batch:
        """Only where every row samples may there be `padded_rows`. Each such number has its fixed addresses."""
        self._extend_tables(plan)
        work = plan.work
        if self._latent and not padded_rows:
            work = sorted(work, key=lambda item: len(item.token_ids))
        rows = _lay_out(work, padded_rows)
        token_ids = np.fromiter(chain.from_iterable([item.token_ids for item in work]), np.int64, len(rows.owners))
        awaited = np.flatnonzero(token_ids == AWAITED)
        arrays = [_pad(each, rows.count, 0) for each in (token_ids, rows.positions, np.ones_like(token_ids))]
        arrays += [rows.starts.astype(np.int32), rows.slots.astype(np.int32)]
        short = self._count_short(rows) if self._latent and not padded_rows else len(rows.slots)
        for group in range(len(self._tables)):
            arrays += self._group_arrays(group, rows, short)
        sampling = work if padded_rows else [item for item in work if item.samples]
        sample_rows = awaited[:0] if padded_rows else rows.starts[1:][[item.samples for item in work]] - 1
        if not padded_rows and any(map(attrgetter("drafted"), sampling)):
            ends = zip(sample_rows.tolist(), sampling, strict=True)
            sample_rows = np.array([row for last, item in ends for row in range(last - item.drafted, last + 1)])
        arrays += [sample_rows, awaited, rows.slots[rows.owners[awaited]]]

        ids, positions, real, starts, slots, *of_groups, sampled, awaited_rows, awaited_slots = upload(
            arrays, self._device, self._fixed if padded_rows else None
        )
        if len(awaited):
            ids.index_copy_(0, awaited_rows, self._latest_tokens.index_select(0, awaited_slots))
        longest = self._longest(rows, short, is_padded=bool(padded_rows))
        tensors = iter(of_groups)
        groups = [self._group(table, rows, short, starts, slots, longest, tensors) for table in self._device_tables]
        images = tuple(_image_rows(work, rows)) if any(map(attrgetter("images"), work)) else ()
        return Batch(ids, positions, real, groups, sampling, None if padded_rows else sampled, images, work)

    def note_sampled(self, slots: Tensor, token_ids: Tensor) -> None:
        """They stand in for `AWAITED` in the next plan, without a trip through the host."""
        self._latest_tokens.index_copy_(0, slots, token_ids)

    def _longest(self, rows: _Rows, short: int, *, is_padded: bool) -> _Longest:
        """A graph must do for any context, and one with drafts for any split of its rows among streams."""
        query = int(rows.lengths[:short].max(initial=0))
        if is_padded:
            return _Longest(1 if query == 1 else rows.count, self._max_tokens)
        return _Longest(query, int((rows.firsts + rows.lengths)[:short].max(initial=0)))

    def _count_short(self, rows: _Rows) -> int:
        assert self._latent
        return int(((rows.lengths < self._latent.break_even_rows) & (rows.starts[1:] <= ABSORBED_ROWS)).sum())

    def _group_arrays(self, group: int, rows: _Rows, short: int) -> list[Integers]:
        """Each row's slot in the cache, and each sequence's context; for latents, what each short row sees too."""
        block_size, chunk_tokens = self._format.block_size, self._format.layout[group].chunk_tokens
        unseen = rows.firsts - rows.firsts % chunk_tokens if chunk_tokens else np.zeros_like(rows.firsts)
        contexts = rows.firsts + rows.lengths - unseen
        block_indices, offsets = np.divmod(rows.positions - unseen[rows.owners], block_size)
        blocks = self._tables[group][rows.slots[rows.owners], block_indices].astype(np.int64)
        if not self._latent:
            return [_pad(blocks * block_size + offsets, rows.count, -1), contexts.astype(np.int32)]
        own = self._own_tokens

        def held_of(token_counts: Integers) -> Integers:
            return ((token_counts - 1 - own.start) // own.step + 1).astype(np.int32)

        slots = blocks * len(own) + offsets // own.step
        slots[rows.positions % own.step != own.start] = -1
        visible = _pad(held_of(rows.positions + 1), rows.count, 0)
        short_rows = rows.count if short == len(rows.slots) else rows.starts[short]
        return [_pad(slots, rows.count, -1), held_of(contexts[:short]), visible[:short_rows]]

    def _group(
        self,
        tables: Tensor,
        rows: _Rows,
        short: int,
        starts: Tensor,
        slots: Tensor,
        longest: _Longest,
        own: Iterator[Tensor],
    ) -> GroupBatch:
        cache_slots, contexts = next(own), next(own)
        if not self._latent:
            return GroupBatch(cache_slots, AttentionBatch(starts, contexts, tables, *longest, slots))
        own_context = -(-longest.context // self._own_tokens.step)
        attention = AttentionBatch(starts[: short + 1], contexts, tables, longest.query, own_context, slots[:short])
        spans = zip(
            *(each[short:].tolist() for each in (rows.slots, rows.firsts, rows.lengths, rows.starts)), strict=False
        )
        long = [
            LongRows(slice(start, start + length), tables[slot], first + length) for slot, first, length, start in spans
        ]
        return GroupBatch(cache_slots, attention, LatentBatch(next(own), long))

    def _extend_tables(self, plan: Plan) -> None:
        growing = [(item.slot, item.new_blocks) for item in plan.work if item.new_blocks]
        for group, (tables, appended) in enumerate(zip(self._tables, self._appended, strict=True)):
            for joined in plan.joined:
                appended[joined.slot] = 0
            width, places, blocks = tables.shape[1], list[int](), list[int]()
            for slot, new_blocks in growing:
                new, first = new_blocks[group], slot * width + appended[slot] % width
                places += range(first, first + len(new))
                blocks += new
                appended[slot] += len(new)
            if blocks:
                changes = (np.array(places, np.int64), np.array(blocks, np.int32))
                tables.put(*changes)
                self._device_tables[group].view(-1).index_copy_(0, *upload(changes, self._device))


def _lay_out(work: list[Work], padded_rows: int | None) -> _Rows:
    count = padded_rows or len(work)
    slots = _pad(np.array([item.slot for item in work], np.int64), count, 0)
    firsts = _pad(np.array([item.start for item in work], np.int64), count, 0)
    lengths = _pad(np.array([len(item.token_ids) for item in work], np.int64), count, 0)
    starts = np.concatenate([[0], lengths.cumsum()])
    owners = np.repeat(np.arange(count), lengths)
    positions = np.arange(len(owners)) + (firsts - starts[:-1])[owners]
    return _Rows(slots, firsts, lengths, starts, owners, positions, padded_rows or len(owners))


def _image_rows(work: list[Work], rows: _Rows) -> Iterator[ImageRows]:
    for item, first_row in zip(work, rows.starts.tolist(), strict=False):
        for image in item.images:
            start, end = max(item.start, image.start), min(item.start + len(item.token_ids), image.end)
            shift = first_row - item.start
            yield ImageRows(image, slice(start - image.start, end - image.start), slice(start + shift, end + shift))


def _pad(array: Integers, length: int, filler: int) -> Integers:
    return array if len(array) == length else np.concatenate([array, np.full(length - len(array), filler, array.dtype)])
