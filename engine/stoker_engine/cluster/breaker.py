"""When to stop calling something that fails, and when to try it again."""

from collections import deque

FAILURES_TO_OPEN = 3
WINDOW_S = 30.0
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 8.0


class Breaker:
    """It starts open. Only a probe closes it, so no request pays to find out that the fault is still there."""

    def __init__(self) -> None:
        self.closed = False
        self.reason: str | None = None  # why it is open, once something has failed
        self.probe_at_s = float("-inf")
        self._failures_s: deque[float] = deque(maxlen=FAILURES_TO_OPEN)
        self._closed_s = 0.0
        self._pause_s = FIRST_PAUSE_S

    def fail(self, reason: str, now_s: float) -> None:
        """Successes in between do not excuse it: with one of many owners gone, most calls still succeed."""
        if self.closed:
            self._failures_s.append(now_s)
            if len(self._failures_s) == FAILURES_TO_OPEN and now_s - self._failures_s[0] <= WINDOW_S:
                self.open(reason, now_s)

    def open(self, reason: str, now_s: float) -> None:
        """Also after a failed probe. The pause doubles until it has stayed closed for a whole window."""
        if self.closed and now_s - self._closed_s >= WINDOW_S:
            self._pause_s = FIRST_PAUSE_S
        self.closed, self.reason, self.probe_at_s = False, reason, now_s + self._pause_s
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def close(self, now_s: float) -> None:
        self.closed, self.reason, self._closed_s = True, None, now_s
        self._failures_s.clear()
