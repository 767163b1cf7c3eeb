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
from stoker_core.host import expand_home

_COMMIT_WAIT_S = 20.0

Stored = Callable[[], Mapping[str, Path]]  # whole versions by their source


async def staging_name(source: str) -> str:
    """Revisions of one model share it, since they often share files."""
    if await in_thread(lambda: is_hub_id(source)):
        return split_revision(source)[0]
    return str(expand_home(source).absolute())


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


def is_hub_id(source: str) -> bool:
    """Reads the disk."""
    try:
        return local_folder(source) is None and bool(split_revision(source))
    except StokerError:
        return False


async def pinned(source: str) -> str | None:
    """A hub id with its commit. None if the hub cannot be reached."""
    repo_id, revision = split_revision(source)
    if COMMIT.fullmatch(revision):
        return source
    settings = await in_thread(hub_settings)
    async with hub_session() as session:
        with suppress(HubUnreachableError):
            return f"{repo_id}@{await _commit_of(HubClient(settings, repo_id, session), repo_id, revision)}"
    return None


async def is_on_this_host(source: str, stored: Mapping[str, Path], version_id: str | None = None) -> bool:
    """Of a hub id: whether the store or the hub's cache has it. Asks nothing of the hub."""
    repo_id, revision = split_revision(source)
    if version_id:
        return await in_thread(lambda: _cached_version(hub_settings(), repo_id, version_id)) is not None
    return await in_thread(lambda: _local_copy(repo_id, revision, stored, True)) is not None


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
