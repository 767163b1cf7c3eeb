"""Chooses where a source's files are taken from: a folder, the store itself, the hub's cache, or the hub."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from stoker_agent.models.files import in_thread
from stoker_agent.models.folder_origin import FolderOrigin
from stoker_agent.models.hub_client import (
    COMMIT,
    HubClient,
    HubSettings,
    HubUnreachableError,
    hub_session,
    hub_settings,
)
from stoker_agent.models.hub_origin import find_commit, open_hub_origin
from stoker_agent.models.origin import Origin
from stoker_core.checkpoint.hub import cached_snapshot, split_revision
from stoker_core.checkpoint.source import local_folder
from stoker_core.errors import StokerError

_COMMIT_WAIT_S = 20.0

Stored = Callable[[], Mapping[str, Path]]  # whole versions by their source


async def staging_name(source: str) -> str:
    """Revisions of one model share it, since they often share files."""
    folder = await in_thread(lambda: local_folder(source))
    return str(folder.absolute()) if folder else split_revision(source)[0]


@asynccontextmanager
async def open_origin(
    source: str, stored: Stored, version_id: str | None = None, *, use_hub_cache: bool = True
) -> AsyncIterator[Origin]:
    if folder := await in_thread(lambda: local_folder(source)):
        yield await in_thread(lambda: FolderOrigin(source, folder))
        return
    repo_id, revision = split_revision(source)
    settings = await in_thread(hub_settings)
    if (
        version_id
        and use_hub_cache
        and (cached := await in_thread(lambda: _cached_version(settings, repo_id, version_id)))
    ):
        yield cached
        return

    async def on_this_host(revision: str) -> Origin | None:
        copies = stored()
        return await in_thread(lambda: _local_copy(repo_id, revision, copies, use_hub_cache))

    if COMMIT.fullmatch(revision) and (origin := await on_this_host(revision)):
        yield origin
        return
    async with hub_session() as session:
        client = HubClient(settings, repo_id, session)
        try:
            commit = await _commit_of(client, repo_id, revision)
        except HubUnreachableError as error:
            if (origin := await on_this_host(revision)) is None:
                raise StokerError(f"{source} is not a folder, and this host has no copy of it; {error}") from error
        else:
            origin = await on_this_host(commit) or await open_hub_origin(client, repo_id, commit)
        yield origin


async def _commit_of(client: HubClient, repo_id: str, revision: str) -> str:
    try:
        async with asyncio.timeout(_COMMIT_WAIT_S):
            return await find_commit(client, repo_id, revision)
    except TimeoutError:
        raise HubUnreachableError(f"the hub has not answered in {_COMMIT_WAIT_S:g} s") from None


def _local_copy(repo_id: str, revision: str, stored: Mapping[str, Path], use_hub_cache: bool) -> Origin | None:
    source = f"{repo_id}@{revision}"
    if source in stored:
        return FolderOrigin(source, stored[source], immutable=True)
    with suppress(StokerError, OSError, ValueError):  # the hub will then say what is wrong with it, if anything is
        if use_hub_cache and (snapshot := cached_snapshot(repo_id, revision)):
            return FolderOrigin(f"{repo_id}@{snapshot.name}", snapshot, immutable=True)
    return None


def _cached_version(settings: HubSettings, repo_id: str, version_id: str) -> Origin | None:
    for snapshot in sorted((settings.cache / f"models--{repo_id.replace('/', '--')}").glob("snapshots/*")):
        with suppress(StokerError, OSError):
            origin = FolderOrigin(f"{repo_id}@{snapshot.name}", snapshot, immutable=True)
            if origin.outline.version_id(origin.outline.checksums) == version_id:
                return origin
    return None
