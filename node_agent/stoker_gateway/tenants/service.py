"""Keys, limits and metering, put together for one gateway."""

from functools import partial
from pathlib import Path

import aiohttp

from stoker_fleet.agent_link import AgentLink
from stoker_fleet.control import GatewaySpec
from stoker_fleet.fleet_file import read_secrets
from stoker_fleet.usage import send_credit
from stoker_gateway.backend import Backend
from stoker_gateway.tenants.door import Door
from stoker_gateway.tenants.keys import KnownKeys
from stoker_gateway.tenants.limits import LimitedBackend
from stoker_gateway.tenants.meter import MeteredBackend
from stoker_gateway.tenants.outbox import Outbox


class Tenants:
    def __init__(self, spec: GatewaySpec, session: aiohttp.ClientSession, token: str) -> None:
        settings, directory, lead_id = spec.settings, Path(spec.directory), spec.lead or next(iter(spec.nodes))
        lead = AgentLink(lead_id, spec.nodes[lead_id], session)
        file_keys = read_secrets(settings.api_keys_file) if settings.api_keys_file else []
        self.keys = KnownKeys(spec.node, directory, lead)
        self.door = Door(token, file_keys, settings.require_key, self.keys)
        self.outbox = Outbox(spec.node, directory, partial(send_credit, lead), simulated=spec.simulated)

    @property
    def warnings(self) -> list[str]:
        return [*self.keys.warnings, *self.outbox.warnings]

    def around(self, backend: Backend) -> Backend:
        """Outside the fleet's own measures: a key that meets its limit is no sign of overload, and pages nobody."""
        metered = MeteredBackend(backend, self.outbox)
        return LimitedBackend(metered, self.keys.terms_of, metered.count_refusal)
