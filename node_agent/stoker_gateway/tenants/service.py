"""Keys, limits and metering, put together for one gateway."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

import aiohttp

from stoker_fleet.control import GatewaySpec
from stoker_fleet.fleet_file.files import read_secrets
from stoker_fleet.state import NodeStatus
from stoker_fleet.usage import send_credit
from stoker_gateway.backend import Backend
from stoker_gateway.lead_link import lead_link
from stoker_gateway.tenants.door import Door
from stoker_gateway.tenants.keys import KnownKeys
from stoker_gateway.tenants.limits import LimitedBackend
from stoker_gateway.tenants.meter import MeteredBackend
from stoker_gateway.tenants.outbox import Outbox
from stoker_gateway.tenants.sharing import SHARE_EVERY_S, Sharing


class Tenants:
    def __init__(self, spec: GatewaySpec, session: aiohttp.ClientSession, token: str) -> None:
        settings, directory = spec.settings, Path(spec.directory)
        lead = lead_link(spec, session)
        file_keys = read_secrets(settings.api_keys_file) if settings.api_keys_file else []
        self.keys = KnownKeys(spec.node, directory, lead)
        self.door = Door(token, file_keys, settings.require_key, self.keys)
        self.outbox = Outbox(spec.node, directory, partial(send_credit, lead), simulated=spec.simulated)
        self.sharing = Sharing(spec.node)
        self._shares = bool(spec.elects)
        self._limited: LimitedBackend | None = None

    @property
    def warnings(self) -> list[str]:
        return [*self.keys.warnings, *self.outbox.warnings]

    def around(self, backend: Backend) -> Backend:
        """Outside the fleet's own measures: a key that meets its limit is no sign of overload, and pages nobody."""
        metered = MeteredBackend(backend, self.outbox)
        on_spend = self.sharing.spend if self._shares else lambda *_: None
        self._limited = LimitedBackend(metered, self.keys.terms_of, metered.count_refusal, on_spend=on_spend)
        return self._limited

    async def share_limits(self, statuses: Callable[[], list[NodeStatus]]) -> None:
        """Only in a fleet with a `store`."""
        while self._shares and self._limited:
            self.sharing.exchange(statuses(), self._limited.charge)
            await asyncio.sleep(SHARE_EVERY_S)
