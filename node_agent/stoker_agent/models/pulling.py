"""One pull, from a source to an entry that is ready to be installed."""

import time
from collections.abc import Callable, Mapping

from stoker_agent.models.catalog import Blob, Entry
from stoker_agent.models.files import in_thread
from stoker_agent.models.folder_origin import DamagedSourceError
from stoker_agent.models.origin import Origin, Outline
from stoker_agent.models.sources import Stored, open_origin
from stoker_agent.models.staging import Staging
from stoker_core.checkpoint.source import local_folder
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress
from stoker_fleet.stored import Version


async def stage(
    source: str,
    version_id: str | None,
    staging: Staging,
    stored: Stored,
    on_progress: OnProgress,
    on_outline: Callable[[Entry], None] | None = None,
) -> Entry:
    """`on_outline` is given the entry ahead of its weights, if the source tells their checksums."""
    on_progress(Progress("checking"))
    try:
        async with open_origin(source, stored, version_id) as origin:
            return await _stage_from(origin, version_id, staging, on_progress, on_outline)
    except DamagedSourceError:
        if local_folder(source):
            raise
    async with open_origin(source, stored, version_id, use_hub_cache=False) as origin:
        return await _stage_from(origin, version_id, staging, on_progress, on_outline)


async def _stage_from(
    origin: Origin,
    wanted_id: str | None,
    staging: Staging,
    on_progress: OnProgress,
    on_outline: Callable[[Entry], None] | None,
) -> Entry:
    outline = origin.outline

    def entry_of(shards: dict[str, Blob]) -> Entry:
        version_id = _checked_id(outline, {name: blob.sha256 for name, blob in shards.items()}, wanted_id)
        assert version_id
        small_files = {name: staging.add(data) for name, data in outline.small_files.items()}
        version = Version(version_id, outline.facts.source, outline.facts.weight_bytes)
        return Entry(version, dict(sorted((small_files | shards).items())), time.time())

    if await in_thread(lambda: _checked_id(outline, outline.checksums, wanted_id)) and on_outline:
        foreseen = {
            name: Blob(checksum, outline.sizes[name]) for name, checksum in outline.checksums.items() if checksum
        }
        on_outline(await in_thread(lambda: entry_of(foreseen)))
    shards = await origin.fetch(staging, on_progress)
    return await in_thread(lambda: entry_of(shards))


def _checked_id(outline: Outline, checksums: Mapping[str, str | None], wanted_id: str | None) -> str | None:
    found_id = outline.version_id(checksums)
    if wanted_id and found_id and found_id != wanted_id:
        raise StokerError(f"{outline.facts.source} now holds version {found_id}, not {wanted_id}")
    return found_id
