"""What it costs to wait for a slot on another engine's server, which cannot pull a prefix from its peers."""

from dataclasses import dataclass

_KEPT_SHARE = 0.9  # of the sums, at each request


@dataclass
class Turnover:
    """Fading sums over requests that found a slot free."""

    _requests: float = 0.0
    _computed_tokens: float = 0.0
    _prefill_s: float = 0.0
    _total_s: float = 0.0

    @property
    def is_known(self) -> bool:
        return self._prefill_s > 0

    def note(self, computed_tokens: float, prefill_s: float, total_s: float) -> None:
        self._requests = self._requests * _KEPT_SHARE + 1
        self._computed_tokens = self._computed_tokens * _KEPT_SHARE + computed_tokens
        self._prefill_s = self._prefill_s * _KEPT_SHARE + prefill_s
        self._total_s = self._total_s * _KEPT_SHARE + total_s

    def wait_tokens(self, requests: int, slots: int) -> float:
        """The prompt tokens that could be computed in the wait. On average, the next slot is half a turn away."""
        if requests < slots or not self.is_known:
            return 0.0
        wait_s = (requests - slots + 0.5) * self._total_s / self._requests / slots
        return wait_s * self._computed_tokens / self._prefill_s
