"""The connection to whichever agent leads, in a fleet with a `store`."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import aiohttp

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import CALL_TIMEOUT_S, AgentLink, Answer, UnreachableError
from stoker_fleet.leadership import LEADERSHIP_PATH, NOT_THE_LEAD, Leadership

FAILOVER_S = 10.0  # how long a call waits for there to be a lead
_PROBE_TIMEOUT_S = 3.0
_WATCH_S = 1.0
_TRUSTED_S = 2.0  # less than a lease lasts
_LEAST_PAUSE_S, _PAUSE_PER_AGENT_S = 0.25, 0.02


class ElectedLink(AgentLink):
    """For `ask` and `post`. A call is sent again only if it went to an agent that does not lead, and so did nothing."""

    def __init__(self, urls: Callable[[], Mapping[str, str]], preferred: str, session: aiohttp.ClientSession) -> None:
        """`urls` gives each agent's, by node id. It is asked at each search, since nodes may join."""
        super().__init__(preferred, "", session)
        self._urls = urls
        self._known: AgentLink | None = None
        self._confirmed_s = 0.0

    async def ask(
        self, path: str, body: object, answer_type: type[Answer], timeout_s: float = CALL_TIMEOUT_S
    ) -> Answer:
        give_up_s = time.monotonic() + min(timeout_s, FAILOVER_S)
        while True:
            lead = self._known = await self._still_known() or await self._find(give_up_s)
            self.node_id, self.url = lead.node_id, lead.url
            try:
                return await self._ask_while_it_leads(lead, path, body, answer_type, timeout_s)
            except UnreachableError as error:
                self._known = None if self._known is lead else self._known
                misdirected = getattr(error.__cause__, "status", None) == NOT_THE_LEAD
                never_sent = isinstance(error.__cause__, aiohttp.ClientConnectorError)
                if not (misdirected or never_sent) or time.monotonic() >= give_up_s:
                    raise
            await asyncio.sleep(_LEAST_PAUSE_S)

    async def _still_known(self) -> AgentLink | None:
        """A call to a lead that has frozen since could not be sent again, so after a pause it is asked first."""
        lead = self._known
        if lead is None or time.monotonic() - self._confirmed_s < _TRUSTED_S or await self._leads(lead, _WATCH_S):
            return lead
        return None

    async def _leads(self, link: AgentLink, timeout_s: float) -> bool:
        with suppress(StokerError):
            if (await _probe(link, timeout_s)).acting:
                self._confirmed_s = time.monotonic()
                return True
        return False

    async def _ask_while_it_leads(
        self, lead: AgentLink, path: str, body: object, answer_type: type[Answer], timeout_s: float
    ) -> Answer:
        """A lead that is frozen or cut off closes no connection, and some calls would wait a minute for it."""
        call = asyncio.create_task(lead.ask(path, body, answer_type, timeout_s))
        watch = asyncio.create_task(self._successor_of(lead))
        try:
            await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                return call.result()
            self._known = watch.result()
            raise UnreachableError(f"{lead.node_id} did not answer, and {self._known.node_id} leads now")
        finally:
            call.cancel()
            watch.cancel()
            await asyncio.gather(call, watch, return_exceptions=True)

    async def _successor_of(self, lead: AgentLink) -> AgentLink:
        while True:
            await asyncio.sleep(_WATCH_S)
            if await self._leads(lead, _PROBE_TIMEOUT_S):
                continue
            with suppress(UnreachableError):
                return await self._find(time.monotonic() + FAILOVER_S, but=lead.node_id)

    async def _find(self, give_up_s: float, but: str = "") -> AgentLink:
        """It gives up at once if no agent could be elected."""
        links = [AgentLink(node_id, url, self._session) for node_id, url in self._urls().items() if node_id != but]
        pause_s = max(_LEAST_PAUSE_S, len(links) * _PAUSE_PER_AGENT_S)
        reports: dict[str, Leadership | StokerError] = {}

        async def ask_until_it_leads(link: AgentLink) -> AgentLink | None:
            while True:
                try:
                    report = reports[link.node_id] = await _probe(link, _PROBE_TIMEOUT_S)
                    if report.acting:
                        return link
                except StokerError as error:
                    reports[link.node_id] = error
                await asyncio.sleep(pause_s)
                able = (each for each in reports.values() if isinstance(each, Leadership) and not each.store_error)
                if len(reports) == len(links) and not any(able):
                    return None

        asking = [asyncio.create_task(ask_until_it_leads(link)) for link in links]
        try:
            left_s = give_up_s - time.monotonic()
            if asking:
                await asyncio.wait(asking, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        if lead := next(filter(None, (task.result() for task in asking if not task.cancelled())), None):
            self._confirmed_s = time.monotonic()
            return lead
        raise UnreachableError(_why_none(reports))


async def _probe(link: AgentLink, timeout_s: float) -> Leadership:
    return await link.ask(LEADERSHIP_PATH, None, Leadership, timeout_s)


def _why_none(reports: dict[str, Leadership | StokerError]) -> str:
    answers = [each for each in reports.values() if isinstance(each, Leadership)]
    if not answers:
        return f"no agent says who leads: {next(iter(reports.values()), 'none answers')}"
    if all(each.store_error for each in answers):
        return f"nobody leads: {answers[0].store_error}"
    last = max(answers, key=lambda each: each.epoch).lead
    return f"no lead answers; the last to hold the lease is {last}" if last else "nobody leads yet"
