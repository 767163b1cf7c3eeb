"""Downloads one commit of a model from a hub, taking up where an earlier pull stopped."""

import hashlib
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from stoker_agent.models.catalog import Blob
from stoker_agent.models.files import PIECE_BYTES, each_in_parallel, flush, in_thread, open_private, pieces, size_of
from stoker_agent.models.folder_origin import HEAD_FAMILY
from stoker_agent.models.hub_client import RETRY_PAUSES_S, HubClient, HubFile, HubUnreachableError, with_retries
from stoker_agent.models.origin import Outline, Tally, checked_family
from stoker_agent.models.staging import Staging
from stoker_core.checkpoint.config import decode_config
from stoker_core.checkpoint.eagle import FEATURES
from stoker_core.checkpoint.identity import SHA256
from stoker_core.checkpoint.source import SMALL_FILES
from stoker_core.checkpoint.tensors import INDEX_FILE, MAX_HEADER_BYTES, SINGLE_FILE, indexed_shards, read_header
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress
from stoker_fleet.stored import SourceFacts

_MAX_SMALL_FILE_BYTES = 128 * 2**20
_MAX_SHARDS = 4096
_OUTLINE_RETRIES = 2  # someone may be waiting for a preview
_CHECKSUM = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class _Digest:
    """Both the store's checksum and the hub's, which for a file outside LFS is Git's."""

    def __init__(self, file: HubFile) -> None:
        self.done_bytes = 0
        self._etag = file.etag
        self._sha256 = hashlib.sha256()
        self._git = None if SHA256.fullmatch(file.etag) else hashlib.sha1(b"blob %d\0" % file.size_bytes)

    def update(self, piece: bytes) -> None:
        self._sha256.update(piece)
        if self._git:
            self._git.update(piece)
        self.done_bytes += len(piece)

    @property
    def sha256(self) -> str:
        return self._sha256.hexdigest()

    @property
    def matches(self) -> bool:
        return (self._git or self._sha256).hexdigest() == self._etag


class HubOrigin:
    def __init__(self, client: HubClient, outline: Outline, shards: dict[str, HubFile]) -> None:
        self._client, self._shards = client, shards
        self.outline = outline

    async def fetch(self, staging: Staging, on_progress: OnProgress) -> dict[str, Blob]:
        files = {file.etag: file for file in self._shards.values()}
        tally = Tally("downloading", {etag: file.size_bytes for etag, file in files.items()}, on_progress)
        blobs, downloads = {}, {}
        for etag, file in files.items():
            if staging.has(blob := Blob(etag, file.size_bytes)):
                blobs[etag] = blob
            else:
                downloads[etag] = _Download(self._client, file, staging, partial(tally.reach, etag))
            tally.reach(etag, file.size_bytes if etag in blobs else downloads[etag].kept_bytes)
        needed_bytes = sum(files[etag].size_bytes - download.kept_bytes for etag, download in downloads.items())
        await in_thread(lambda: staging.require_room(needed_bytes, self.outline.facts.source))

        async def download(etag: str) -> None:
            blobs[etag] = await downloads[etag].run()

        await each_in_parallel(downloads, download)
        return {name: blobs[file.etag] for name, file in self._shards.items()}


class _Download:
    def __init__(self, client: HubClient, file: HubFile, staging: Staging, on_bytes: Callable[[int], None]) -> None:
        self._client, self._file, self._staging, self._on_bytes = client, file, staging, on_bytes
        self._part = staging.folder / f"{file.etag}.part"
        self._digest = _Digest(file)
        self.kept_bytes = min(size_of(self._part) or 0, file.size_bytes)

    async def run(self) -> Blob:
        await self._complete()
        if not self._digest.matches and self.kept_bytes:  # a power cut may have spoilt what was kept
            self._part.unlink()
            await self._complete()
        if not self._digest.matches:
            self._part.unlink()
            raise StokerError(f"{self._file.name} arrived damaged: it does not have the checksum that the hub gives")
        return self._staging.accept(self._part, self._digest.sha256)

    async def _complete(self) -> None:
        self._digest = _Digest(self._file)
        with open_private(self._part, "ab") as part:
            await in_thread(self._read_what_was_kept)
            if self._digest.done_bytes < self._file.size_bytes:
                await with_retries(lambda: self._fetch_rest(part), len(RETRY_PAUSES_S), lambda: self._digest.done_bytes)
            await in_thread(lambda: flush(part))

    def _read_what_was_kept(self) -> None:
        for piece in pieces(self._part):
            self._digest.update(piece)

    async def _fetch_rest(self, part: BinaryIO) -> None:
        if self._digest.done_bytes == self._file.size_bytes:
            return
        async with self._client.reading(self._file, self._digest.done_bytes) as (offset, body):
            if offset != self._digest.done_bytes:
                part.truncate(0)
                self._digest = _Digest(self._file)
            while (left_bytes := self._file.size_bytes - self._digest.done_bytes) > 0:
                if not (piece := await body.read(min(left_bytes, PIECE_BYTES))):
                    raise HubUnreachableError(f"the hub ended {self._file.name} early")
                await in_thread(partial(self._append, part, piece))

    def _append(self, part: BinaryIO, piece: bytes) -> None:
        part.write(piece)
        part.flush()
        self._digest.update(piece)
        self._on_bytes(self._digest.done_bytes)


async def find_commit(client: HubClient, repo_id: str, revision: str) -> str:
    config = await with_retries(lambda: client.look_up("config.json", revision), _OUTLINE_RETRIES)
    if config is None:
        raise StokerError(f"{repo_id} is not a folder, and the hub has no config.json for it at {revision}")
    return config.commit


async def open_hub_origin(client: HubClient, repo_id: str, commit: str) -> HubOrigin:
    """Fetches the small files and each shard's header, so that what cannot run is refused before its weights come."""
    source = f"{repo_id}@{commit}"
    place = Path(source)
    small_files: dict[str, bytes] = {}
    shards: dict[str, HubFile] = {}
    tensor_names: set[str] = set()

    async def read_small_file(name: str) -> None:
        if file := await client.look_up(name, commit):
            small_files[name] = await _read_whole(client, file)

    async def check_shard(name: str) -> None:
        file = await client.look_up(name, commit)
        if file is None:
            raise StokerError(f"the checkpoint {place / name} is missing; weights must be in safetensors")
        if not _CHECKSUM.fullmatch(file.etag):
            raise StokerError(f"the hub gives no checksum for {place / name}")
        head = await _read_head(client, file)
        tensor_names.update(await in_thread(lambda: read_header(io.BytesIO(head), place / name, file.size_bytes)))
        shards[name] = file

    await each_in_parallel(SMALL_FILES, lambda name: with_retries(partial(read_small_file, name), _OUTLINE_RETRIES))
    names = indexed_shards(small_files[INDEX_FILE], place / INDEX_FILE) if INDEX_FILE in small_files else [SINGLE_FILE]
    if len(names) > _MAX_SHARDS:
        raise StokerError(f"{place / INDEX_FILE} names more than {_MAX_SHARDS} files")
    try:
        await each_in_parallel(names, lambda name: with_retries(partial(check_shard, name), _OUTLINE_RETRIES))
    except HubUnreachableError:
        raise
    except StokerError:
        await in_thread(lambda: decode_config(small_files.get("config.json", b""), place / "config.json"))
        raise  # unless something is wrong with that, which comes first
    if FEATURES in tensor_names:  # the same files as are kept of a head's folder
        family = HEAD_FAMILY
        small_files = {name: data for name, data in small_files.items() if name in ("config.json", INDEX_FILE)}
    else:
        family = await in_thread(lambda: checked_family(small_files, place))
    facts = SourceFacts(source, family, sum(file.size_bytes for file in shards.values()))
    checksums = {name: file.etag if SHA256.fullmatch(file.etag) else None for name, file in shards.items()}
    sizes = {name: file.size_bytes for name, file in shards.items()}
    return HubOrigin(client, Outline(facts, small_files, checksums, sizes), shards)


async def _read_whole(client: HubClient, file: HubFile) -> bytes:
    if file.size_bytes > _MAX_SMALL_FILE_BYTES:
        raise StokerError(f"{file.name} is larger than {_MAX_SMALL_FILE_BYTES // 2**20} MiB")
    async with client.reading(file) as (_, body):
        data = await body.readexactly(file.size_bytes)
    digest = _Digest(file)
    digest.update(data)
    if _CHECKSUM.fullmatch(file.etag) and not digest.matches:
        raise StokerError(f"{file.name} arrived damaged: it does not have the checksum that the hub gives")
    return data


async def _read_head(client: HubClient, file: HubFile) -> bytes:
    async with client.reading(file) as (_, body):
        start = await body.readexactly(min(8, file.size_bytes))
        header_bytes = int.from_bytes(start, "little")
        fits = header_bytes <= min(MAX_HEADER_BYTES, file.size_bytes - len(start))
        return start + (await body.readexactly(header_bytes) if fits else b"")
