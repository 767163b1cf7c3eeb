"""A simulated host's model store. It holds no files, only a note of which versions it has."""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from stoker_agent.host.machine import Hooks
from stoker_agent.models.routes import store_routes
from stoker_agent.simulation.costs import FAMILY, FETCH_S
from stoker_agent.simulation.sources import Defect, defect_of, version_of
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress
from stoker_fleet.inventory import (
    BY_HAND_PREFIX,
    CancelRequest,
    Holding,
    Inventory,
    PullRequest,
    RemoveRequest,
    Verification,
    VerifyRequest,
)
from stoker_fleet.stored import Pull, SourceFacts, StoredVersion, StoreStatus, Version

log = logging.getLogger(__name__)

_DISK_BYTES = 4 * 10**12
_NOTE_FILE = "simulated-models.json"
_NOTE_FORMAT = 1
_PROGRESS_STEPS = 8
_MAX_PULLS_BY_HAND = 16  # that are listed


class _Note(Struct):
    format: int = _NOTE_FORMAT
    versions: list[StoredVersion] = []
    by_hand: set[str] = set()  # these stay until they are removed


async def take_time(phase: str, total_bytes: int, seconds: float, on_progress: OnProgress) -> None:
    for step in range(_PROGRESS_STEPS):
        on_progress(Progress(phase, total_bytes * step // _PROGRESS_STEPS, total_bytes))
        await asyncio.sleep(seconds / _PROGRESS_STEPS)


class SimulatedStore:
    def __init__(self, node_id: str, directory: Path, slowdown: float, hooks: Hooks) -> None:
        self._node_id = node_id
        self._note_file = directory / _NOTE_FILE
        self._slowdown = slowdown
        self._hooks = hooks
        note = self._read_note()
        self._versions = {stored.version.id: stored for stored in note.versions}
        self._by_hand = note.by_hand
        self._needed: frozenset[str] = frozenset()
        self._pulls: dict[str, Pull] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def status(self) -> StoreStatus:
        versions = [replace(stored, needed=version_id in self._needed) for version_id, stored in self._versions.items()]
        return StoreStatus(versions, list(self._pulls.values()), self._free_bytes())

    def folder(self, version_id: str) -> str | None:
        """A source's name is all that a simulated worker needs."""
        return self._versions[version_id].version.source if version_id in self._versions else None

    def start_pull(self, key: str, source: str, version_id: str | None = None) -> None:
        if key in self._pulls:
            return
        if stored := self._versions.get(version_id or version_of(source).id):
            self._finish(key, stored)
            return
        self._show(Pull(key, source, Progress("starting")))
        self._tasks[key] = asyncio.create_task(self._pull(key, source, version_id))

    def stop_pull(self, key: str) -> None:
        self._pulls.pop(key, None)
        if task := self._tasks.pop(key, None):
            task.cancel()

    def keep(self, version_ids: Collection[str]) -> None:
        pulled = {pull.version.id for pull in self._pulls.values() if pull.version}
        self._needed = frozenset(version_ids)
        if dropped := self._versions.keys() - self._needed - pulled - self._by_hand:
            self._versions = {key: stored for key, stored in self._versions.items() if key not in dropped}
            self._write_note()

    async def describe(self, source: str) -> SourceFacts:
        _check_exists(source)
        return SourceFacts(source, FAMILY, version_of(source).weight_bytes)

    def routes(self) -> list[web.RouteDef]:
        return store_routes(self)

    async def inventory(self) -> Inventory:
        holdings = [
            Holding(
                each.version,
                each.size_bytes,
                each.stored_at,
                needed_by=[self._node_id] if each.needed else [],
                by_hand=each.version.id in self._by_hand,
                damaged_files=[],
            )
            for each in self.status().versions
        ]
        return Inventory(self._node_id, "a simulated disk", self._free_bytes(), holdings, self.status().pulls, None)

    async def pull_by_hand(self, request: PullRequest) -> Pull:
        listed = [pull for key, pull in self._pulls.items() if key.startswith(BY_HAND_PREFIX)]
        if len(listed) >= _MAX_PULLS_BY_HAND:
            self.stop_pull(listed[0].key)
        key = BY_HAND_PREFIX + secrets.token_hex(4)
        self.start_pull(key, request.source)
        self._hooks.journal(self._node_id, f"{request.actor} began a pull of {request.source}")
        return self._pulls[key]

    async def cancel(self, request: CancelRequest) -> None:
        if not request.key.startswith(BY_HAND_PREFIX) or request.key not in self._tasks:
            raise StokerError("that pull has ended, or belongs to an operation")
        self._hooks.journal(self._node_id, f"{request.actor} cancelled the pull of {self._pulls[request.key].source}")
        self.stop_pull(request.key)

    async def verify(self, request: VerifyRequest) -> Verification:
        raise StokerError("a simulated store has no files to verify")

    async def remove(self, request: RemoveRequest) -> None:
        if request.version_id not in self._versions:
            raise StokerError(f"{self._node_id} has no version {request.version_id!r}")
        if request.version_id in self._needed:
            raise StokerError(f"version {request.version_id} is needed by {self._node_id}")
        version = self._versions.pop(request.version_id).version
        self._by_hand.discard(version.id)
        self._write_note()
        self._hooks.journal(self._node_id, f"{request.actor} removed version {version.id} of {version.source}")

    def close(self) -> None:
        """Pulls end with their agent."""
        for key in list(self._pulls):
            self.stop_pull(key)

    async def _pull(self, key: str, source: str, version_id: str | None) -> None:
        try:
            version = await self._fetch(source, version_id, lambda progress: self._show(Pull(key, source, progress)))
        except StokerError as error:
            self._show(replace(self._pulls[key], error=str(error)))
        else:
            self._finish(key, StoredVersion(version, version.weight_bytes, time.time()))
        del self._tasks[key]

    def _finish(self, key: str, stored: StoredVersion) -> None:
        version = stored.version
        self._versions[version.id] = stored
        if key.startswith(BY_HAND_PREFIX):
            self._by_hand.add(version.id)
        self._write_note()
        self._show(Pull(key, version.source, Progress("stored", stored.size_bytes, stored.size_bytes), version))

    async def _fetch(self, source: str, version_id: str | None, on_progress: OnProgress) -> Version:
        _check_exists(source)
        version, fetch_s = version_of(source), FETCH_S * self._slowdown
        if version_id not in (None, version.id):
            raise StokerError(f"{source} holds version {version.id}, not {version_id}")
        if version.weight_bytes > self._free_bytes():
            raise StokerError(f"the simulated disk has no room for {source}")
        await take_time("downloading", version.weight_bytes, 0.8 * fetch_s, on_progress)
        await take_time("verifying", version.weight_bytes, 0.2 * fetch_s, on_progress)
        if defect_of(source) is Defect.CORRUPT:
            raise StokerError(f"{source}: the checksum of model-00003-of-00008.safetensors does not match (simulated)")
        return version

    def _show(self, pull: Pull) -> None:
        self._pulls[pull.key] = pull
        self._hooks.on_change()

    def _free_bytes(self) -> int:
        return _DISK_BYTES - sum(stored.size_bytes for stored in self._versions.values())

    def _read_note(self) -> _Note:
        """Whatever is missing from it is merely fetched again."""
        try:
            note = msgspec.json.decode(self._note_file.read_bytes(), type=_Note)
        except (OSError, msgspec.DecodeError):
            return _Note()
        return note if note.format == _NOTE_FORMAT else _Note()

    def _write_note(self) -> None:
        draft = self._note_file.with_suffix(".tmp")
        try:
            draft.write_bytes(msgspec.json.encode(_Note(_NOTE_FORMAT, list(self._versions.values()), self._by_hand)))
            draft.replace(self._note_file)
        except OSError as error:
            log.warning("cannot write %s: %s", self._note_file, error.strerror)


def _check_exists(source: str) -> None:
    if defect_of(source) is Defect.MISSING:
        raise StokerError(f"there is no model {source} (simulated)")
