"""Health is progress. Time is counted in ticks, so that an adapter which was itself held up blames nobody."""

FROZEN_AFTER_S = 10.0
UNSEEN_WORK_S = 330.0  # past the 300 s for which one leg of a hand-off may wait for the other


class Pulse:
    def __init__(self) -> None:
        self.silent_s = 0.0
        self._still_s = 0.0
        self._patience_s: float | None = None

    @property
    def stalled_s(self) -> float | None:
        if self.silent_s >= FROZEN_AFTER_S:
            return max(self.silent_s, self._still_s)
        return self._still_s if self._patience_s is not None and self._still_s >= self._patience_s else None

    def answered(self) -> None:
        self.silent_s = 0.0

    def moved(self) -> None:
        self.silent_s = self._still_s = 0.0

    def tick(self, span_s: float, patience_s: float | None) -> None:
        """`patience_s` is None with no work in hand."""
        if patience_s is None:
            self._still_s = 0.0
        elif self._patience_s is not None and patience_s < self._patience_s and self._still_s < self._patience_s:
            self._still_s = span_s  # a request that rightly waited long has only now begun
        else:
            self._still_s += span_s
        self.silent_s += span_s
        self._patience_s = patience_s
