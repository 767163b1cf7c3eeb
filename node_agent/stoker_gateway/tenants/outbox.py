"""Usage on its way to the lead. It is saved each second, so it waits out the lead's absence and survives a crash."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker_core.errors import StokerError
from stoker_fleet.saved import read_saved, save
from stoker_fleet.usage import MAX_CREDIT_BYTES, MAX_CREDIT_ROWS, Credit, Use

log = logging.getLogger(__name__)

OUTBOX_FILE = "gateway-usage.json"
SIMULATED_OUTBOX_FILE = "simulated-gateway-usage.json"
OUTBOX_VERSION = 1
MAX_WAITING_ROWS = 10_000  # after which a key's use of a model is added to its last row, whatever the minute
_PAUSE_S = 1.0
_PARTING_S = 1.0
_WARN_AFTER_S = 60.0


class _Saved(Struct):
    version: int
    sealed: Credit | None
    waiting: list[Use]


class Outbox:
    def __init__(
        self,
        node_id: str,
        directory: Path,
        send: Callable[[Credit], Awaitable[None]],
        now: Callable[[], float] = time.time,
        *,
        simulated: bool = False,
    ) -> None:
        self._path = directory / (SIMULATED_OUTBOX_FILE if simulated else OUTBOX_FILE)
        self._send = send
        self._now = now
        self._source, self._serial = f"gateway-{node_id}-{secrets.token_hex(8)}", 0
        saved = self._restore()
        self._sealed = saved.sealed  # it may have arrived, so it keeps its source and serial, and never changes
        self._waiting = saved.waiting
        self._latest = _by_labels(self._waiting)
        self._unsaved = False
        self._saving = asyncio.Lock()
        self._save_error: str | None = None
        self._send_error: tuple[float, str] | None = None  # since when, and why

    @property
    def warnings(self) -> list[str]:
        warnings = [f"a crash of the gateway would lose usage: {self._save_error}"] if self._save_error else []
        if self._send_error and self._now() - self._send_error[0] > _WARN_AFTER_S:
            warnings.append(f"usage is waiting at the gateway: {self._send_error[1]}")
        return warnings

    def open_use(self, key: str, tenant: str, model: str) -> Use:
        """This minute's, to be added to before anything is awaited."""
        now, use = self._now(), self._latest.get((key, tenant, model))
        if use is None or (use.at // 60 != now // 60 and len(self._waiting) < MAX_WAITING_ROWS):
            use = self._latest[key, tenant, model] = Use(now, key, tenant, model)
            self._waiting.append(use)
        self._unsaved = True
        return use

    async def run(self) -> None:
        """Until cancelled. Saving has a loop of its own, since a lead that hangs holds up the other."""
        await asyncio.gather(_repeat(self.save), _repeat(self.deliver))

    async def close(self) -> None:
        await self.save()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.deliver(), _PARTING_S)

    async def deliver(self) -> None:
        """What waits now. Whatever the lead does not take stays for the next call."""
        for _ in range(2 + len(self._waiting) // MAX_CREDIT_ROWS):
            if (credit := self._sealed or self._seal()) is None:
                break
            await self.save()  # first, or the next process would send the same uses under another serial
            try:
                await self._send(credit)
            except StokerError as error:
                self._send_error = (self._send_error[0] if self._send_error else self._now(), str(error))
                return
            self._sealed, self._send_error, self._unsaved = None, None, True

    async def save(self) -> None:
        await asyncio.shield(self._save())  # the lock must be held for as long as the thread writes

    async def _save(self) -> None:
        async with self._saving:
            if not self._unsaved:
                return
            data, self._unsaved = msgspec.json.encode(_Saved(OUTBOX_VERSION, self._sealed, self._waiting)), False
            try:
                await asyncio.to_thread(save, self._path, data)
                self._save_error = None
            except StokerError as error:
                self._save_error, self._unsaved = str(error), True
                with suppress(OSError):
                    self._path.unlink()  # what it holds is about to be sent, and must not be billed again

    def _seal(self) -> Credit | None:
        if not self._waiting:
            return None
        self._serial += 1
        credit = Credit(self._source, self._serial, self._waiting[:MAX_CREDIT_ROWS])
        while len(msgspec.json.encode(credit)) >= MAX_CREDIT_BYTES:
            del credit.uses[len(credit.uses) // 2 :]
        del self._waiting[: len(credit.uses)]
        self._sealed, self._latest, self._unsaved = credit, _by_labels(self._waiting), True
        return credit

    def _restore(self) -> _Saved:
        try:
            if saved := read_saved(self._path, _Saved, OUTBOX_VERSION):
                return saved
        except StokerError as error:
            aside = self._path.with_suffix(".unread")
            log.warning("%s; its usage is not billed, and it is kept as %s", error, aside)
            with suppress(OSError):
                self._path.replace(aside)
        return _Saved(OUTBOX_VERSION, None, [])


def _by_labels(uses: list[Use]) -> dict[tuple[str, str, str], Use]:
    return {(use.key, use.tenant, use.model): use for use in uses}


async def _repeat(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await work()
        await asyncio.sleep(_PAUSE_S)
