"""The fleets that one console has opened. Only the one on screen is followed."""

import shlex
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self

from stoker_console.contexts import default_fleet_file, load_contexts
from stoker_core.errors import StokerError
from stoker_fleet.client.bastion import BASTION
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.fleet_file.files import load_fleet


class Connections:
    """The first client is the caller's to follow and close: `stoker up` needs it whatever the console shows."""

    def __init__(self, first: FleetClient, file: Path, readonly: bool = False, name: str | None = None) -> None:
        self._first, self._first_file, self._readonly = first, file.absolute(), readonly
        self._file = self._first_file
        self._bastion = self._first_bastion = BASTION.get()
        self.first_name = self.current = name or _name_of(self._first_file, first.config.name)
        # Sessions last until the console ends, so that a call under way outlives a switch.
        self._sessions, self._following = AsyncExitStack(), AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._following.aclose()
        await self._sessions.aclose()

    def names(self) -> list[str]:
        return list(dict.fromkeys([self.first_name, *load_contexts().fleets]))

    def fleet_option(self) -> str:
        """What a command needs to reach the current fleet."""
        ssh = ["--ssh", self._bastion] if self._bastion else []
        with suppress(StokerError):
            if default_fleet_file().resolve() == self._file.resolve():
                return shlex.join(ssh)
        return shlex.join([*ssh, "--fleet", str(self._file)])

    async def switch(self, name: str) -> FleetClient:
        """Waits for no agent. Raises `StokerError`, and then stays where it was."""
        if name == self.first_name:
            client, file, bastion = self._first, self._first_file, self._first_bastion
        else:
            contexts = load_contexts()
            file, bastion = contexts.file_of(name), contexts.bastions.get(name)
            before = BASTION.set(bastion)
            try:
                client = await self._sessions.enter_async_context(connect(load_fleet(file), self._readonly))
            finally:
                BASTION.reset(before)
        await self._following.aclose()
        if client is not self._first:
            await self._following.enter_async_context(client.following())
        self.current, self._file, self._bastion = name, file, bastion
        return client


def _name_of(file: Path, fleet_name: str) -> str:
    """Its context's, or else its own, kept apart from any context that means another fleet."""
    try:
        fleets = load_contexts().fleets
    except StokerError:  # `:ctx` says what is wrong with it
        return fleet_name
    saved = next((name for name, each in fleets.items() if Path(each).resolve() == file.resolve()), None)
    return saved or (f"{fleet_name}*" if fleet_name in fleets else fleet_name)
