"""Reads stored files again, and compares them with their checksums."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker_agent.models.catalog import Entry
from stoker_agent.models.files import each_in_parallel, in_thread, pieces
from stoker_agent.models.origin import Tally
from stoker_agent.models.shelf import Shelf
from stoker_core.report import OnProgress


async def find_bad_blobs(shelf: Shelf, entries: Iterable[Entry], on_progress: OnProgress) -> dict[Path, os.stat_result]:
    """Each with its state when it was read, since a pull may replace it afterwards."""
    sizes = {blob.sha256: blob.size_bytes for entry in entries for blob in entry.files.values()}
    tally = Tally("verifying", sizes, on_progress)
    bad = {}

    async def check(sha256: str) -> None:
        path = shelf.blobs / sha256
        with suppress(FileNotFoundError):
            state = path.stat()
            if not await in_thread(lambda: _is_sound(path, partial(tally.reach, sha256))):
                bad[path] = state

    await each_in_parallel(sizes, check)
    return bad


def discard(bad_blobs: dict[Path, os.stat_result], shelf: Shelf) -> None:
    for path, state in bad_blobs.items():
        for link in (path, *shelf.incoming.glob(f"*/{path.name}")):
            with suppress(FileNotFoundError):
                if os.path.samestat(link.stat(), state):
                    link.unlink()


def _is_sound(path: Path, on_bytes: Callable[[int], None]) -> bool:
    digest, done_bytes = hashlib.sha256(), 0
    try:
        for piece in pieces(path):
            digest.update(piece)
            done_bytes += len(piece)
            on_bytes(done_bytes)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return False
    return digest.hexdigest() == path.name
