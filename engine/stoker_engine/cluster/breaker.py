"""When to stop calling something that fails, and when to try it again."""

from collections import deque

FAILURES_TO_OPEN = 3
WINDOW_S = 30.0
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 4.0


class Breaker:
    """It starts open. Only a probe closes it, so no request pays to find out that the fault is still there."""

    def __init__(self) -> None:
        self.reason: str | None = None  # why it is open, once something has failed
        self._failures_s: deque[float] = deque(maxlen=FAILURES_TO_OPEN)
        self._closed_s: float | None = None
        self._pause_s = FIRST_PAUSE_S

    def trips(self, now_s: float) -> bool:
        """Count a failure. Successes do not offset it: with one of many owners gone, most calls still succeed."""
        self._failures_s.append(now_s)
        return len(self._failures_s) == FAILURES_TO_OPEN and now_s - self._failures_s[0] <= WINDOW_S

    def open(self, reason: str, now_s: float) -> float:
        """Returns the pause before the next probe, which doubles until it has stayed closed for a whole window."""
        steady = self._closed_s is not None and now_s - self._closed_s >= WINDOW_S
        pause_s = FIRST_PAUSE_S if steady else self._pause_s
        self.reason, self._closed_s, self._pause_s = reason, None, min(2 * pause_s, LONGEST_PAUSE_S)
        return pause_s

    def close(self, now_s: float) -> None:
        self.reason, self._closed_s = None, now_s
        self._failures_s.clear()
