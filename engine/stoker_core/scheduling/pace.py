"""Whether fetching blocks beats computing them, by how long each has lately taken."""

from collections import deque
from typing import NamedTuple

RETRY_AFTER_S = 15.0  # a source that was too slow gets one more read after this
_MARGIN_S = 0.05  # a near tie goes to the fetch, which leaves the device to other requests
_READS_JUDGED = 3  # the quickest counts, so that one hiccup condemns no source
_PROMPT_MEMORY = 0.9  # of the sums, at each step


class _Read(NamedTuple):
    tokens: int
    seconds: float
    at_s: float


class ComputePace:
    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add_step(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens:
            self._tokens = self._tokens * _PROMPT_MEMORY + prompt_tokens
            self._seconds = self._seconds * _PROMPT_MEMORY + seconds

    def seconds_for(self, tokens: int) -> float | None:
        return tokens * self._seconds / self._tokens if self._tokens else None


class SourcePace:
    def __init__(self, compute: ComputePace, chunk_tokens: int) -> None:
        self._compute = compute
        self._chunk_tokens = chunk_tokens
        self._reads: deque[_Read] = deque(maxlen=_READS_JUDGED)

    def add_read(self, tokens: int, seconds: float, now_s: float) -> None:
        self._reads.append(_Read(tokens, seconds, now_s))

    def is_worth(self, tokens: int, now_s: float) -> bool:
        compute_s = self._compute.seconds_for(tokens)
        if compute_s is None or len(self._reads) < _READS_JUDGED or now_s > self._reads[-1].at_s + RETRY_AFTER_S:
            return True
        # A short read may be all latency, so it is taken to say only that a whole chunk would be no quicker.
        fetch_s = min(
            read.seconds * max(tokens / self._chunk_tokens, min(1, tokens / read.tokens)) for read in self._reads
        )
        return fetch_s <= compute_s + _MARGIN_S
