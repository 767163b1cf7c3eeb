"""Tells peers which files this store has, and sends them. A pull's files are on offer as soon as each is checked."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from aiohttp import web

from stoker_agent.endpoint import endpoint
from stoker_agent.models import peers
from stoker_agent.models.catalog import Catalog, Entry
from stoker_agent.models.files import in_thread, size_of
from stoker_agent.models.peer_wire import BLOB_PATH, STOCK_PATH, BlobQuery, Manifest, Part, Stock, StockQuery, Want
from stoker_core.launch import json_response

MAX_SENDS = 2  # at once. The rest ask elsewhere, and so a file spreads as a tree.
BUSY = 429


@dataclass(eq=False)
class Standing:
    """Of one running pull, as peers see it."""

    want: Want
    folder: Path  # of its staging
    part: Part = Part.FOLLOWING
    manifest: Manifest | None = None
    done_bytes: int = 0

    def is_for(self, want: Want) -> bool:
        if self.manifest:
            return want.agrees_with(self.manifest.version.source, self.manifest.version.id)
        return want.agrees_with(self.want.source, self.want.version_id)


def manifest_of(entry: Entry) -> Manifest:
    return Manifest(entry.version, {name: (blob.sha256, blob.size_bytes) for name, blob in entry.files.items()})


class Lender:
    def __init__(self, blobs: Path, catalog: Callable[[], Catalog], bytes_per_s: int) -> None:
        self._blobs, self._catalog = blobs, catalog
        self._throttle = peers.Throttle(bytes_per_s)
        self._standings: list[Standing] = []
        self._sending = 0

    @contextmanager
    def showing(self, standing: Standing) -> Iterator[Standing]:
        self._standings.append(standing)
        try:
            yield standing
        finally:
            self._standings.remove(standing)

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(STOCK_PATH, StockQuery, self._stock), web.post(BLOB_PATH, self._send)]

    async def _stock(self, query: StockQuery) -> Stock:
        want = query.want
        standing = next((each for each in self._standings if each.is_for(want)), None)
        entries = self._catalog().versions.values()
        stored = (manifest_of(each) for each in entries if want.agrees_with(each.version.source, each.version.id))
        manifest = (standing.manifest if standing else None) or next(stored, None)
        part, done_bytes = (standing.part, standing.done_bytes) if standing else (Part.NONE, 0)
        if manifest is None:
            return Stock(part, done_bytes=done_bytes)
        folders = self._folders()

        def held() -> frozenset[str]:
            blobs = manifest.files.values()
            return frozenset(name for name, size in blobs if any(size_of(each / name) == size for each in folders))

        shown = manifest if query.needs_manifest else None
        return Stock(part, manifest.version.id, shown, await in_thread(held), done_bytes, self._sending)

    def _folders(self) -> list[Path]:
        """In the order in which a file passes through them, so that one that is being moved is found."""
        return [*(standing.folder for standing in self._standings), self._blobs]

    async def _send(self, request: web.Request) -> web.StreamResponse:
        try:
            query = msgspec.json.decode(await request.read(), type=BlobQuery)
        except ValueError as error:
            return json_response({"error": str(error)}, 400)
        if self._sending >= MAX_SENDS:
            return json_response({"error": f"it is already sending {MAX_SENDS} files"}, BUSY)
        self._sending += 1
        try:
            folders = self._folders()
            if (file := await in_thread(lambda: _open_first(folders, query.sha256))) is None:
                return json_response({"error": "it has no such file"}, 404)
            with file:
                return await self._stream(request, file, query.offset)
        finally:
            self._sending -= 1

    async def _stream(self, request: web.Request, file: BinaryIO, offset: int) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            while piece := await in_thread(lambda: os.pread(file.fileno(), self._throttle.piece_bytes, offset)):  # noqa: B023
                offset += len(piece)
                await self._throttle.admit(len(piece))
                async with asyncio.timeout(peers.SILENCE_S):
                    await response.write(piece)
        except OSError:  # the receiver has stalled or left, or the disk has failed
            if request.transport:
                request.transport.abort()
        return response


def _open_first(folders: list[Path], name: str) -> BinaryIO | None:
    for folder in folders:
        with suppress(OSError):
            return (folder / name).open("rb", buffering=0)
    return None
