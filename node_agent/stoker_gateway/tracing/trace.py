"""One request's timeline, written as it goes.

    | queue | queue | prefill | queue | transfer | decode ...
     gateway  prefill worker  |  decode worker
                         first token

A worker tells of its own queue only afterwards, so the span under way is split then.
"""

import time
from collections.abc import Callable

from stoker_core.protocol import Pull
from stoker_fleet.routes import RouteRecord
from stoker_fleet.tracing import Phase, Span

MAX_SPANS = 48  # a stream may move any number of times; the first half stay, and the latest
_MAX_NOTE_CHARS = 200
_LEAST_QUEUE_S = 0.002  # less is the message's own way to the worker


class Trace:
    def __init__(
        self,
        now_s: Callable[[], float] = time.monotonic,
        on_phase: Callable[[Phase, float], None] = lambda phase, seconds: None,
        on_pull: Callable[[str, str, Pull], None] = lambda sender, receiver, pull: None,
    ) -> None:
        """`on_phase` hears of each phase once at most."""
        self._now_s, self._on_phase, self._on_pull = now_s, on_phase, on_pull
        self.began_s = now_s()
        self.prompt_tokens = 0
        self.route: RouteRecord | None = None
        self._ended: list[Span] = []
        self._open: Span | None = Span(Phase.QUEUE, None, 0.0, None)
        self._seconds: dict[Phase, float] = {}
        self._counted: set[Phase] = set()
        self._pair = ("", "")  # of the last hand-off
        self._why_moving: str | None = None
        self._pulled = False  # on the worker that has it now, so that worker's queue is already known

    @property
    def elapsed_s(self) -> float:
        return self._now_s() - self.began_s

    @property
    def spans(self) -> list[Span]:
        return [*self._ended, self._open] if self._open else list(self._ended)

    def submit(self, worker: str, *, resumed: bool) -> None:
        self._pulled = False
        self._begin(Phase.PREFILL, worker, "recomputes what was sent so far" if resumed else None)

    def hear_worker(self, queued_s: float | None, *, hands_off: bool) -> None:
        """At each worker's first token."""
        if (span := self._open) is None:
            return
        if not self._pulled:
            self._split_queue(span.start_s + (queued_s or 0.0))
        if span.phase is Phase.TRANSFER:  # it told of no pull
            note = _noted(span.note, "its KV was already here")
            self._open = Span(Phase.DECODE, span.worker, (self._open or span).start_s, None, note)
        if hands_off:
            return
        if span.phase is Phase.PREFILL:
            self._begin(Phase.DECODE, span.worker)
        self._count(Phase.QUEUE, Phase.PREFILL, Phase.TRANSFER)

    def first_token_from(self, worker: str) -> None:
        """In place of `hear_worker`, for servers that tell nothing of their queue or transfer."""
        self._begin(Phase.DECODE, worker)
        self._count(Phase.QUEUE, Phase.PREFILL)

    def move(self, why: str) -> None:
        self._why_moving = why

    def hand_off(self, sender: str, receiver: str, *, pulls: bool) -> None:
        why = self._why_moving and f"moved because {self._why_moving}"
        self._pair, self._why_moving, self._pulled = (sender, receiver), None, False
        if pulls:
            self._begin(Phase.TRANSFER, receiver, why, sender=sender)
        else:
            self._begin(Phase.PREFILL, receiver, _noted(why, f"recomputes: {sender} has another KV format"))
        self._count(Phase.PREFILL)

    def end_pull(self, pull: Pull) -> None:
        if (span := self._open) is None or span.phase is not Phase.TRANSFER:
            return
        self._pulled = True
        self._on_pull(*self._pair, pull)
        self._split_queue(self.elapsed_s - pull.seconds)
        note = _noted(span.note, f"failed: {pull.error}") if pull.error else span.note
        start_s = (self._open or span).start_s
        self._open = Span(span.phase, span.worker, start_s, None, note, span.sender, pull.moved_bytes)
        if pull.error:
            self._begin(Phase.PREFILL, span.worker, "recomputes what did not arrive")
        else:
            self._begin(Phase.DECODE, span.worker)
        self._count(Phase.TRANSFER)

    def retry(self, why: str) -> None:
        self._why_moving = None
        self._begin(Phase.QUEUE, None, why[:_MAX_NOTE_CHARS])

    def end(self, *, counts: bool = True) -> float:
        """Returns how long it took."""
        self._close(elapsed_s := self.elapsed_s)
        if counts:
            self._count(*Phase)
        return elapsed_s

    def _begin(self, phase: Phase, worker: str | None, note: str | None = None, sender: str | None = None) -> None:
        self._close(at_s := self.elapsed_s)
        self._open = Span(phase, worker, at_s, None, note, sender)

    def _split_queue(self, until_s: float) -> None:
        """The start of the open span was really a wait on its worker."""
        until_s = min(until_s, self.elapsed_s)
        if (span := self._open) and until_s - span.start_s >= _LEAST_QUEUE_S:
            self._open = Span(Phase.QUEUE, span.worker, span.start_s, None)
            self._close(until_s)
            self._open = Span(span.phase, span.worker, until_s, None, span.note, span.sender)

    def _close(self, at_s: float) -> None:
        if (span := self._open) is None:
            return
        self._open = None
        self._seconds[span.phase] = self._seconds.get(span.phase, 0.0) + at_s - span.start_s
        if len(self._ended) >= MAX_SPANS - 1:
            del self._ended[MAX_SPANS // 2]
        start_s, end_s = round(span.start_s, 5), round(at_s, 5)  # shorter in every report
        self._ended.append(Span(span.phase, span.worker, start_s, end_s, span.note, span.sender, span.moved_bytes))

    def _count(self, *phases: Phase) -> None:
        for phase in phases:
            if phase in self._seconds and phase not in self._counted:
                self._counted.add(phase)
                self._on_phase(phase, self._seconds[phase])


def _noted(earlier: str | None, note: str) -> str:
    return (f"{earlier}; {note}" if earlier else note)[:_MAX_NOTE_CHARS]
