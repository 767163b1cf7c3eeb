"""Reads and triages incidents. The lead keeps them all, but for its own death, which another agent keeps."""

from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.client.agents import Agents, each, listed, operator_name
from stoker_fleet.incident import FIND_PATH, TEST_PAGE_PATH, TRIAGE_PATH, Incident, IncidentsQuery, Triage, was_open_in

_TEST_PAGE_TIMEOUT_S = 30.0


class IncidentClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def find(self, query: IncidentsQuery) -> list[Incident]:
        """Of every agent that keeps any; for one that does not answer, those that it last told of."""
        links, lead_id = self._agents.links.values(), self._agents.lead_id
        keepers = [link for link in links if link.node_id == lead_id or not link.status or link.status.incidents]
        answers, failures = await each(link.ask(FIND_PATH, query, list[Incident]) for link in keepers)
        found = {incident.id: incident for incident in self._agents.view().incidents if was_open_in(incident, query)}
        if not answers and not found:
            raise StokerError(f"no agent that keeps incidents answers: {listed(failures)}")
        found |= {incident.id: incident for answer in answers for incident in answer}
        return sorted(found.values(), key=lambda incident: -incident.opened_at)[: query.count]

    async def triage(self, triage: Triage) -> None:
        known = [incident for incident in self._agents.view().incidents if incident.id == triage.incident_id]
        known = known or [each for each in await self.find(IncidentsQuery(1000)) if each.id == triage.incident_id]
        if not known:
            raise StokerError(f"there is no incident {triage.incident_id!r}")
        keeper = self._agents.links.get(known[0].reported_by, self._agents.lead)
        await keeper.post(TRIAGE_PATH, replace(triage, actor=operator_name()))

    async def send_test_page(self) -> list[str]:
        """From the lead, as real pages are; or if that is down, from the first agent that is not."""
        lead = self._agents.links[self._agents.lead_id]
        other = next((link for link in self._agents.links.values() if link.status and not link.error), None)
        sender = other if lead.error and other else lead
        try:
            return await sender.ask(TEST_PAGE_PATH, operator_name(), list[str], _TEST_PAGE_TIMEOUT_S)
        except UnreachableError as error:
            raise StokerError(f"the test page may not have been sent: {error}") from error
