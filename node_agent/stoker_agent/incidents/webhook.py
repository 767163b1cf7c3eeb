"""One attempt to give one page to one webhook. No error repeats its URL, its key or what it answered."""

import asyncio
import errno
import json
import math
import os
import socket
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from stoker_agent.incidents.webhook_payloads import Page, pagerduty_payload, plain_payload, slack_payload
from stoker_core.errors import StokerError
from stoker_core.network import is_loopback
from stoker_fleet.config import WebhookEntry
from stoker_fleet.fleet_file.files import FleetFileError, read_webhook

_RETRIED_STATUSES = (408, 425, 429)  # and 5xx
_STATUS_HINTS = {
    400: "it rejects the payload or the key",
    **dict.fromkeys((401, 403), "it refuses the URL or the key"),
    **dict.fromkeys((404, 410), "the URL is wrong or revoked"),
    **dict.fromkeys((301, 302, 303, 307, 308), "redirects are not followed, so give the final URL"),
}


class Letter(NamedTuple):
    url: str
    body: bytes
    headers: dict[str, str]


class DeliveryError(StokerError):
    def __init__(self, reason: str, final: bool = False, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.final = final  # another attempt would fare no better
        self.retry_after_s = retry_after_s


async def deliver(entry: WebhookEntry, page: Page, timeout_s: float) -> None:
    """Raises `DeliveryError`. The secret files are read each time, so replacing one needs no restart."""
    await post_json(partial(_letter, entry, page), timeout_s)


async def post_json(compose: Callable[[], Letter], timeout_s: float) -> None:
    """Raises `DeliveryError`. `compose` runs on a thread, so it may read files."""
    try:
        async with asyncio.timeout(timeout_s):
            status, retry_after = await _post(await asyncio.to_thread(compose))
    except FleetFileError as error:
        raise DeliveryError(str(error)) from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise DeliveryError(_describe(error, timeout_s)) from None
    if not 200 <= status < 300:
        hint = f": {_STATUS_HINTS[status]}" if status in _STATUS_HINTS else ""
        final = status < 500 and status not in _RETRIED_STATUSES
        raise DeliveryError(f"it answers with HTTP {status}{hint}", final, parse_retry_after(retry_after, time.time()))


def _letter(entry: WebhookEntry, page: Page) -> Letter:
    url, key = read_webhook(entry)
    if entry.format == "pagerduty":
        return Letter(url, json.dumps(pagerduty_payload(page, key or "")).encode(), {})
    payload = slack_payload(page) if entry.format == "slack" else plain_payload(page)
    return Letter(url, json.dumps(payload).encode(), {"Authorization": f"Bearer {key}"} if key else {})


async def _post(letter: Letter) -> tuple[int, str]:
    headers = {"User-Agent": "stoker", "Content-Type": "application/json", **letter.headers}
    # A session of its own: the agent's sends the fleet's token. `trust_env` is for HTTPS_PROXY.
    async with (
        aiohttp.ClientSession(trust_env=not is_loopback(urlsplit(letter.url).hostname or "")) as session,
        session.post(letter.url, data=letter.body, headers=headers, allow_redirects=False) as response,
    ):
        return response.status, response.headers.get("Retry-After", "")


def parse_retry_after(header: str, now: float) -> float:
    """Seconds, from a number or an HTTP date; 0 if it is neither."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - now
        except (ValueError, OverflowError):
            return 0.0
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0


def _describe(error: Exception, timeout_s: float) -> str:
    if isinstance(error, TimeoutError):
        return f"it does not answer within {timeout_s:g} s"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake fails"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, socket.gaierror):
        return "its host name cannot be resolved"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closes the connection without an answer"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return os.strerror(error.errno).lower()
    return f"the request fails with {type(error).__name__}"
