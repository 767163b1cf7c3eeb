"""HTTP calls to another engine's server, and what is safe to take from its answers."""

import os
import re
import ssl
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stoker_core.auth import bearer
from stoker_core.errors import StokerError
from stoker_fleet.fleet_file.files import read_fleet_text

ANSWER_TIMEOUT_S = 10.0
MAX_BODY_BYTES = 16 * 2**20
MAX_TEXT_CHARACTERS = 300
_MAX_COUNT = 2**31 - 1


class ServerError(StokerError):
    """It cannot serve at present."""


class Unreachable(ServerError):
    pass


class Silent(ServerError):
    pass


class Loading(ServerError):
    pass


class Unfit(ServerError):
    """It answers, but waiting will not help: it is no known engine, or it wants another key."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self) -> object:
        """None if it is not JSON."""
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return msgspec.json.decode(self.body)
        return None


def open_session() -> aiohttp.ClientSession:
    """No proxy, cookie or compression. No connection is reused, so a failure is never just a stale one."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        trust_env=False,
    )


def read_key(path: str | None) -> str | None:
    if path is None:
        return None
    lines = [line.strip() for line in read_fleet_text(Path(path)).splitlines()]
    keys = [line for line in lines if line and not line.startswith("#")]
    if len(keys) != 1 or not re.fullmatch(r"[!-~]{1,4096}", keys[0]):
        raise StokerError(f"{path} must hold one key, in ASCII without spaces")
    return keys[0]


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise StokerError("a server's URL looks like http://HOST:PORT") from None
        if "@" in parts.netloc:
            raise StokerError("a server's URL must hold no user or password; put its key in a file")
        self.session = session
        self.host = parts.hostname
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._key = key

    def request(
        self, path: str, body: bytes | None, headers: Mapping[str, str], timeout: aiohttp.ClientTimeout
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A POST if it has a body."""
        headers = {**headers, **(bearer(self._key) if self._key else {})}
        if body is not None:
            headers["Content-Type"] = "application/json"
        method = "GET" if body is None else "POST"
        return self.session.request(
            method, self.url + path, data=body, headers=headers, timeout=timeout, allow_redirects=False
        )

    async def ask(self, path: str, body: object = None, timeout_s: float = ANSWER_TIMEOUT_S) -> Answer:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self.request(path, data, {}, aiohttp.ClientTimeout(total=timeout_s)) as response:
                received = bytearray()
                async for piece in response.content.iter_any():
                    received += piece
                    if len(received) > MAX_BODY_BYTES:
                        raise Unfit(f"{self.url}{path} answers with over {MAX_BODY_BYTES // 2**20} MiB")
        except TimeoutError:
            raise Silent(f"{self.url}{path} gave no answer in {timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Unreachable(f"cannot reach {self.url}: {self.explain(error)}") from None
        if response.status in (401, 403):
            fault = "refuses the API key" if self._key else "needs an API key, and was given none"
            raise Unfit(f"{self.url} {fault} (HTTP {response.status} for {path})")
        if 300 <= response.status < 400:
            raise Unfit(f"{self.url}{path} redirects, which is not followed; give the server's own URL")
        return Answer(response.status, response.headers, bytes(received))

    async def read_json(self, path: str, *older_paths: str) -> object:
        """None if it has no such page."""
        for each in (path, *older_paths):
            answer = await self.ask(each)
            if answer.status == 200:
                return answer.json
            if answer.status not in (404, 405):
                raise ServerError(self.complaint(each, answer))
        return None

    def complaint(self, path: str, answer: Answer) -> str:
        said = self.message(answer)
        return f"{self.url}{path} answers HTTP {answer.status}" + (f": {said}" if said else "")

    def message(self, answer: Answer) -> str | None:
        body = answer.json
        return self.text(dig(body, "message")) or self.text(dig(body, "error", "message"))

    def explain(self, error: Exception) -> str:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError) and (cause.errno or 0) > 0:
            return os.strerror(cause.errno or 0).lower()
        if isinstance(error, aiohttp.ClientResponseError):
            return "its answer is not HTTP"
        if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
            return "it closed the connection early"
        return self.text(str(cause)) or type(cause).__name__

    def text(self, value: object) -> str | None:
        """One short, printable line, without the key: a server may quote it."""
        if not isinstance(value, str):
            return None
        if self._key and len(self._key) >= 8:  # a shorter one is no secret, and would be found inside words
            value = value.replace(self._key, "[key]")
        return "".join(each if each.isprintable() else " " for each in value[:MAX_TEXT_CHARACTERS]).strip() or None


def dig(value: object, *path: str | int) -> object:
    """None unless the JSON has that shape."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def positive(value: object, most: int = _MAX_COUNT) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    return int(value) if isinstance(value, int | float) and not isinstance(value, bool) and 1 <= value <= most else None


def exact_name(value: object) -> str | None:
    """For a name that goes back to the server, and so cannot be cleaned or cut."""
    return value if isinstance(value, str) and 0 < len(value) <= 1024 and value.isprintable() else None
