"""Sends a schedule without waiting for answers, and times each request from when it was due."""

import asyncio
import time
from dataclasses import dataclass

from stoker_console.load.endpoint import Dialect, Endpoint
from stoker_console.load.reply import Failure, Reply
from stoker_console.load.schedule import Arrival, Schedule

DEFAULT_MAX_IN_FLIGHT = 512
_INTERRUPTED = Failure("interrupted", "still running when the run was stopped")


@dataclass(slots=True)
class Outcome:
    at_s: float  # when it was due, from the start of the run
    reply: Reply
    send_lag_s: float = 0.0  # how much later this client got round to it


class OpenLoop:
    """One run. Its fields can be read while `run` goes on, and after it has been cancelled."""

    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, schedule: Schedule, max_in_flight: int = DEFAULT_MAX_IN_FLIGHT
    ) -> None:
        self.dialect = dialect
        self.schedule = schedule
        self.outcomes: list[Outcome] = []  # one for each arrival so far
        self.in_flight = 0
        self.failed = 0
        self.stopped_s: float | None = None  # when it was cancelled, if it was
        self._endpoint = endpoint
        self._max_in_flight = max_in_flight
        self._started_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    async def run(self) -> None:
        """Until the last arrival has its answer."""
        self._started_s = time.monotonic()
        over_limit = Failure("over_limit", f"not sent, because {self._max_in_flight} requests were in flight")
        try:
            async with asyncio.TaskGroup() as tasks:
                for arrival in self.schedule.arrivals:
                    await asyncio.sleep(max(0.0, arrival.at_s - self.elapsed_s))  # yields even when behind
                    has_room = self.in_flight < self._max_in_flight
                    outcome = Outcome(arrival.at_s, Reply(_INTERRUPTED if has_room else over_limit))
                    self.outcomes.append(outcome)
                    if has_room:
                        self.in_flight += 1
                        tasks.create_task(self._send(arrival, outcome))
                    else:
                        self.failed += 1
        except asyncio.CancelledError:
            self.stopped_s = self.elapsed_s
            raise

    async def _send(self, arrival: Arrival, outcome: Outcome) -> None:
        outcome.send_lag_s = max(0.0, self.elapsed_s - arrival.at_s)
        outcome.reply, _ = await self._endpoint.ask(arrival.request, self.dialect, self._started_s + arrival.at_s)
        self.in_flight -= 1
        self.failed += outcome.reply.failure is not None
