"""The node's gateway, as its agent runs and watches it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from stoker_agent.host.polling import CHANGING_POLL_S, POLL_S, POLL_TIMEOUT_S, SILENT_AFTER_S, call
from stoker_agent.host.supervisor import NodeContext, Program, Supervisor
from stoker_core.errors import StokerError
from stoker_core.network import http_url
from stoker_fleet.client.agent_link import LINK_ERRORS, describe_failure
from stoker_fleet.config import GATEWAY_ID, host_and_port
from stoker_fleet.control import (
    GATEWAY_REPORT_PATH,
    GATEWAY_ROUTES_PATH,
    GATEWAY_SHAPES_PATH,
    GatewayPoll,
    GatewaySpec,
    ShapesQuery,
    recent_traffic,
)
from stoker_fleet.fleet_file.exposure import is_secure
from stoker_fleet.gateway_notice import fixed_part
from stoker_fleet.routes import RouteRecord, RoutesQuery
from stoker_fleet.state import GatewayStatus, State
from stoker_fleet.tracing import (
    GATEWAY_CANCEL_PATH,
    GATEWAY_REQUESTS_PATH,
    GATEWAY_TRANSFERS_PATH,
    GATEWAY_TRIAL_PATH,
    RequestCancel,
    RequestRecord,
    RequestsQuery,
    TransferPath,
)
from stoker_fleet.traffic import RequestShape, TrafficSample
from stoker_fleet.trial import TRIAL_PATIENCE_S, Trial

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Answer = TypeVar("Answer")


class ManagedGateway:
    def __init__(self, spec: GatewaySpec, node: NodeContext, session: aiohttp.ClientSession) -> None:
        host, port = host_and_port(spec.settings.url)
        self._url = spec.settings.url
        secure = is_secure(self._url)
        self._local_url = http_url(_LOOPBACK_FOR.get(host, host), port, secure)
        # Whichever address the gateway listens on, its certificate is the node's.
        self._tls_name = host_and_port(spec.nodes[spec.node])[0] if secure else None
        self._node = node
        self._session = session
        self.supervisor = Supervisor(
            Program(GATEWAY_ID, "stoker_gateway", lambda: spec, fixed_part(spec), host, port, plain_http=not secure),
            node,
        )
        self._polling = asyncio.Lock()
        self._heard_pid: int | None = None
        self._heard_s = 0.0
        self._last_poll: GatewayPoll | None = None
        self.traffic: list[TrafficSample] = []

    async def watch(self) -> None:
        while True:
            await self.poll()
            self.supervisor.trim_log()
            await asyncio.sleep(CHANGING_POLL_S if self.status().state is State.LOADING else POLL_S)

    async def stop(self) -> None:
        await self.supervisor.stop()

    async def poll(self) -> None:
        async with self._polling:
            self.traffic = recent_traffic(self.traffic, time.time())
            if (process := self.supervisor.process) is None:
                return
            query = {"since": self.traffic[-1].second if self.traffic else 0}
            try:
                poll = await self._call("GET", GATEWAY_REPORT_PATH, GatewayPoll, params=query)
            except LINK_ERRORS:
                return
            if self._last_poll is None or self._last_poll.report.workers != poll.report.workers:
                self._node.on_change()
            self._heard_pid, self._heard_s, self._last_poll = process.pid, time.monotonic(), poll
            self.traffic = recent_traffic(self.traffic + poll.traffic, time.time())

    async def shapes(self, query: ShapesQuery) -> list[RequestShape]:
        return await self._get(GATEWAY_SHAPES_PATH, query, list[RequestShape])

    async def routes(self, query: RoutesQuery) -> list[RouteRecord]:
        return await self._get(GATEWAY_ROUTES_PATH, query, list[RouteRecord])

    async def requests(self, query: RequestsQuery) -> list[RequestRecord]:
        return await self._post(GATEWAY_REQUESTS_PATH, query, list[RequestRecord])

    async def cancel(self, cancel: RequestCancel) -> RequestRecord | None:
        """None if it was not live."""
        return next(iter(await self._post(GATEWAY_CANCEL_PATH, cancel, list[RequestRecord])), None)

    async def transfers(self) -> list[TransferPath]:
        return await self._post(GATEWAY_TRANSFERS_PATH, None, list[TransferPath])

    async def try_prompt(self, trial: Trial) -> AsyncGenerator[bytes, None]:
        """Each `TrialDelta`, as a line of JSON."""
        url, body = self._local_url + GATEWAY_TRIAL_PATH, msgspec.json.encode(trial)
        timeout = aiohttp.ClientTimeout(sock_connect=POLL_TIMEOUT_S, sock_read=TRIAL_PATIENCE_S)
        with self._reaching():
            async with self._session.post(
                url, data=body, timeout=timeout, raise_for_status=True, server_hostname=self._tls_name
            ) as reply:
                async for line in reply.content:
                    yield line

    async def _get(self, path: str, query: msgspec.Struct, answer_type: type[Answer]) -> Answer:
        with self._reaching():
            return await self._call("GET", path, answer_type, params=msgspec.structs.asdict(query))

    async def _post(self, path: str, body: msgspec.Struct | None, answer_type: type[Answer]) -> Answer:
        with self._reaching():
            return await self._call("POST", path, answer_type, body=body)

    async def _call(self, method: str, path: str, answer_type: type[Answer], **options: Any) -> Answer:
        url = self._local_url + path
        return await call(self._session, method, url, answer_type, server_hostname=self._tls_name, **options)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except LINK_ERRORS as error:
            raise StokerError(f"cannot reach the gateway at {self._url}: {describe_failure(error)}") from error

    def status(self) -> GatewayStatus:
        process, error, poll = self.supervisor.process, self.supervisor.error, self._last_poll
        if process is None or not process.alive:
            return GatewayStatus(self._url, State.DOWN if process or error else State.LOADING, error=error)
        if poll is None or process.pid != self._heard_pid:
            return GatewayStatus(self._url, State.LOADING, process.pid)
        if (silent_s := time.monotonic() - self._heard_s) > SILENT_AFTER_S:
            error = f"it has not answered for {silent_s:.0f} s"
            return GatewayStatus(self._url, State.STALLED, process.pid, poll.started_at, error)
        return GatewayStatus(self._url, State.READY, process.pid, poll.started_at, None, poll.report, poll.at)
