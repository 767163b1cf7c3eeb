"""How, and how often, an agent asks its own processes."""

import asyncio
from typing import Any, TypeVar

import aiohttp
import msgspec

POLL_S = 1.0
CHANGING_POLL_S = 0.15
POLL_TIMEOUT_S = 2.0
SILENT_AFTER_S = 7.0

Answer = TypeVar("Answer")


async def call(
    session: aiohttp.ClientSession,
    method: str,
    url: str,
    answer_type: type[Answer],
    body: object = None,
    timeout_s: float = POLL_TIMEOUT_S,
    **options: Any,
) -> Answer:
    """JSON both ways. Raises one of `LINK_ERRORS`. `options` are aiohttp's."""
    data = None if method == "GET" else msgspec.json.encode(body)
    async with asyncio.timeout(timeout_s), session.request(method, url, data=data, **options) as response:
        response.raise_for_status()
        return msgspec.json.decode(await response.read(), type=answer_type)
