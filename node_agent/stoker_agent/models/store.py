"""One node's use of its host's model store."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from msgspec.structs import replace

from stoker_agent.models.catalog import Catalog, Entry
from stoker_agent.models.files import explain
from stoker_agent.models.folder_origin import HEAD_FAMILY
from stoker_agent.models.lending import Lender
from stoker_agent.models.peer_wire import Want
from stoker_agent.models.peers import DEFAULT_BYTES_PER_S, Peers
from stoker_agent.models.pulling import stage
from stoker_agent.models.routes import store_routes
from stoker_agent.models.sharing import Sharing
from stoker_agent.models.shelf import Shelf
from stoker_agent.models.sources import open_origin, staging_name
from stoker_agent.models.staging import staging_for
from stoker_agent.models.survey import Survey
from stoker_agent.models.verifying import discard, find_bad_blobs
from stoker_core.errors import StokerError
from stoker_core.report import WAITING_PHASE, OnProgress, Progress
from stoker_fleet.inventory import (
    BY_HAND_PREFIX,
    CancelRequest,
    Inventory,
    PullRequest,
    RemoveRequest,
    Verification,
    VerifyRequest,
)
from stoker_fleet.stored import Pull, SourceFacts, StoreStatus, Version

log = logging.getLogger(__name__)

MAX_FETCHING_PULLS = 2
MAX_UNFINISHED_PULLS = 16
MAX_LISTED_PULLS = 64
_MAX_LISTED_PULLS_BY_HAND = 8  # of those that have ended
_DESCRIBE_WAIT_S = 50.0
_NOTIFY_SPACING_S = 0.1
_SAVE_RETRY_S = 5.0

Result = TypeVar("Result")


class DiskModelStore:
    def __init__(
        self,
        root: Path,
        node_id: str,
        on_change: Callable[[], None] = lambda: None,
        *,
        journal: Callable[[str, str], None] = lambda subject, text: None,
        peers: Peers | None = None,
    ) -> None:
        """Raises `StokerError` if `root` holds a store that cannot be read."""
        self._shelf = Shelf(root.absolute())
        self._node_id, self._on_change, self._journal = node_id, on_change, journal
        self._loop = asyncio.get_running_loop()
        self._clerk = ThreadPoolExecutor(1, "model-store")  # changes wait for a lock and the disk, and keep their order
        self._survey = Survey(self._shelf)
        rate = peers.bytes_per_s if peers else DEFAULT_BYTES_PER_S
        self._lender = Lender(self._shelf.blobs, lambda: self._survey.current().catalog, rate)
        self._sharing = (
            Sharing(node_id, peers, self._lender, self._stored_by_source) if peers and peers.others else None
        )
        self._pulls: dict[str, Pull] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._fetching = asyncio.Semaphore(MAX_FETCHING_PULLS)
        self._claims: list[str] | None = None  # until `keep` is first called, those of the last agent hold
        self._verification: Verification | None = None
        self._notice_due = self._retry_due = False
        self._requests = dict(self._survey.catalog.holder(node_id).requests)
        for key, request in self._requests.items():
            self.start_pull(key, request.source)
        self._save_needs()

    def status(self) -> StoreStatus:
        survey = self._survey.current()
        return StoreStatus(
            survey.whole_versions, list(self._pulls.values()), survey.free_bytes, self._sharing is not None
        )

    def folder(self, version_id: str) -> str | None:
        return self._survey.current().folders.get(version_id)

    def start_pull(self, key: str, source: str, version_id: str | None = None) -> None:
        if key in self._pulls:
            return
        self._make_room_in_list()
        self._pulls[key] = Pull(key, source, Progress(WAITING_PHASE))
        if sum(map(_is_running, self._pulls.values())) > MAX_UNFINISHED_PULLS:
            self._update(key, error=f"{self._node_id} already has {MAX_UNFINISHED_PULLS} pulls under way")
        else:
            self._start(key, self._run_pull(key, source, version_id))
        self._changed()

    def stop_pull(self, key: str) -> None:
        if self._pulls.pop(key, None):
            if task := self._tasks.pop(key, None):
                task.cancel()
            self._requests.pop(key, None)
            self._save_needs()
            self._changed()

    def keep(self, version_ids: Collection[str]) -> None:
        """Saved in the background, before any later change."""
        if (claims := sorted(set(version_ids))) != self._claims:
            self._claims = claims
            self._save_needs()

    async def describe(self, source: str) -> SourceFacts:
        try:
            async with asyncio.timeout(_DESCRIBE_WAIT_S), open_origin(source, self._stored_by_source) as origin:
                if origin.outline.facts.family == HEAD_FAMILY:
                    raise StokerError(f"{source} is an EAGLE-3 head, which drafts for a model and cannot be served")
                return origin.outline.facts
        except TimeoutError:
            raise StokerError(f"{source} could not be checked within {_DESCRIBE_WAIT_S:g} s") from None
        except OSError as error:
            raise StokerError(f"cannot read {explain(error)}") from error

    def routes(self) -> list[web.RouteDef]:
        return [*store_routes(self), *self._lender.routes()]

    async def inventory(self) -> Inventory:
        """As it is once every earlier change has been saved."""
        await self._loop.run_in_executor(self._clerk, lambda: None)
        survey = self._survey.renewed()
        store_id, pulls = survey.catalog.store_id or self._node_id, list(self._pulls.values())
        return Inventory(store_id, str(self._shelf.root), survey.free_bytes, survey.holdings, pulls, self._verification)

    async def pull_by_hand(self, request: PullRequest) -> Pull:
        for key, earlier in self._requests.items():
            if earlier.source == request.source:
                return self._pulls[key]
        key = BY_HAND_PREFIX + secrets.token_hex(4)
        self.start_pull(key, request.source)
        if (pull := self._pulls[key]).error:
            raise StokerError(pull.error)
        self._requests[key] = request
        self._journal(self._node_id, f"{request.actor} began a pull of {request.source}")
        await asyncio.wait([self._save_needs()])
        return pull

    async def cancel(self, request: CancelRequest) -> None:
        if request.key not in self._requests:
            raise StokerError("that pull has ended, or belongs to an operation")
        self._journal(self._node_id, f"{request.actor} cancelled the pull of {self._requests[request.key].source}")
        self.stop_pull(request.key)

    async def verify(self, request: VerifyRequest) -> Verification:
        if self._verification and self._verification.key in self._tasks:
            raise StokerError(f"{self._node_id} is already verifying its store")
        catalog = self._survey.renewed().catalog
        entries = [self._find(catalog, request.version_id)] if request.version_id else list(catalog.versions.values())
        self._verification = Verification(f"verify-{secrets.token_hex(4)}", Progress("verifying"))
        self._start(self._verification.key, self._run_verification(self._verification, entries, request.actor))
        return self._verification

    async def remove(self, request: RemoveRequest) -> None:
        def drop(catalog: Catalog) -> Version:
            entry = self._find(catalog, request.version_id)
            fleet_nodes = {self._node_id, *request.fleet_nodes}
            if nodes := [node for node in catalog.needed_by(request.version_id) if node in fleet_nodes]:
                raise StokerError(f"version {request.version_id} is needed by {', '.join(nodes)}")
            return catalog.versions.pop(entry.version.id).version

        async def drop_and_record() -> None:
            version = await self._change(drop)
            self._journal(self._node_id, f"{request.actor} removed version {version.id} of {version.source}")

        await asyncio.shield(drop_and_record())

    async def _run_pull(self, key: str, source: str, version_id: str | None) -> None:
        task = asyncio.current_task()
        ending: dict[str, object]

        def show(progress: Progress) -> None:
            if self._tasks.get(key) is task:
                self._update(key, progress=progress)

        try:
            with _failures_explained():
                version = await self._pull(key, source, version_id, self._from_any_thread(show))
            ending = {"version": version, "progress": Progress("stored", version.weight_bytes, version.weight_bytes)}
            outcome = f"stored version {version.id}"
        except StokerError as error:
            ending, outcome = {"error": str(error)}, f"failed: {error}"
        if self._tasks.get(key) is not task:  # it was stopped, and its key may be another pull's by now
            return
        del self._tasks[key]
        self._update(key, **ending)
        if request := self._requests.pop(key, None):
            self._journal(self._node_id, f"the pull of {source} by {request.actor} {outcome}")
            self._save_needs()

    async def _pull(self, key: str, source: str, version_id: str | None, on_progress: OnProgress) -> Version:
        def take_stored(catalog: Catalog) -> Version | None:
            entry = catalog.versions.get(version_id or "")
            if entry is None or self._shelf.damaged_files(entry):
                return None
            catalog.note_pull(entry, self._node_id, key, by_hand=False)
            return entry.version

        def install(catalog: Catalog) -> None:
            self._shelf.install(entry, staging.folder)
            if earlier := catalog.versions.get(entry.version.id):
                entry.stored_at, entry.by_hand = earlier.stored_at, earlier.by_hand
            catalog.repairs += 1
            catalog.note_pull(entry, self._node_id, key, by_hand=key.startswith(BY_HAND_PREFIX))

        def note_sender(node_id: str) -> None:
            if (pull := self._pulls.get(key)) and node_id not in pull.senders:
                self._update(key, senders=(*pull.senders, node_id))

        if version := await self._change(take_stored):
            return version
        async with self._fetching, staging_for(self._shelf, await staging_name(source), on_progress) as staging:
            if version_id and (version := await self._change(take_stored)):  # by the pull that this one waited for
                return version
            if self._sharing:
                async with self._sharing.staged(Want(source, version_id), staging, on_progress, note_sender) as entry:
                    await self._change(install)
            else:
                entry = await stage(source, version_id, staging, self._stored_by_source, on_progress)
                await self._change(install)
        return entry.version

    async def _run_verification(self, verification: Verification, entries: list[Entry], actor: str) -> None:
        def show(progress: Progress) -> None:
            if verification.key in self._tasks:
                self._verification = replace(verification, progress=progress)

        def record(catalog: Catalog) -> dict[str, list[str]]:
            discard(bad_blobs, self._shelf)
            catalog.repairs += len(bad_blobs)
            kept = (entry for entry in entries if entry.version.id in catalog.versions)
            return {entry.version.id: self._shelf.damaged_files(entry) for entry in kept}

        try:
            with _failures_explained():
                bad_blobs = await find_bad_blobs(self._shelf, entries, self._from_any_thread(show))
                found = await self._change(record)
            self._verification = replace(verification, damaged_files=found)
            outcome = ", ".join(f"{name} is {'damaged' if files else 'whole'}" for name, files in found.items())
        except StokerError as error:
            self._verification = replace(verification, error=str(error))
            outcome = str(error)
        self._tasks.pop(verification.key)
        self._journal(self._node_id, f"{actor} verified the model store: {outcome or 'it is empty'}")

    def _change(self, change: Callable[[Catalog], Result]) -> asyncio.Future[Result]:
        """Every change also saves what this node needs, as it stood when the change was asked for."""
        claims, listed, requests = self._claims, set(self._pulls), dict(self._requests)

        def run() -> Result:
            with self._shelf.changing() as catalog:
                holder = catalog.holder(self._node_id)
                holder.requests = requests
                if claims is not None:
                    holder.claims = claims
                holder.pulled = {key: version_id for key, version_id in holder.pulled.items() if key in listed}
                return change(catalog)

        def look_again(_: object) -> None:
            self._survey.expire()
            self._changed()

        changing = self._loop.run_in_executor(self._clerk, run)
        changing.add_done_callback(look_again)
        return changing

    def _save_needs(self) -> asyncio.Future[None]:
        def retry() -> None:
            self._retry_due = False
            self._save_needs()

        def check(saving: asyncio.Future[None]) -> None:
            if not saving.cancelled() and (error := saving.exception()) and not self._retry_due:
                log.warning("%s", error)
                self._retry_due = True
                self._loop.call_later(_SAVE_RETRY_S, retry)

        saving = self._change(lambda _: None)
        saving.add_done_callback(check)
        return saving

    def _find(self, catalog: Catalog, version_id: str) -> Entry:
        if version_id not in catalog.versions:
            raise StokerError(f"{self._node_id} has no version {version_id!r}")
        return catalog.versions[version_id]

    def _stored_by_source(self) -> dict[str, Path]:
        survey = self._survey.renewed()
        return {each.version.source: Path(survey.folders[each.version.id]) for each in survey.whole_versions}

    def _make_room_in_list(self) -> None:
        ended = [key for key, pull in self._pulls.items() if not _is_running(pull)]
        for key in [key for key in ended if key.startswith(BY_HAND_PREFIX)][:-_MAX_LISTED_PULLS_BY_HAND]:
            self.stop_pull(key)
        if len(self._pulls) >= MAX_LISTED_PULLS:
            self.stop_pull(next(key for key in ended if key in self._pulls))

    def _start(self, key: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = self._loop.create_task(work)

    def _update(self, key: str, **changes: Any) -> None:
        self._pulls[key] = replace(self._pulls[key], **changes)
        self._changed()

    def _from_any_thread(self, show: OnProgress) -> OnProgress:
        def forward(progress: Progress) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(show, progress)

        return forward

    def _changed(self) -> None:
        def notify() -> None:
            self._notice_due = False
            self._on_change()

        if not self._notice_due:
            self._notice_due = True
            self._loop.call_later(_NOTIFY_SPACING_S, notify)


def _is_running(pull: Pull) -> bool:
    return pull.version is None and pull.error is None


@contextmanager
def _failures_explained() -> Iterator[None]:
    """A rollout waits for its pull, so even a bug must end it."""
    try:
        yield
    except StokerError:
        raise
    except OSError as error:
        raise StokerError(explain(error)) from error
    except Exception as error:
        log.exception("the model store failed")
        raise StokerError(f"the model store failed with {type(error).__name__}; see the agent's log") from error
