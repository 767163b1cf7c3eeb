"""Reads files from a Hugging Face hub, or from a mirror of it.

`huggingface_hub` supplies the settings but not the transfer: it discards a partial file when a download ends early,
cannot be interrupted, and does not compare what arrives with its checksum.
"""

import asyncio
import os
import re
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import aiohttp
from yarl import URL

from stoker_core.auth import bearer
from stoker_core.errors import StokerError

RETRY_PAUSES_S = (0.5, 1.0, 2.0, 4.0, 8.0)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_MAX_REDIRECTS = 5
COMMIT = re.compile("[0-9a-f]{40}")

Result = TypeVar("Result")


class HubUnreachableError(StokerError):
    """No answer, or one that says to come back later."""


@dataclass(frozen=True)
class HubSettings:
    endpoint: str
    cache: Path
    offline: bool
    token: str | None = field(repr=False)


def hub_settings() -> HubSettings:
    """Slow the first time."""
    from huggingface_hub import constants, get_token

    endpoint = os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
    return HubSettings(endpoint.rstrip("/"), Path(constants.HF_HUB_CACHE), constants.HF_HUB_OFFLINE, get_token())


@dataclass(frozen=True)
class HubFile:
    name: str
    commit: str
    etag: str  # the SHA-256 of a large file, or Git's SHA-1 of a small one
    size_bytes: int


class HubClient:
    def __init__(self, settings: HubSettings, repo_id: str, session: aiohttp.ClientSession) -> None:
        self._settings, self._repo_id, self._session = settings, repo_id, session
        try:
            self._endpoint = URL(settings.endpoint)
        except ValueError:
            self._endpoint = URL()
        if self._endpoint.scheme not in ("http", "https") or not self._endpoint.host:
            raise StokerError("HF_ENDPOINT must be an http or https address")
        if settings.token and not (settings.token.isascii() and settings.token.isprintable()):
            raise StokerError("HF_TOKEN has characters that no token has")

    async def look_up(self, name: str, revision: str) -> HubFile | None:
        """None if the revision has no such file."""
        async with self._open("HEAD", name, revision, {}) as answers:
            last = answers[-1]
            if last.status == 404 and last.headers.get("X-Error-Code") not in ("RepoNotFound", "RevisionNotFound"):
                return None
            self._require_success(last, name, revision)

        def first(header: str) -> str:
            return next((answer.headers[header] for answer in answers if header in answer.headers), "")

        commit, etag = first("X-Repo-Commit"), first("X-Linked-Etag") or last.headers.get("ETag", "")
        size = first("X-Linked-Size") or last.headers.get("Content-Length", "")
        if not COMMIT.fullmatch(commit) or not re.fullmatch("[0-9]{1,15}", size):
            raise StokerError(f"{self._endpoint.host} does not answer like a Hugging Face hub; check HF_ENDPOINT")
        return HubFile(name, commit, etag.removeprefix("W/").strip('"'), int(size))

    @asynccontextmanager
    async def reading(self, file: HubFile, offset: int = 0) -> AsyncIterator[tuple[int, aiohttp.StreamReader]]:
        """The body, and the offset at which it really starts: a server may ignore the range."""
        async with self._open(
            "GET", file.name, file.commit, {"Range": f"bytes={offset}-"} if offset else {}
        ) as answers:
            last = answers[-1]
            self._require_success(last, file.name, file.commit)
            if last.status == 206 and not last.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                raise StokerError(f"{self._endpoint.host} sent another part of {file.name} than was asked for")
            yield (offset if last.status == 206 else 0), last.content

    @asynccontextmanager
    async def _open(
        self, method: str, name: str, revision: str, headers: dict[str, str]
    ) -> AsyncIterator[list[aiohttp.ClientResponse]]:
        """Every answer along the redirects. Errors name no address but the hub's host, since others are signed."""
        if self._settings.offline:
            raise HubUnreachableError("HF_HUB_OFFLINE is set")
        url = URL(f"{self._endpoint}/{self._repo_id}/resolve/{quote(revision, safe='')}/{quote(name)}", encoded=True)
        answers: list[aiohttp.ClientResponse] = []
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                answers.append(answer := await self._send(method, url, headers))
                has_facts = method == "HEAD" and "X-Linked-Size" in answer.headers
                if has_facts or not 300 <= answer.status < 400:
                    break
                answer.release()
                url = url.join(URL(answer.headers.get("Location", ""), encoded=True))
            else:
                raise StokerError(f"{self._endpoint.host} redirects {name} more than {_MAX_REDIRECTS} times")
            yield answers
        except (aiohttp.ClientError, TimeoutError, asyncio.IncompleteReadError) as error:
            raise HubUnreachableError(f"cannot fetch {name} from {self._endpoint.host}: {_reason(error)}") from None
        finally:
            for answer in answers:
                answer.release()

    async def _send(self, method: str, url: URL, headers: dict[str, str]) -> aiohttp.ClientResponse:
        if self._settings.token and url.origin() == self._endpoint.origin() and not url.user:
            headers = headers | bearer(self._settings.token)
        proxy = None if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies().get(url.scheme)
        return await self._session.request(method, url, headers=headers, allow_redirects=False, proxy=proxy)

    def _require_success(self, answer: aiohttp.ClientResponse, name: str, revision: str) -> None:
        status, code, host, repo = answer.status, answer.headers.get("X-Error-Code"), self._endpoint.host, self._repo_id
        if status < 400:
            return
        if status in (408, 429) or status >= 500:
            raise HubUnreachableError(f"cannot fetch {name} from {host}: it answers with HTTP {status}")
        if code == "GatedRepo":
            raise StokerError(f"{repo} is gated: accept its licence on Hugging Face, and set HF_TOKEN for the agent")
        if code == "RevisionNotFound":
            raise StokerError(f"{repo} has no revision {revision!r}")
        if status in (401, 403) or code == "RepoNotFound":
            remedy = "the agent's HF_TOKEN has no access" if self._settings.token else "the agent needs HF_TOKEN"
            raise StokerError(f"{repo} is not a folder, and {host} has no such model or {remedy} (HTTP {status})")
        raise StokerError(f"cannot fetch {name} from {host}: it answers with HTTP {status}")


def hub_session() -> aiohttp.ClientSession:
    headers = {"Accept-Encoding": "identity", "User-Agent": "stoker"}
    return aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers, read_bufsize=2**20)


async def with_retries(
    attempt: Callable[[], Awaitable[Result]], retries: int, done_bytes: Callable[[], int] = lambda: 0
) -> Result:
    """An attempt that got further than any before starts the count again, so a file's size bounds the whole."""
    failures, furthest_bytes = 0, done_bytes()
    while True:
        try:
            return await attempt()
        except HubUnreachableError:
            if done_bytes() > furthest_bytes:
                failures, furthest_bytes = 0, done_bytes()
            if failures >= retries:
                raise
        await asyncio.sleep(RETRY_PAUSES_S[failures])
        failures += 1


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS certificate or handshake is not valid"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name cannot be resolved"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError, asyncio.IncompleteReadError)):
        return "the connection was cut"
    return f"its answer cannot be read ({type(error).__name__})"
