"""Takes one file from peers. Each attempt goes on from the byte that the last reached."""

import asyncio
import hashlib
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import BinaryIO

import aiohttp
import msgspec

from stoker_agent.models import peers
from stoker_agent.models.catalog import Blob
from stoker_agent.models.files import flush, in_thread, open_private, pieces
from stoker_agent.models.lending import BUSY
from stoker_agent.models.peer_wire import BLOB_PATH, BlobQuery
from stoker_agent.models.staging import Staging


class Attempt(Enum):
    DONE = auto()
    BUSY = auto()
    CUT = auto()  # or it completed a file that is wrong, and that others had begun
    STALLED = auto()
    WRONG = auto()


class Receipt:
    def __init__(self, blob: Blob, staging: Staging, throttle: peers.Throttle, on_bytes: Callable[[int], None]) -> None:
        self._blob, self._staging, self._throttle, self._on_bytes = blob, staging, throttle, on_bytes
        self.path = staging.folder / f"{blob.sha256}.part"  # as a download names it, so each resumes the other
        self._digest = hashlib.sha256()
        self._done_bytes = 0
        self._in_step = False  # the digest, with the file

    async def attempt(self, session: aiohttp.ClientSession, peer: peers.Peer) -> Attempt:
        """A failure of this host's own disk is raised."""
        with open_private(self.path, "ab") as part:
            if not self._in_step:
                await in_thread(self._read_what_was_kept)
            offset = self._done_bytes
            try:
                if offset < self._blob.size_bytes and (refusal := await self._take_rest(session, peer, part)):
                    return refusal
            except TimeoutError:
                return Attempt.STALLED
            except (aiohttp.ClientError, asyncio.IncompleteReadError):
                return Attempt.CUT
            await in_thread(lambda: flush(part))
        if self._digest.hexdigest() == self._blob.sha256:
            self._staging.accept(self.path, self._blob.sha256)
            return Attempt.DONE
        await in_thread(self.path.unlink)
        self._digest, self._done_bytes = hashlib.sha256(), 0
        self._on_bytes(0)
        return Attempt.CUT if offset else Attempt.WRONG

    async def _take_rest(self, session: aiohttp.ClientSession, peer: peers.Peer, part: BinaryIO) -> Attempt | None:
        query = msgspec.json.encode(BlobQuery(self._blob.sha256, self._done_bytes))
        async with asyncio.timeout(peers.SILENCE_S):
            response = await session.post(peer.url + BLOB_PATH, data=query, allow_redirects=False)
        async with response:
            if response.status != 200:
                return Attempt.BUSY if response.status == BUSY else Attempt.CUT
            while left_bytes := self._blob.size_bytes - self._done_bytes:
                size_bytes = min(left_bytes, self._throttle.piece_bytes)
                await self._throttle.admit(size_bytes)
                async with asyncio.timeout(peers.SILENCE_S):  # for a whole piece, so that a trickle is a stall too
                    piece = await response.content.readexactly(size_bytes)
                await in_thread(partial(self._append, part, piece))
        return None

    def _read_what_was_kept(self) -> None:
        for piece in pieces(self.path):
            self._note(piece)
        self._in_step = True

    def _append(self, part: BinaryIO, piece: bytes) -> None:
        part.write(piece)
        part.flush()
        self._note(piece)

    def _note(self, piece: bytes) -> None:
        self._digest.update(piece)
        self._done_bytes += len(piece)
        self._on_bytes(min(self._done_bytes, self._blob.size_bytes))
