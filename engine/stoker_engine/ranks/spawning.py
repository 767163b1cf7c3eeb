"""Starts a worker's other ranks: itself on its own host, and through their agents on others."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import aiohttp
import msgspec

from stoker_core.auth import TOKEN_VARIABLE, bearer
from stoker_core.errors import StokerError
from stoker_core.launch import FAILURE_FILE_VARIABLE, FOLLOWER_MODULE, RankSpec, Span
from stoker_core.tls import client_context, describe_tls_failure, inherited_tls

_WATCH_S = 0.1
_CONNECT_S = 10.0


async def run_here(spec: RankSpec, token: str) -> None:
    """Raises `StokerError` when it ends. It shares this process's group and log, and so ends with the worker."""
    environment = {name: value for name, value in os.environ.items() if name != FAILURE_FILE_VARIABLE}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", FOLLOWER_MODULE, msgspec.json.encode(spec).decode()],
        stdin=subprocess.DEVNULL,
        env=environment | {TOKEN_VARIABLE: token},
    )
    while (status := process.poll()) is None:
        await asyncio.sleep(_WATCH_S)
    ending = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
    raise StokerError(f"rank {spec.rank} (process {process.pid}) {ending}")


async def run_there(span: Span, spec: RankSpec, token: str) -> None:
    """The agent keeps the rank for as long as the request is open, and answers with how it ended."""
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S)
    connector = aiohttp.TCPConnector(ssl=client_context(tls.ca_file) if (tls := inherited_tls()) else True)
    async with aiohttp.ClientSession(headers=bearer(token), timeout=timeout, connector=connector) as session:
        try:
            response = await session.post(f"{span.agent_url}/v1/ranks", data=msgspec.json.encode(spec))
        except (aiohttp.ClientError, TimeoutError) as error:
            why = f": {reason}" if (reason := describe_tls_failure(error)) else ""
            raise StokerError(f"cannot start rank {spec.rank}: the agent of {span.node} is unreachable{why}") from error
        with suppress(aiohttp.ClientError):  # an agent may restart; its ranks' own lines tell whether they live
            ending = (await response.text(errors="replace"))[:2000]
            raise StokerError(f"rank {spec.rank} on {span.node}{' ' if response.ok else ' cannot start: '}{ending}")
