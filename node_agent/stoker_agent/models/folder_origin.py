"""Takes a snapshot of a folder, so that what is later written there changes nothing."""

import fcntl
import hashlib
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker_agent.models.catalog import Blob
from stoker_agent.models.files import each_in_parallel, flush, in_thread, open_private, pieces
from stoker_agent.models.origin import Outline, Tally, checked_family
from stoker_agent.models.staging import Staging
from stoker_core.checkpoint.config import read_config, read_keys
from stoker_core.checkpoint.eagle import FEATURES
from stoker_core.checkpoint.identity import file_state, known_checksum, remember_checksum
from stoker_core.checkpoint.source import FolderState, read_small_files
from stoker_core.checkpoint.tensors import INDEX_FILE, find_tensors, shard_names
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress
from stoker_fleet.stored import SourceFacts

HEAD_FAMILY = "eagle3"
_FICLONE = 0x40049409  # Linux; `fcntl` names it from Python 3.12 on


class FolderOrigin:
    def __init__(self, source: str, folder: Path, *, immutable: bool = False) -> None:
        """Reads the disk. Only the files of an `immutable` folder, one in the hub's cache, may be hard linked."""
        self._folder = folder
        self._share = _link_or_clone if immutable else _clone
        self._state = FolderState(folder)
        small_files, family = _small_files_and_family(folder)
        self._sizes = {name: (folder / name).stat().st_size for name in shard_names(folder)}
        checksums = {name: known_checksum(folder / name, file_state(folder / name)) for name in self._sizes}
        facts = SourceFacts(source, family, sum(self._sizes.values()))
        self._state.require_unchanged()
        self.outline = Outline(facts, small_files, checksums, self._sizes)

    async def fetch(self, staging: Staging, on_progress: OnProgress) -> dict[str, Blob]:
        tally = Tally("copying", self._sizes, on_progress)
        blobs, parts = {}, {}
        for number, (name, checksum) in enumerate(self.outline.checksums.items()):
            if checksum and staging.has(blob := Blob(checksum, self._sizes[name])):
                blobs[name] = blob
                tally.reach(name, blob.size_bytes)
            else:
                parts[name] = staging.folder / f"{number}.copy"

        async def take(name: str) -> None:
            blobs[name] = await in_thread(lambda: self._take(name, parts[name], staging, partial(tally.reach, name)))

        try:
            await in_thread(lambda: self._share_or_require_room(parts, staging))
            await each_in_parallel(parts, take)
        except (OSError, StokerError):
            self._state.require_unchanged()  # the better explanation, if it holds
            raise
        finally:
            await in_thread(lambda: _remove(parts.values()))
        self._state.require_unchanged()
        return blobs

    def _share_or_require_room(self, parts: dict[str, Path], staging: Staging) -> None:
        for name, part in parts.items():
            part.unlink(missing_ok=True)
            self._share(self._folder / name, part)
        needed_bytes = sum(self._sizes[name] for name, part in parts.items() if not part.exists())
        staging.require_room(needed_bytes, self.outline.facts.source)

    def _take(self, name: str, part: Path, staging: Staging, on_bytes: Callable[[int], None]) -> Blob:
        shard, shared = self._folder / name, part.exists()
        state, digest, done_bytes = file_state(shard), hashlib.sha256(), 0
        with open_private(part, "rb" if shared else "wb") as file:
            for piece in pieces(part if shared else shard):
                digest.update(piece)
                if not shared:
                    file.write(piece)
                done_bytes += len(piece)
                on_bytes(done_bytes)
                if done_bytes > self._sizes[name]:  # it grows, perhaps without end
                    break
            flush(file)
        self._state.require_unchanged()
        checksum = digest.hexdigest()
        remember_checksum(shard, state, checksum)
        if self.outline.checksums[name] not in (None, checksum):
            raise DamagedSourceError(f"{shard} is damaged: it no longer has the SHA-256 that it had")
        return staging.accept(part, checksum)


def _small_files_and_family(folder: Path) -> tuple[dict[str, bytes], str]:
    """An EAGLE-3 head has no tokenizer, and only its model can tell whether it is sound."""
    read_keys(config := folder / "config.json")
    try:
        is_head = FEATURES in find_tensors(folder)
    except StokerError:
        read_config(config)  # what is wrong with that comes first
        raise
    if is_head:
        names = [config.name, *([INDEX_FILE] if (folder / INDEX_FILE).exists() else [])]
        return {name: (folder / name).read_bytes() for name in names}, HEAD_FAMILY
    read_config(config)
    small_files = read_small_files(folder)
    return small_files, checked_family(small_files, folder)


class DamagedSourceError(StokerError):
    """A file's content is not what its name or an earlier reading said."""


def _remove(parts: Iterable[Path]) -> None:
    for part in parts:
        part.unlink(missing_ok=True)


def _link_or_clone(shard: Path, part: Path) -> None:
    if shard.resolve().parent.name == "blobs":  # a cache without them keeps files that may be written again
        with suppress(OSError):
            part.hardlink_to(shard.resolve())
            return
    _clone(shard, part)


def _clone(shard: Path, part: Path) -> None:
    """Where the file system can share blocks until one side is written. Elsewhere, `part` is not made."""
    if sys.platform == "linux":
        with suppress(OSError), shard.open("rb") as source, open_private(part, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, source.fileno())
            return
    part.unlink(missing_ok=True)
