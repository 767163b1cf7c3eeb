"""A worker's KV cache over time, in figures that add up over workers."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stoker_core.cache_report import KvReport, TierName, TierReport

SAMPLE_S = 2
MAX_SAMPLES = 64  # of each worker


class TierSample(NamedTuple):
    capacity_bytes: int = 0
    used_bytes: int = 0
    active_bytes: int = 0
    leased_bytes: int = 0
    hit_tokens_per_s: float = 0
    written_bytes_per_s: int = 0
    read_bytes_per_s: int = 0
    evicted_blocks_per_s: float = 0
    evicted_idle_s_per_s: float = 0


class CacheSample(Struct, frozen=True, array_like=True, gc=False):
    """Sizes at the end of a span, and rates over it. With no tiers, nothing is known."""

    second: int  # Unix time; it holds from then until the next sample, so an idle worker adds none
    tiers: dict[TierName, TierSample] = {}  # those that are on
    prompt_tokens_per_s: float = 0
    peer_tokens_per_s: float = 0
    peer_bytes_per_s: int = 0


def sample_between(then: KvReport, now: KvReport, span_s: float, second: int) -> CacheSample:
    def per_s(before: float, after: float) -> float:
        return round(max(after - before, 0) / span_s, 2) or 0  # "0" is shorter on the wire than "0.0"

    def tier(before: TierReport, after: TierReport) -> TierSample:
        return TierSample(
            after.capacity_bytes,
            after.used_bytes,
            after.active_bytes,
            after.leased_bytes,
            per_s(before.hit_tokens, after.hit_tokens),
            round(per_s(before.written_bytes, after.written_bytes)),
            round(per_s(before.read_bytes, after.read_bytes)),
            per_s(before.evicted_blocks, after.evicted_blocks),
            per_s(before.evicted_idle_s, after.evicted_idle_s),
        )

    return CacheSample(
        second,
        {name: tier(then.tiers[name], now.tiers[name]) for name in TierName if now.tiers[name].capacity_bytes},
        per_s(then.prompt_tokens, now.prompt_tokens),
        per_s(then.peers.hit_tokens, now.peers.hit_tokens),
        round(per_s(then.peers.read_bytes, now.peers.read_bytes)),
    )


def extended(history: Sequence[CacheSample], newer: Sequence[CacheSample]) -> list[CacheSample]:
    return [*history, *newer][-MAX_SAMPLES:]


class CacheRecorder:
    """Turns one worker's reports into samples."""

    def __init__(self) -> None:
        self.samples: list[CacheSample] = []  # oldest first; replaced and never changed, since statuses share it
        self._last: tuple[float, KvReport] | None = None

    def hear(self, at: float, report: KvReport) -> None:
        """`at` is Unix time. If that clock is set back, recording waits for it to catch up."""
        if self._last:
            then_at, then = self._last
            if _slot(at) <= _slot(then_at) or at - then_at < SAMPLE_S / 2:
                return
            self._add(sample_between(then, report, at - then_at, _slot(then_at)))
        self._last = at, report

    def lose_track(self) -> None:
        """The process is a new one, whose counts begin again."""
        if self._last:
            self._add(CacheSample(_slot(self._last[0])))
        self._last = None

    def _add(self, sample: CacheSample) -> None:
        last = self.samples[-1] if self.samples else CacheSample(0)
        if sample.second > last.second and replace(last, second=sample.second) != sample:
            self.samples = extended(self.samples, [sample])


def _slot(at: float) -> int:
    return int(at // SAMPLE_S) * SAMPLE_S
