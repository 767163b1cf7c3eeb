"""Every failure, in OpenAI's error shape."""

import logging
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stoker_gateway.backend import RequestError
from stoker_gateway.openai_api.headers import REQUEST_ID_HEADER, new_request_id, public_request_id

_log = logging.getLogger(__name__)

Render = Callable[[RequestError], web.Response]

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> dict[str, object]:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message.encode(errors="replace").decode(),  # it may quote undecodable input
            "type": _TYPE_BY_STATUS.get(error.status, default_type),
            "param": error.param,
            "code": error.code,
        }
    }


def error_response(error: RequestError, body: object = None) -> web.Response:
    return web.Response(
        status=error.status,
        body=msgspec.json.encode(body or error_body(error)),
        content_type="application/json",
        headers=None if error.retry_after_s is None else {"Retry-After": str(error.retry_after_s)},
    )


def as_request_error(error: Exception, public_id: str) -> RequestError:
    """What the client may know of `error`. The details of a bug go to the log alone."""
    if isinstance(error, RequestError):
        return error
    _log.error("request %s failed", public_id, exc_info=error)
    return RequestError(500, f"Internal error. The gateway's log has the details, under request {public_id}.")


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Put this first, so that it also renders what other middleware raises."""
    return await render_errors(request, handler, error_response)


async def render_errors(request: web.Request, handler: Handler, render: Render) -> web.StreamResponse:
    public_id = public_request_id(request, new_request_id())
    try:
        response = await handler(request)
    except web.HTTPError as error:
        response = _http_error_response(request, error, render)
    except web.HTTPException:  # a redirect or a success
        raise
    except Exception as error:
        response = render(as_request_error(error, public_id))
    if not response.prepared:
        response.headers.setdefault(REQUEST_ID_HEADER, public_id)
    return response


def _http_error_response(request: web.Request, error: web.HTTPError, render: Render) -> web.Response:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        message = f"The request body is over the limit of {request.client_max_size} bytes."
    else:
        message = f"{error.reason}: {request.method} {request.path}"
    response = render(RequestError(error.status, message))
    for name in ("Allow", "Retry-After", "WWW-Authenticate"):
        if name in error.headers:
            response.headers[name] = error.headers[name]
    return response
