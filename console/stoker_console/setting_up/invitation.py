"""An invitation lives only in the command that issued it, so it needs no record, and no open route on an agent.

Its code carries the CA's certificate, so the new host knows whom it talks to before it sends the secret.
"""

import asyncio
import base64
import secrets
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from stoker_core.auth import bearer, carries
from stoker_core.errors import StokerError
from stoker_core.launch import json_response, serving
from stoker_core.network import http_url, listen
from stoker_core.tls import TlsFiles, describe_tls_failure
from stoker_fleet.certificates import Pair, der_of, make_host
from stoker_fleet.client.agent_link import LINK_ERRORS, describe_failure
from stoker_fleet.saved import write_whole

_PREFIX = "stoker1_"  # with the version of the code, and of the exchange
_PATH = "/v1/join"
_MAX_REQUEST_BYTES = 2**14
_JOIN_TIMEOUT_S = 30.0


class Invitation(msgspec.Struct, frozen=True, array_like=True):
    url: str
    secret: str
    ca: bytes  # DER

    @property
    def code(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


class Welcome(msgspec.Struct, frozen=True):
    node: str
    text: str  # of the fleet file
    certificate: bytes
    shared: list[bytes]  # in the order of `shared_files`


def read_code(code: str) -> Invitation:
    code = "".join(code.split())  # a terminal may have folded it
    with suppress(ValueError):
        if code.startswith(_PREFIX):
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(code.removeprefix(_PREFIX) + "=="), type=Invitation)
    raise ValueError(f"it is cut short, or not from this release's `stoker invite`: one begins with {_PREFIX}")


async def await_guest(
    ca: Pair,
    address: tuple[str, int],
    patience_s: float,
    announce: Callable[[Invitation], None],
    admit: Callable[[bytes], Welcome],
) -> None:
    """Returns once one host has joined. `admit` is given its signing request."""
    secret, joined = secrets.token_urlsafe(24), asyncio.Event()

    async def join(request: web.Request) -> web.Response:
        signing_request = await request.read() if carries(request, secret) else None
        if signing_request is None or joined.is_set():
            return json_response({"error": "the invitation is wrong, or has been used"}, 401)
        try:
            welcome = admit(signing_request)
        except StokerError as error:
            return json_response({"error": str(error)}, 409)
        joined.set()
        return json_response(welcome)

    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_post(_PATH, join)
    with listen(*address) as listener, tempfile.TemporaryDirectory() as folder:
        files, own = TlsFiles("", f"{folder}/host.pem", f"{folder}/host.key"), make_host(ca, address[:1], days=2)
        write_whole(Path(files.cert_file), own.certificate)
        write_whole(Path(files.key_file), own.key)
        async with serving(app, listener, grace_s=5.0, tls=files):
            url = http_url(address[0], listener.getsockname()[1], True)
            announce(Invitation(url, secret, der_of(ca.certificate)))
            try:
                await asyncio.wait_for(joined.wait(), patience_s)
            except TimeoutError:
                raise StokerError("the invitation has expired, and nothing was changed") from None


async def accept(invitation: Invitation, signing_request: bytes) -> Welcome:
    try:
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(cadata=invitation.ca)
        if not invitation.url.startswith("https://"):
            raise ValueError("its address is not https://")
    except (ssl.SSLError, ValueError) as error:
        raise StokerError(f"the invitation is damaged: {error}") from error
    try:
        async with (
            asyncio.timeout(_JOIN_TIMEOUT_S),
            aiohttp.ClientSession(headers=bearer(invitation.secret)) as session,
            session.post(invitation.url + _PATH, data=signing_request, ssl=trust, allow_redirects=False) as response,
        ):
            if response.status in (401, 409):
                raise StokerError(msgspec.json.decode(await response.read(), type=dict[str, str]).get("error"))
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=Welcome)
    except LINK_ERRORS as error:
        why = describe_tls_failure(error) or f"{describe_failure(error)}; it may have been used, or have expired"
        raise StokerError(f"cannot take up the invitation at {invitation.url}: {why}") from error
