"""Reads a server's metrics, apart from its health: llama.cpp's page may take as long as a batch."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from stoker_agent.external.engines.base import Driver, Growth, Levels
from stoker_agent.external.ledger import Ledger, known_figures
from stoker_agent.external.metrics import Odometer, parse_page
from stoker_agent.external.server import Answer, Server, ServerError, Unreachable
from stoker_core.external import Figure

READ_EVERY_S = 1.0
_FIRST_READING_S = 2.0


class Meter:
    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.odometer = Odometer()
        self.ledger = Ledger()
        self.levels = Levels()
        self.known: frozenset[Figure] = frozenset()
        self.warning: str | None = None
        self._on_progress = on_progress
        self._source: tuple[Server, Driver] | None = None
        self._was_there = self._was_gone = False
        self._wanted = asyncio.Event()
        self._read = asyncio.Event()

    async def follow(self, server: Server, driver: Driver) -> None:
        """Waits briefly for a reading, so that a worker is first shown with its figures."""
        if self._was_gone and not self.odometer.has_read:  # with no counters to ask, assume that it started anew
            self.restart()
        self._source, self._was_there = (server, driver), True
        self._read.clear()
        self._wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_READING_S):
                await self._read.wait()

    def lose(self, gone: bool) -> None:
        self._was_gone |= gone and self._was_there
        self._source = None
        self.levels = Levels(kv_tokens=self.levels.kv_tokens)

    def restart(self) -> None:
        self.odometer.restart()
        self._was_there = self._was_gone = False

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            if source := self._source:
                await self._read_from(source)
            with suppress(TimeoutError):
                async with asyncio.timeout(READ_EVERY_S):
                    await self._wanted.wait()

    async def _read_from(self, source: tuple[Server, Driver]) -> None:
        server, driver = source
        try:
            answer = await server.ask("/metrics", timeout_s=driver.patience_s)
            if source is self._source:
                self._take(answer, server, driver)
        except Unreachable:
            pass  # the next check of its health will say so
        except ServerError as error:
            self.warning = f"no figures: {error}"
        if source is self._source:
            self._read.set()

    def _take(self, answer: Answer, server: Server, driver: Driver) -> None:
        page = parse_page(answer.body if answer.status == 200 else b"", driver.prefix, driver.metric_names)
        if not page.series:
            if answer.status in (200, 404, 501):
                self.warning = f"{server.url} publishes no metrics, so it has no figures; {driver.metrics_advice}"
            else:
                self.warning = f"no figures: {server.complaint('/metrics', answer)}"
            self.levels, self.known = Levels(kv_tokens=self.levels.kv_tokens), frozenset()
            return
        page.started = answer.headers.get("Process-Start-Time-Unix", "")[:64] or page.started
        growth, levels = driver.growth(self.odometer.advance(page, self._was_gone)), driver.levels(page)
        self.ledger.enter(growth, levels, int(time.time()))
        if _shows_work(growth) or levels.kv_share != self.levels.kv_share:  # KV fills while a long prompt is computed
            self._on_progress()
        self.levels, self.known = levels, known_figures(levels, growth) | driver.published_late
        self.warning, self._was_gone = None, False


def _shows_work(growth: Growth) -> bool:
    """Arrivals, refusals and cancellations are not work: they go on while an engine hangs."""
    return any((growth.work, growth.prompt_tokens, growth.generated_tokens, growth.completed))
