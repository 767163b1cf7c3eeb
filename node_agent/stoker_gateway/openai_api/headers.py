"""The headers that name a request, its session and the workers that served it."""

import hashlib
import re
import uuid

from aiohttp import web

from stoker_gateway.backend import Placement

REQUEST_ID_HEADER = "x-request-id"
_SHORT_AND_PRINTABLE = re.compile(r"[ -~]{1,128}")


def new_request_id() -> str:
    return uuid.uuid4().hex


def public_request_id(request: web.Request, own_id: str) -> str:
    """The client's id if it can be echoed. It need not be unique, so it never names work inside the fleet."""
    client_id = request.headers.get(REQUEST_ID_HEADER, "")
    return client_id if _SHORT_AND_PRINTABLE.fullmatch(client_id) else own_id


def session_key(request: web.Request) -> str | None:
    """Long or unprintable values are hashed: cutting them short would merge sessions that share a prefix."""
    session = request.headers.get("x-session-affinity")
    if not session:
        return None
    if _SHORT_AND_PRINTABLE.fullmatch(session):
        return session
    return hashlib.sha256(session.encode(errors="surrogateescape")).hexdigest()


def answer_headers(public_id: str, placement: Placement) -> dict[str, str]:
    headers = {REQUEST_ID_HEADER: public_id, "x-stoker-prefill": placement.prefill, "x-stoker-decode": placement.decode}
    if placement.record:
        headers["x-stoker-route"] = placement.record.reason.value
    return headers
