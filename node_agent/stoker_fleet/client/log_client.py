"""Reads logs across nodes."""

import asyncio
import difflib
from collections.abc import Iterable

from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.client.agents import Agents, listed
from stoker_fleet.config import AGENT_ID, GATEWAY_ID
from stoker_fleet.logs import LOGS_PATH, LogLine, LogPage, LogQuery

PATIENCE_S = 2.0  # with the last agents, once no other is answering
_LAGGARD_PATIENCE_S = 0.25  # with those that were too slow the last time
_FIRST_SHARE = 4  # times an even share of the lines is what each of many nodes is asked for at first
_FEWEST_LINES = 50

_Outcomes = dict[str, LogPage | StokerError]  # by node


class LogClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._laggards: set[str] = set()

    async def read(self, query: LogQuery) -> LogPage:
        """Raises `StokerError` if no node answers, or none has a log of the target."""
        links = self._links_of(query.target)
        share = query.count if query.after else max(_FEWEST_LINES, _FIRST_SHARE * query.count // len(links))
        share = min(share, query.count)
        outcomes = await self._ask(links, replace(query, count=share))
        if share < query.count and (busy := _cut_short(outcomes, share, query.count)):
            outcomes |= await self._ask([self._agents.links[node] for node in busy], query)

        pages = [each for each in outcomes.values() if isinstance(each, LogPage)]
        failures = [each for each in outcomes.values() if isinstance(each, StokerError)]
        cursor = query.after | {node: place for page in pages for node, place in page.cursor.items()}
        if not pages or (failures and not cursor):
            raise StokerError(listed(failures))
        if not cursor:
            raise self._unknown(query.target or "")
        lines, skipped = _merged(pages), [reason for page in pages for reason in page.skipped]
        if query.after and len(lines) > query.count:
            skipped.append(f"{len(lines) - query.count:,} records came too fast to follow")
        return LogPage(lines[-query.count :], cursor, list(map(str, failures)), skipped)

    def _links_of(self, target: str | None) -> list[AgentLink]:
        """A worker that was added or has retired may be on any node."""
        links = self._agents.links
        if target is None:
            return list(links.values())
        if target in links:
            return [links[target]]
        if target == GATEWAY_ID and self._agents.with_gateways:
            return self._agents.with_gateways
        homes = [node.id for node in self._agents.view().nodes if any(each.id == target for each in node.workers)]
        return [links[node] for node in homes or links]

    async def _ask(self, links: list[AgentLink], query: LogQuery) -> _Outcomes:
        calls = {link.node_id: asyncio.create_task(_ask_one(link, query)) for link in links}
        try:
            pending, answered = set(calls.values()), False
            while pending:
                lagging = all(calls[node].done() or node in self._laggards for node in calls)
                patience_s = (_LAGGARD_PATIENCE_S if lagging else PATIENCE_S) if answered else None
                done, pending = await asyncio.wait(pending, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    break
                answered = answered or any(isinstance(call.result(), LogPage) for call in done)
            slow = {node for node, call in calls.items() if not call.done()}
            self._laggards = (self._laggards - calls.keys()) | slow
            return {
                node: StokerError(f"{node} is slow to answer") if node in slow else call.result()
                for node, call in calls.items()
            }
        finally:
            for call in calls.values():
                call.cancel()

    def _unknown(self, target: str) -> StokerError:
        names = [*self._agents.links, *(worker.id for worker in self._agents.view().workers), GATEWAY_ID, AGENT_ID]
        close = difflib.get_close_matches(target, names, n=3)
        hint = f"did you mean {' or '.join(sorted(close))}?" if close else "give a worker, a node, gateway or agent"
        return StokerError(f"no node has a log of {target!r}; {hint}")


async def _ask_one(link: AgentLink, query: LogQuery) -> LogPage | StokerError:
    own = {link.node_id: query.after[link.node_id]} if link.node_id in query.after else {}
    try:
        return await link.ask(LOGS_PATH, replace(query, after=own), LogPage)
    except StokerError as error:
        return error


def _merged(pages: Iterable[LogPage]) -> list[LogLine]:
    return sorted((line for page in pages for line in page.lines), key=lambda line: line.at)


def _cut_short(outcomes: _Outcomes, share: int, count: int) -> list[str]:
    """The nodes that may have more of the fleet's last `count` lines than the `share` that they gave."""
    pages = {node: page for node, page in outcomes.items() if isinstance(page, LogPage)}
    lines = _merged(pages.values())
    earliest = lines[-count].at if len(lines) >= count else float("-inf")
    return [node for node, page in pages.items() if len(page.lines) >= share and page.lines[0].at >= earliest]
