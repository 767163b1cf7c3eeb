"""A client of one OpenAI endpoint. It follows no redirect and uses no proxy, so the key goes nowhere else."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from stoker_console.load.reply import Failure, Reply, ReplyReader, server_failure
from stoker_console.load.schedule import Request
from stoker_core.auth import bearer
from stoker_core.errors import StokerError
from stoker_core.sse import EventParser
from stoker_core.tls import client_context

_KEEP_ALIVE_S = 2.0  # less than servers allow, or a request could be lost on a connection that they are closing
_MAX_BODY_BYTES = 8 * 2**20
_MAX_MESSAGE_CHARACTERS = 300
_MAX_WORKER_CHARACTERS = 100
_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)


@dataclass(frozen=True)
class Dialect:
    """How a request is put to the server."""

    model: str
    chat: bool = True  # else a transcript goes to /completions
    ignore_eos: bool = True
    temperature: float | None = None
    affinity: bool = True  # whether a request's session is sent


class ModelCard(msgspec.Struct):
    id: str
    owned_by: object = None
    max_model_len: object = None  # vLLM's and SGLang's name for the context


class _Models(msgspec.Struct):
    data: list[ModelCard]


def base_url(url: str) -> str:
    """As OpenAI's clients take it, such as `http://HOST:PORT/v1`. Raises `ValueError`, which never quotes `url`."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise ValueError("it must be of the form http://HOST:PORT or https://HOST/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it must hold no user name, password, query or fragment")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class Endpoint:
    def __init__(self, session: aiohttp.ClientSession, url: str, api_key: str | None, timeout_s: float) -> None:
        self.url = url
        self._session = session
        self._api_key = api_key
        self._timeout_s = timeout_s

    async def model_cards(self) -> list[ModelCard]:
        url = f"{self.url}/models"
        try:
            async with asyncio.timeout(self._timeout_s), self._session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return msgspec.json.decode(await _body(response), type=_Models).data
                reason = f"HTTP {response.status}: {self._fit_to_show(await _refusal(response)).message}"
        except TimeoutError:
            reason = f"no answer in {self._timeout_s:g} s"
        except _NETWORK_ERRORS as error:
            reason = self._fit_to_show(_network_failure(error)).message
        except (ValueError, RecursionError):
            reason = "the answer is not OpenAI's list of models"
        raise StokerError(f"cannot list the models at {url}: {reason}")

    async def ask(self, request: Request, dialect: Dialect, arrived_s: float | None = None) -> tuple[Reply, str]:
        """The reply, failed or not, and its text. Its times run from `arrived_s` on `time.monotonic`, else from now."""
        arrived_s = time.monotonic() if arrived_s is None else arrived_s
        reader = ReplyReader()
        try:
            async with asyncio.timeout(self._timeout_s), self._post(request, dialect) as response:
                if response.status != 200:
                    reader.fail(await _refusal(response))
                elif response.content_type != "text/event-stream":
                    reader.fail(Failure("bad_response", f"the answer is {response.content_type}, not an event stream"))
                else:
                    reader.reply.prefill_worker = _worker(response, "x-stoker-prefill")
                    reader.reply.decode_worker = _worker(response, "x-stoker-decode")
                    await _read_events(response, reader, arrived_s)
        except TimeoutError:
            reader.fail(Failure("timeout", f"no whole answer in {self._timeout_s:g} s"))
        except _NETWORK_ERRORS as error:
            reader.fail(_network_failure(error))
        except (ValueError, RecursionError) as error:
            reader.fail(Failure("bad_response", f"unreadable event: {error}"))
        reply = reader.close()
        if reply.failure:
            reply.failure = self._fit_to_show(reply.failure)
        return reply, "".join(reader.texts)

    @asynccontextmanager
    async def _post(self, request: Request, dialect: Dialect) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.url}/chat/completions" if dialect.chat else f"{self.url}/completions"
        headers = {"Content-Type": "application/json"}
        if request.session and dialect.affinity:
            headers["x-session-affinity"] = request.session
        body = _request_body(request, dialect)
        async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            yield response

    def _fit_to_show(self, failure: Failure) -> Failure:
        """Some servers quote a key that they refuse."""
        message = failure.message.replace(self._api_key, "[key]") if self._api_key else failure.message
        return replace(failure, message=message[:_MAX_MESSAGE_CHARACTERS])


@asynccontextmanager
async def open_endpoint(
    url: str, api_key: str | None = None, timeout_s: float = 300.0, ca_file: str | None = None
) -> AsyncIterator[Endpoint]:
    """`timeout_s` is for each request, to the end of its answer."""
    trust = client_context(ca_file) if ca_file else None
    async with aiohttp.ClientSession(
        # Compression would let a proxy hold tokens back, and cookies would pin every request to one replica.
        headers={"Accept-Encoding": "identity", **(bearer(api_key) if api_key else {})},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=trust or True),
    ) as session:
        yield Endpoint(session, base_url(url), api_key, timeout_s)


def _request_body(request: Request, dialect: Dialect) -> bytes:
    body: dict[str, object] = {
        "model": dialect.model,
        "max_tokens": request.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.token_ids is not None:
        body["prompt"] = list(request.token_ids)
    elif dialect.chat:
        body["messages"] = request.messages
    else:
        body["prompt"] = "".join(f"{message.role}: {message.content}\n" for message in request.messages) + "assistant:"
    if dialect.ignore_eos:
        body["ignore_eos"] = True
    if dialect.temperature is not None:
        body["temperature"] = dialect.temperature
    return msgspec.json.encode(body)


def _worker(response: aiohttp.ClientResponse, header: str) -> str | None:
    return response.headers.get(header, "")[:_MAX_WORKER_CHARACTERS] or None


async def _read_events(response: aiohttp.ClientResponse, reader: ReplyReader, arrived_s: float) -> None:
    parser = EventParser()
    async for piece in response.content.iter_any():
        now_s = time.monotonic() - arrived_s
        for event in parser.feed(piece):
            reader.take(event, now_s)
            if reader.ended:
                return


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (piece := await response.content.readany()):
        body += piece
    return bytes(body)


async def _refusal(response: aiohttp.ClientResponse) -> Failure:
    kind = f"http_{response.status}"
    if 300 <= response.status < 400 and "Location" in response.headers:
        return Failure(kind, f"a redirect to {response.headers['Location']}, which is not followed")
    return server_failure(kind, await _body(response) or (response.reason or "").encode(errors="replace"))


def _network_failure(error: Exception) -> Failure:
    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure("cut_short", "the connection was lost in the middle of the answer")
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return Failure("bad_response", "the answer is not valid HTTP")
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError) and (cause.errno or 0) > 0:
        return Failure("connection", os.strerror(cause.errno or 0))
    return Failure("connection", str(cause) or type(cause).__name__)
