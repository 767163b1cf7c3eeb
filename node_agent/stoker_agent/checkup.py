"""Answers `stoker doctor`."""

import asyncio
import functools
import time
from contextlib import suppress

from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_fleet.checkup import ABOUT_PATH, FILLER_BYTES, FILLER_PATH, About, installed_versions

_CHUNK_BYTES = 2**20
_FILLER_DEADLINE_S = 10.0

_versions_at_start = functools.cache(installed_versions)  # simulated nodes share one process


class Checkup:
    def __init__(self, post: Post) -> None:
        self._node_id = post.node.id
        self._versions = _versions_at_start()
        self._filling = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(ABOUT_PATH, None, self._about), web.post(FILLER_PATH, self._filler)]

    async def run(self) -> None:
        """It only answers."""

    async def _about(self, _: None) -> About:
        return About(self._node_id, time.time(), self._versions)

    async def _filler(self, request: web.Request) -> web.StreamResponse:
        """One at a time, since the link also carries KV."""
        response, chunk = web.StreamResponse(), bytes(_CHUNK_BYTES)
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(_FILLER_DEADLINE_S), self._filling:
                await response.prepare(request)
                for _ in range(FILLER_BYTES // _CHUNK_BYTES):
                    await response.write(chunk)
        return response
