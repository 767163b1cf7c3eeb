"""One external worker: its server's life, and what the agent and the gateways are told."""

import asyncio
import time
from itertools import pairwise

import aiohttp

from stoker_agent.external.child import Child, mentions
from stoker_agent.external.health import UNSEEN_WORK_S
from stoker_agent.external.monitor import GONE_AFTER_S, Monitor
from stoker_agent.external.relay import Relay
from stoker_agent.external.roles import RoleChanger
from stoker_agent.external.server import Server, positive, read_key
from stoker_core.cache_report import KvReport
from stoker_core.errors import StokerError
from stoker_core.external import Ability, AdapterSpec, ExternalReport, external_version, nominal_format
from stoker_core.network import is_loopback
from stoker_core.protocol import (
    PROTOCOL_VERSION,
    Availability,
    Client,
    Duty,
    ExternalOffer,
    Forward,
    Offer,
    Refusal,
    Refused,
    Release,
    Role,
    Submit,
    ToWorker,
    Welcome,
)
from stoker_core.report import WAITING_PHASE, Capacity, Progress, WorkerReport

# For what a server does not tell. They are generous: it has its own queue, and refuses what is too long.
DEFAULT_CONTEXT_TOKENS = 2**20
DEFAULT_KV_TOKENS = 2**24
DEFAULT_MAX_RUNNING = 256
DEFAULT_STEP_TOKENS = 2048
_TICK_S = 0.25


class Adapter:
    def __init__(self, spec: AdapterSpec, token: str, session: aiohttp.ClientSession) -> None:
        self._spec, self._token, self._session = spec, token, session
        self._key = read_key(spec.api_key_file)
        self._duty = Duty(spec.role, spec.availability)
        self.monitor = Monitor(spec)
        self._relay = Relay(self.monitor.pulse.moved, self.monitor.wake)
        self._roles = RoleChanger(spec, self.monitor, self._relaunch if mentions(spec, "role", "kv_role") else None)
        self._child: Child | None = None
        self._loaded_bytes = 0
        self._offered: dict[Client, Offer] = {}
        self._welcoming: set[Client] = set()
        self.may_load = asyncio.Event()
        if not spec.waits_to_load:
            self.may_load.set()
        if spec.url:
            self.monitor.attach(Server(session, spec.url, self._key), spec.role, spec.bootstrap_port)

    async def run(self) -> None:
        """Until cancelled, or until a launched server fails."""
        await self.may_load.wait()
        try:
            if not self._spec.url:
                self._launch(self._duty.role)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.monitor.meter.run())
                tasks.create_task(self._keep_time())
                await self._tend()
        finally:
            if self._child:
                await self._child.stop()

    def set_duty(self, duty: Duty) -> None:
        self._duty = duty
        self._announce()

    @property
    def can_offer(self) -> bool:
        return self.monitor.profile is not None and self._loading is None

    def connect(self, client: Client) -> None:
        self._offered[client] = offer = self._offer()
        client(offer)

    def disconnect(self, client: Client) -> None:
        self._offered.pop(client, None)
        self._welcoming.discard(client)
        self._relay.release_all(client)

    def receive(self, client: Client, message: ToWorker) -> None:
        if isinstance(message, Welcome):
            self._welcoming.add(client)
        elif isinstance(message, Release):
            self._relay.release(client, message.request_id)
        elif isinstance(message, Submit):
            client(Refused(message.request_id, Refusal.INVALID, "an external worker takes no token ids"))
        elif isinstance(message, Forward):
            if refusal := self._refusal():
                client(Refused(message.request_id, *refusal))
            else:
                assert self.monitor.server
                self._relay.forward(client, message, self.monitor.server)

    def report(self) -> WorkerReport:
        monitor, capacity = self.monitor, self._capacity()
        ledger, levels = monitor.meter.ledger, monitor.meter.levels
        running, queued = round(levels.running or 0), round(levels.queued or 0)
        if self._duty.availability is Availability.RETIRING and not self._child:
            running = queued = 0  # its other clients lose nothing when the adapter ends, and must not hold it
        kv = KvReport(prompt_tokens=ledger.prompt_tokens)
        kv.tiers.device.hit_tokens = ledger.cached_tokens
        kv.tiers.host.used_bytes, kv.tiers.host.capacity_bytes = levels.host_bytes or (0, 0)
        return WorkerReport(
            monitor.role,
            self._loading,
            self._duty.availability,
            stalled_s=self._stalled_s,
            version=external_version(self._spec.source),
            gateways=len(self._welcoming),
            running=max(running, self._relay.count - queued),
            queued=queued,
            prefilled_tokens=ledger.prompt_tokens - ledger.cached_tokens,
            generated_tokens=ledger.generated_tokens,
            preemptions=ledger.preemptions,
            kv=kv,
            capacity=capacity if monitor.profile else None,
            warnings=self._warnings(),
            speculation=ledger.speculation(levels),
            external=self._external_report(),
        )

    async def _tend(self) -> None:
        monitor, well_s = self.monitor, time.monotonic()
        while True:
            await monitor.check()
            if not (monitor.outage and monitor.has_served):
                well_s = time.monotonic()
            elif self._child and time.monotonic() - well_s > GONE_AFTER_S:
                raise StokerError(monitor.outage)
            if self._child and self._loading:
                self._loaded_bytes = self._child.loaded_bytes()
            await self._roles.step(self._duty.role, self._relay.count)
            self._announce()
            await monitor.rest()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if self._child:
                self._child.require_alive()
            if self.monitor.ready and not self._roles.acting:
                self.monitor.pulse.tick(_TICK_S, self._patience_s())
            self._announce()

    def _patience_s(self) -> float | None:
        meter, driver = self.monitor.meter, self.monitor.driver
        if driver is None or not (meter.levels.running or meter.levels.queued or self._relay.count):
            return None
        if meter.levels.running or self._relay.mid_answer or (meter.known and self.monitor.role is Role.MIXED):
            return driver.patience_s
        return UNSEEN_WORK_S

    def _launch(self, role: Role) -> None:
        self._child = child = Child(self._spec, role, self._token)
        self._loaded_bytes = 0
        self.monitor.attach(Server(self._session, child.url, self._key), role, child.bootstrap_port)

    async def _relaunch(self, role: Role) -> None:
        assert self._child
        self.monitor.detach()
        self._announce()
        await self._child.stop()
        self._launch(role)

    @property
    def _outage(self) -> str | None:
        return self.monitor.outage or (self._roles.outage if self.monitor.ready else None)

    @property
    def _loading(self) -> Progress | None:
        if not self.may_load.is_set():
            return Progress(WAITING_PHASE)
        return None if self.monitor.ready or self.monitor.outage else Progress("loading", self._loaded_bytes)

    @property
    def _stalled_s(self) -> float | None:
        return self.monitor.pulse.stalled_s if self.monitor.ready else None

    def _refusal(self) -> tuple[Refusal, str] | None:
        if self._spec.watch_only:
            return Refusal.INVALID, "this server is only watched"
        if self._outage or not self.monitor.ready:
            return Refusal.LOST, self._outage or "its server is loading"
        return (Refusal.BUSY, "its server is changing its role") if self._roles.acting else None

    def _announce(self) -> None:
        if self._offered:
            offer = self._offer()
            for client in [client for client, last in self._offered.items() if last != offer]:
                self._offered[client] = offer
                client(offer)

    def _offer(self) -> Offer:
        spec, monitor, capacity = self._spec, self.monitor, self._capacity()
        assert monitor.profile
        profile, availability = monitor.profile, self._duty.availability
        if self._roles.draining and availability is Availability.OPEN:
            availability = Availability.CORDONED
        return Offer(
            PROTOCOL_VERSION,
            spec.id,
            spec.model,
            external_version(spec.source),
            monitor.role,
            nominal_format(spec.source),
            vocab_size=0,
            context_tokens=profile.context_tokens or DEFAULT_CONTEXT_TOKENS,
            kv_tokens=capacity.kv_tokens,
            max_running=capacity.max_running,
            step_tokens=capacity.step_tokens[monitor.role],
            availability=availability,
            stalled=not monitor.ready or bool(self._outage or self._stalled_s),
            external=ExternalOffer(
                profile.engine,
                profile.served_name,
                spec.hand_off,
                monitor.bootstrap,
                monitor.engine_ids,
                monitor.starts,
            ),
        )

    def _capacity(self) -> Capacity:
        profile, driver = self.monitor.profile, self.monitor.driver
        flags = driver.batch_flags if driver else ()
        batch = next((positive(value) for flag, value in pairwise(self._spec.command) if flag in flags), None)
        return Capacity(
            self._spec.max_running or (profile.max_running if profile else None) or DEFAULT_MAX_RUNNING,
            (profile.kv_tokens if profile else None) or self.monitor.meter.levels.kv_tokens or DEFAULT_KV_TOKENS,
            dict.fromkeys(Role, batch or DEFAULT_STEP_TOKENS),
        )

    def _warnings(self) -> list[str]:
        monitor = self.monitor
        warnings = [monitor.meter.warning, self._roles.warning]
        if monitor.ready and monitor.bootstrap and is_loopback(monitor.bootstrap[0]) > is_loopback(self._spec.host):
            host = "{host}" if self._child else self._spec.host
            warnings.append(f"other hosts cannot reach its bootstrap port; start it with --host {host}")
        return [warning for warning in warnings if warning]

    def _external_report(self) -> ExternalReport:
        spec, monitor = self._spec, self.monitor
        profile, kv_share = monitor.profile, monitor.meter.levels.kv_share
        reloads = mentions(spec, "source") if spec.command else bool(monitor.driver and monitor.driver.updates_weights)
        abilities = {Ability.RESTART: bool(spec.command), Ability.ROLE: self._roles.possible, Ability.RELOAD: reloads}
        return ExternalReport(
            monitor.server.url if monitor.server else "",
            launched=not spec.url,
            engine=profile.engine if profile else None,
            engine_version=profile.version if profile else None,
            served_name=profile.served_name if profile else None,
            role_refusal=self._roles.warning,
            weights=profile.source if profile else None,
            hand_off=spec.hand_off,
            known=monitor.meter.known,
            abilities=frozenset(each for each, has in abilities.items() if has and not spec.watch_only),
            outage=self._outage,
            unfit=monitor.unfit,
            kv_share=None if kv_share is None else min(1.0, kv_share),
            starts=monitor.starts,
            pid=self._child.pid if self._child else None,
        )
