"""One pull, from a source to an entry that is ready to be installed."""

import time
from collections.abc import Mapping

from stoker_agent.models.catalog import Entry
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
    source: str, version_id: str | None, staging: Staging, stored: Stored, on_progress: OnProgress
) -> Entry:
    on_progress(Progress("checking"))
    try:
        async with open_origin(source, stored, version_id) as origin:
            return await _stage_from(origin, version_id, staging, on_progress)
    except DamagedSourceError:
        if local_folder(source):
            raise
    async with open_origin(source, stored, version_id, use_hub_cache=False) as origin:
        return await _stage_from(origin, version_id, staging, on_progress)


async def _stage_from(origin: Origin, wanted_id: str | None, staging: Staging, on_progress: OnProgress) -> Entry:
    outline = origin.outline
    await in_thread(lambda: _checked_id(outline, outline.checksums, wanted_id))
    shards = await origin.fetch(staging, on_progress)
    checksums = {name: blob.sha256 for name, blob in shards.items()}
    version_id = await in_thread(lambda: _checked_id(outline, checksums, wanted_id))
    assert version_id
    small_files = await in_thread(lambda: {name: staging.add(data) for name, data in outline.small_files.items()})
    version = Version(version_id, outline.facts.source, outline.facts.weight_bytes)
    return Entry(version, dict(sorted((small_files | shards).items())), time.time())


def _checked_id(outline: Outline, checksums: Mapping[str, str | None], wanted_id: str | None) -> str | None:
    found_id = outline.version_id(checksums)
    if wanted_id and found_id and found_id != wanted_id:
        raise StokerError(f"{outline.facts.source} now holds version {found_id}, not {wanted_id}")
    return found_id
