"""Changes a server's role: drain, then switch it in place if it can, or else launch it anew."""

import logging
import time
from collections.abc import Awaitable, Callable

from stoker_agent.external.engines.base import Switch
from stoker_agent.external.monitor import Monitor
from stoker_agent.external.server import ServerError, Unfit
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec
from stoker_core.protocol import Role

log = logging.getLogger(__name__)

SETTLE_S = 1.0  # of rest, for a call that is on its way and for a last pull of KV
DRAIN_S = 300.0
RETRY_AFTER_S = 300.0


class RoleChanger:
    def __init__(
        self,
        spec: AdapterSpec,
        monitor: Monitor,
        relaunch: Callable[[Role], Awaitable[None]] | None,
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._spec = spec
        self._monitor = monitor
        self._relaunch = relaunch
        self._now_s = now_s
        self._began_s: float | None = None
        self._worked_s = 0.0
        self._failed: tuple[Role, float] | None = None
        self._broken: tuple[str, int] | None = None  # why, and in which of the server's starts
        self.acting = False  # the server is being switched or replaced
        self.warning: str | None = None

    @property
    def draining(self) -> bool:
        return self._began_s is not None

    @property
    def possible(self) -> bool:
        return self._can_switch(Role.DECODE) or self._relaunch is not None

    @property
    def outage(self) -> str | None:
        return self._broken[0] if self._broken and self._broken[1] == self._monitor.starts else None

    async def step(self, wanted: Role, open_calls: int) -> None:
        """Called after each check of the server, so about once a second."""
        monitor, now_s = self._monitor, self._now_s()
        if not monitor.ready or self.outage or self._spec.watch_only:
            self._began_s = None
        elif wanted is monitor.role:
            self._began_s = self._failed = self.warning = None
        elif self._failed_lately(wanted):
            self._began_s = None
            self.warning = self.warning or f"it was launched as {wanted}, but its server says that it is {monitor.role}"
        elif not (self._can_switch(wanted) or self._relaunch):
            self._began_s, self.warning = None, f"it stays {monitor.role}: its server cannot be made {wanted} from here"
        elif self._began_s is None:
            log.info("draining, to become %s", wanted)
            self._began_s = self._worked_s = now_s
            self.warning = None
        else:
            overdue = now_s - self._began_s >= DRAIN_S
            if open_calls:
                self._worked_s = now_s
            if overdue or now_s - self._worked_s >= SETTLE_S:
                self.acting = True
                try:
                    await self._change(wanted, overdue)
                finally:
                    self.acting = False

    def _failed_lately(self, wanted: Role) -> bool:
        return self._failed is not None and self._failed[0] is wanted and self._now_s() < self._failed[1]

    def _can_switch(self, wanted: Role) -> bool:
        profile = self._monitor.profile
        return profile is not None and profile.switches_role and Role.MIXED not in (wanted, self._monitor.role)

    async def _change(self, wanted: Role, overdue: bool) -> None:
        monitor = self._monitor
        outcome = await self._switch(wanted) if self._can_switch(wanted) else Switch("it has no switch")
        if outcome.try_again and not overdue:
            return
        self._began_s = None
        if outcome.refusal is None:
            log.info("its server switched to %s", wanted)
            monitor.role = wanted
            monitor.ask_again()
            return
        # Also after a relaunch, in case the command does not give it the role.
        self._failed = (wanted, self._now_s() + RETRY_AFTER_S)
        if self._relaunch:
            log.info("launching its server anew as %s, since: %s", wanted, outcome.refusal)
            await self._relaunch(wanted)
            return
        self.warning = f"its server refused to become {wanted}: {outcome.refusal}"
        log.warning("%s", self.warning)
        if not outcome.safe_to_restore:
            if self._spec.command:
                raise StokerError(self.warning)
            self._broken = (f"{self.warning}; it is not safe to use until it is restarted", monitor.starts)

    async def _switch(self, wanted: Role) -> Switch:
        assert self._monitor.driver and self._monitor.server
        try:
            return await self._monitor.driver.switch_role(self._monitor.server, wanted)
        except ServerError as error:
            return Switch(str(error), safe_to_restore=isinstance(error, Unfit))  # a wrong key changes nothing
