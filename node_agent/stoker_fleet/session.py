"""The one way to talk to a fleet's agents, workers and gateways."""

from collections.abc import Sequence

import aiohttp

from stoker_core.auth import bearer
from stoker_core.tls import TlsFiles, client_context


def fleet_session(
    token: str, tls: TlsFiles | None = None, middlewares: Sequence[aiohttp.ClientMiddlewareType] = ()
) -> aiohttp.ClientSession:
    """Callers set their own deadlines, since streams have none."""
    connector = aiohttp.TCPConnector(limit=0, ssl=client_context(tls.ca_file) if tls else True)
    return aiohttp.ClientSession(
        headers=bearer(token), timeout=aiohttp.ClientTimeout(), connector=connector, middlewares=middlewares
    )
