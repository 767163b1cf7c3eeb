"""Tells the fleet's webhooks of incidents. Each has its own queue, so a dead one delays no other."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from stoker_agent.incidents.webhook import DeliveryError, deliver
from stoker_agent.incidents.webhook_payloads import Page, sample_page
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig, WebhookEntry
from stoker_fleet.fleet_file.webhook_urls import webhook_name
from stoker_fleet.incident import Incident, Severity

log = logging.getLogger(__name__)

SUBJECT = "pager"  # in the journal


@dataclass(frozen=True)
class Limits:
    queued_pages: int = 200  # for each webhook; beyond it, the oldest is dropped
    attempt_s: float = 10.0
    test_attempt_s: float = 4.0  # an operator is waiting
    first_pause_s: float = 1.0  # it doubles
    longest_pause_s: float = 60.0
    longest_retry_after_s: float = 300.0
    give_up_after_s: float = 3600.0
    test_lasts_s: float = 60.0  # in PagerDuty: long enough for a phone to ring


@dataclass(frozen=True)
class _Parcel:
    page: Page
    queued_s: float
    on_settled: Callable[[], None]


class _Outbox:
    """One webhook's pages, delivered in the order that they came."""

    def __init__(self, number: int, entry: WebhookEntry, journal: Callable[[str, str], None], limits: Limits) -> None:
        self.name, self.entry = webhook_name(number, entry), entry
        self._journal, self._limits = journal, limits
        self._parcels: deque[_Parcel] = deque()
        self._filled = asyncio.Event()
        self._opened: deque[str] = deque(maxlen=5 * limits.queued_pages)
        self._failing = self._overflowing = False  # each is journalled once, while it lasts

    def wants(self, incident: Incident) -> bool:
        """The end of whatever it was told of, even if that has grown milder."""
        severe = Severity(self.entry.min_severity) is Severity.WARNING or incident.severity is Severity.CRITICAL
        return severe or (incident.closed_at is not None and incident.id in self._opened)

    def put(self, page: Page, on_settled: Callable[[], None] = lambda: None) -> None:
        if len(self._parcels) >= self._limits.queued_pages:
            self._parcels.popleft()
            if not self._overflowing:
                self._say(f"has {self._limits.queued_pages} pages waiting, so the oldest are dropped")
            self._overflowing = True
        if not page.resolves:
            self._opened.append(page.incident.id)
        self._parcels.append(_Parcel(page, time.monotonic(), on_settled))
        self._filled.set()

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            while self._parcels:
                try:
                    await self._see_through(self._parcels.popleft())
                except Exception:  # a bug in one page must cost neither the next nor the agent
                    log.exception("%s: a page was lost", self.name)
            self._filled.clear()
            self._overflowing = False

    async def _see_through(self, parcel: _Parcel) -> None:
        limits, page, pause_s = self._limits, parcel.page, self._limits.first_pause_s
        which = f"the {'end' if page.resolves else 'opening'} of {page.incident.id}"
        while failure := await self.attempt(page, limits.attempt_s):
            if failure.final:
                self._say(f"refused {which}: {failure}")
                break
            if time.monotonic() - parcel.queued_s >= limits.give_up_after_s:
                self._say(f"never got {which}: {failure}")
                return
            if not self._failing:
                self._say(f"is failing, so its pages wait and are retried: {failure}")
            self._failing = True
            await asyncio.sleep(max(pause_s, min(failure.retry_after_s, limits.longest_retry_after_s)))
            pause_s = min(2 * pause_s, limits.longest_pause_s)
        else:
            log.info("%s took %s", self.name, which)
            if self._failing:
                self._say("works again")
            self._failing = False
        parcel.on_settled()

    async def attempt(self, page: Page, timeout_s: float) -> DeliveryError | None:
        try:
            await deliver(self.entry, page, timeout_s)
        except DeliveryError as error:
            return error
        return None

    def _say(self, news: str) -> None:
        self._journal(SUBJECT, f"{self.name} {news}")


class Pager:
    def __init__(self, fleet: FleetConfig, journal: Callable[[str, str], None], limits: Limits | None = None) -> None:
        self._fleet, self._simulated, self._limits = fleet.name, fleet.simulation is not None, limits or Limits()
        self._outboxes = [_Outbox(n, entry, journal, self._limits) for n, entry in enumerate(fleet.webhooks, 1)]

    def page(self, incident: Incident, on_delivered: Callable[[], None] = lambda: None) -> None:
        """Of its opening, or of its end if it has `closed_at`. Never waits and never fails.

        `on_delivered` is called once each webhook that wants it has taken it or refused it for good: at once, if
        none wants it; never, if one was given up on.
        """
        waiting = {outbox for outbox in self._outboxes if outbox.wants(incident)}

        def settled(outbox: _Outbox) -> None:
            waiting.discard(outbox)
            if not waiting:
                on_delivered()

        for outbox in waiting:
            outbox.put(Page(incident, self._fleet, self._simulated), partial(settled, outbox))
        if not waiting:
            on_delivered()

    async def send_test_page(self) -> list[str]:
        """Says how each webhook took it. Raises `StokerError` if there is none, or any did not."""
        if not self._outboxes:
            raise StokerError("the fleet file has no [[webhooks]], so nobody would be paged")
        page, limits = sample_page(self._fleet, self._simulated), self._limits
        failures = await asyncio.gather(*(outbox.attempt(page, limits.test_attempt_s) for outbox in self._outboxes))
        end = replace(
            page, incident=msgspec.structs.replace(page.incident, closed_at=time.time() + limits.test_lasts_s)
        )
        outcomes = []
        for outbox, failure in zip(self._outboxes, failures, strict=True):
            outcomes.append(f"{outbox.name} failed: {failure}" if failure else f"{outbox.name} took the test page")
            if outbox.entry.format == "pagerduty" and not failure:
                asyncio.get_running_loop().call_later(limits.test_lasts_s, outbox.put, end)
        if any(failures):
            raise StokerError("; ".join(outcomes))
        return outcomes

    async def run(self) -> None:
        """Delivers pages, until cancelled."""
        await asyncio.gather(asyncio.Event().wait(), *(outbox.run() for outbox in self._outboxes))
