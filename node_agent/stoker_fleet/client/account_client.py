"""Reads usage, and reads and changes API keys, through the lead."""

from stoker_fleet.api_keys import (
    SPREAD_WAIT_S,
    KeyChange,
    KeyCreation,
    KeyList,
    KeyRevocation,
    KeyTerms,
    Opening,
    digest_of,
    new_key,
)
from stoker_fleet.client.agent_link import CALL_TIMEOUT_S
from stoker_fleet.client.agents import Agents, operator_name
from stoker_fleet.control import READ_PREFIX
from stoker_fleet.usage_report import UsageQuery, UsageReport

USAGE_PATH = f"{READ_PREFIX}usage"
KEYS_PATH = f"{READ_PREFIX}keys"
RING_PATH = "/v1/keys/ring"  # for gateways
CREATE_PATH = "/v1/keys/create"
REVOKE_PATH = "/v1/keys/revoke"
OPEN_PATH = "/v1/keys/open"
_REPORT_TIMEOUT_S = 30.0


class AccountClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def usage(self, query: UsageQuery) -> UsageReport:
        return await self._agents.lead.ask(USAGE_PATH, query, UsageReport, _REPORT_TIMEOUT_S)

    async def keys(self) -> KeyList:
        return await self._agents.lead.ask(KEYS_PATH, None, KeyList)

    async def create_key(self, terms: KeyTerms) -> tuple[str, KeyChange]:
        key_id, secret = new_key()
        return secret, await self._change(CREATE_PATH, KeyCreation(key_id, digest_of(secret), terms, operator_name()))

    async def revoke_key(self, key_id: str) -> KeyChange:
        return await self._change(REVOKE_PATH, KeyRevocation(key_id, operator_name()))

    async def stop_requiring_keys(self) -> KeyChange:
        return await self._change(OPEN_PATH, Opening(operator_name()))

    async def _change(self, path: str, body: object) -> KeyChange:
        return await self._agents.lead.ask(path, body, KeyChange, SPREAD_WAIT_S + CALL_TIMEOUT_S)
