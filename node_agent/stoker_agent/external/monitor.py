"""What one worker's server is, and whether it can serve."""

import asyncio
import logging
from contextlib import suppress

from stoker_agent.external.engines.base import Driver, Profile
from stoker_agent.external.engines.vllm import mooncake_engine_ids
from stoker_agent.external.health import Pulse
from stoker_agent.external.meter import Meter
from stoker_agent.external.recognition import DRIVERS, identify
from stoker_agent.external.server import Loading, Server, ServerError, Silent, Unfit, Unreachable
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec
from stoker_core.network import http_url, is_loopback
from stoker_core.protocol import Engine, HandOff, Role

log = logging.getLogger(__name__)

CHECK_EVERY_S = 1.0
GONE_AFTER_S = 60.0  # of silence
DEFAULT_BOOTSTRAP_PORT = 8998
_CHECK_WHILE_OUT_S = 0.25
_HAND_OFF_ENGINES = {HandOff.NIXL: Engine.VLLM, HandOff.MOONCAKE: Engine.VLLM, HandOff.SGLANG: Engine.SGLANG}


class Monitor:
    """It is `ready`, or has an `outage`, or else is loading."""

    def __init__(self, spec: AdapterSpec) -> None:
        self._spec = spec
        self.pulse = Pulse()
        self.meter = Meter(self.pulse.moved)
        self.server: Server | None = None
        self.profile: Profile | None = None
        self.role = spec.role  # that the server really has, as far as it says
        self.engine_ids: tuple[str, ...] = ()
        self.ready = False
        self.outage: str | None = None
        self.unfit = False  # the kind of that outage
        self.has_served = False  # since it was launched or adopted
        self.starts = 1  # as of the last introduction, so that it changes together with `engine_ids`
        self._bootstrap_port = spec.bootstrap_port
        self._introduced = False
        self._wake = asyncio.Event()

    @property
    def driver(self) -> Driver | None:
        return DRIVERS[self.profile.engine] if self.profile else None

    @property
    def bootstrap(self) -> tuple[str, int] | None:
        """As other hosts reach it. vLLM's listens on every address, and SGLang's where its API does."""
        if self.role is not Role.PREFILL or self._spec.hand_off not in (HandOff.MOONCAKE, HandOff.SGLANG):
            return None
        assert self.server and self.profile
        own_host = not is_loopback(self.server.host) or is_loopback(self.profile.listens_on or "")
        port = self._bootstrap_port or self.profile.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        return self.server.host if own_host else self._spec.host, port

    def attach(self, server: Server, role: Role, bootstrap_port: int | None) -> None:
        self.server, self.role, self._bootstrap_port = server, role, bootstrap_port

    def detach(self) -> None:
        """Before a relaunch."""
        self._lose(None, gone=False)
        self.has_served = False
        self.meter.restart()

    def ask_again(self) -> None:
        self._introduced = False

    def wake(self) -> None:
        self._wake.set()

    async def rest(self) -> None:
        await asyncio.sleep(_CHECK_WHILE_OUT_S)
        if self.ready or (self.outage and not self.has_served):
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_EVERY_S - _CHECK_WHILE_OUT_S):
                    await self._wake.wait()
        self._wake.clear()

    async def check(self) -> None:
        try:
            try:
                await self._check()
            except Unreachable:  # one dropped connection is no outage
                await self._check()
        except Loading:
            self._lose(None, gone=True)
        except ServerError as error:
            if isinstance(error, Silent) and self.ready and self.pulse.silent_s < GONE_AFTER_S:
                return  # a stall, if it lasts
            starting = bool(self._spec.command) and not self.has_served and not isinstance(error, Unfit)
            self._lose(None if starting else str(error), gone=isinstance(error, Unreachable))
            self.unfit = isinstance(error, Unfit)
        else:
            if not self.ready:
                log.info("its server is ready, as %s", self.role)
                self.pulse.moved()
            self.pulse.answered()
            self.ready, self.outage, self.unfit, self.has_served = True, None, False, True

    async def _check(self) -> None:
        assert self.server
        if self.driver and self.profile and self._introduced and self.starts == self.meter.odometer.starts:
            await self.driver.check(self.server)
            if not await self.driver.has_changed(self.server, self.profile):
                self.engine_ids = await self._ask_engine_ids(self.server)  # a restart may leave no other trace
                return
        await self._introduce(self.server)

    async def _introduce(self, server: Server) -> None:
        """After any outage, restart or change, since another server may have taken its place."""
        spec = self._spec
        expected = spec.engine or (_HAND_OFF_ENGINES[spec.hand_off] if spec.hand_off else None)
        profile = await identify(server, expected)
        driver = DRIVERS[profile.engine]
        await driver.check(server)
        if spec.updates_weights and not (spec.command or spec.watch_only) and profile.source != spec.source:
            self._lose(None, gone=False)
            log.info("asking its server to load %s", spec.source)
            await driver.update_weights(server, spec.source)
            profile = await identify(server, expected)  # SGLang renames its model
            if profile.source != spec.source:
                raise StokerError(f"{server.url} accepted {spec.source}, but says that it has {profile.source}")
        self.profile, self.role = profile, profile.role or self.role
        await self.meter.follow(server, driver)
        starts = self.meter.odometer.starts
        self.engine_ids = await self._ask_engine_ids(server)
        self.starts, self._introduced = starts, True

    async def _ask_engine_ids(self, server: Server) -> tuple[str, ...]:
        if self._spec.hand_off is not HandOff.MOONCAKE or self._spec.watch_only or not (bootstrap := self.bootstrap):
            return ()
        try:
            return await mooncake_engine_ids(Server(server.session, http_url(*bootstrap)))
        except ServerError as error:
            raise Unfit(str(error)) from None

    def _lose(self, outage: str | None, gone: bool) -> None:
        if outage and outage != self.outage:
            log.warning("%s", outage)
        self.ready, self.outage, self.unfit, self._introduced = False, outage, False, False
        self.meter.lose(gone)
