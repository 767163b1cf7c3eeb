"""Tells a flood, which no wait would get through, from a burst, which a wait absorbs; and what to let in then."""

from collections import deque
from dataclasses import dataclass

WINDOW_S = 5
_EXCESS = 1.25  # arrivals over admissions. Clients that each wait for their answer stay near 1, however many they are
_PACE_S = 2.0
_OF_TARGET = 0.85  # streams are admitted on an average, and each should meet the target
_LEAST_BATCH_SHARE = 0.125  # or a target that no batch can meet would leave a worker nearly idle


@dataclass
class Pace:
    """Of one worker's streams."""

    streams: int = 0
    tokens: int = 0  # since `_since_s`
    _since_s: float = 0.0
    _tokens_per_s: float = 0.0

    def has_room(self, now_s: float, target_s: float, max_running: int) -> bool:
        """By Little's law, the gap between a stream's tokens is the streams over the tokens a second."""
        if (elapsed_s := now_s - self._since_s) >= _PACE_S:
            self._tokens_per_s, self.tokens, self._since_s = self.tokens / elapsed_s, 0, now_s
        within_target = self.streams + 1 <= self._tokens_per_s * target_s * _OF_TARGET
        return within_target or self.streams < max_running * _LEAST_BATCH_SHARE


@dataclass
class _Second:
    number: int
    arrived: int = 0
    admitted: int = 0


class Flood:
    """Of one line. It lasts until, for `WINDOW_S`, nobody has been turned away while arrivals were in excess."""

    def __init__(self, max_wait_s: float) -> None:
        self._max_wait_s = max_wait_s
        self._seconds: deque[_Second] = deque(maxlen=WINDOW_S)
        self._until_s = self._outage_s = float("-inf")

    def is_on(self, now_s: float) -> bool:
        return now_s < self._until_s

    def arrive(self, now_s: float) -> None:
        self._second(now_s).arrived += 1

    def admit(self, now_s: float) -> None:
        self._second(now_s).admitted += 1

    def note_outage(self, now_s: float) -> None:
        """A line that formed while no worker could serve says nothing of the workers' pace."""
        self._outage_s = now_s

    def turn_away(self, now_s: float) -> None:
        """One ran out of time, or was refused because of the flood."""
        arrived, admitted = self._recent(now_s)
        has_pace = admitted > 0 and now_s - self._outage_s > WINDOW_S
        # With no line to wait in, some are refused at any load, and must not keep the flood going.
        if arrived > _EXCESS * admitted and (has_pace or self.is_on(now_s)):
            self._until_s = now_s + WINDOW_S

    def look(self, now_s: float, waiting: int, oldest_waited_s: float) -> None:
        """Spares the line its timeouts, once the pace shows that they will come."""
        _, admitted = self._recent(now_s)
        if oldest_waited_s >= WINDOW_S and waiting > admitted / WINDOW_S * self._max_wait_s:
            self.turn_away(now_s)

    def _second(self, now_s: float) -> _Second:
        if not self._seconds or self._seconds[-1].number != int(now_s):
            self._seconds.append(_Second(int(now_s)))
        return self._seconds[-1]

    def _recent(self, now_s: float) -> tuple[int, int]:
        recent = [second for second in self._seconds if second.number > now_s - WINDOW_S]
        return sum(second.arrived for second in recent), sum(second.admitted for second in recent)
