"""Workers AI's envelope, and every failure in it."""

from aiohttp import web

from stoker_gateway.backend import RequestError
from stoker_gateway.openai_api.errors import error_response

_OUT_OF_CAPACITY = "Capacity temporarily exceeded, please try again."  # clients match on these words
_CAPACITY_CODE, _INTERNAL_CODE, _BAD_INPUT_CODE = 3040, 5001, 5004
_BY_CODE = {"overloaded": _CAPACITY_CODE, "model_not_found": 5007, "invalid_json": 3003, "lora_unsupported": 5005}
_BY_STATUS = {401: 10000, 403: 3023, 404: 7003, 405: 7003, 408: 3007, 413: 3006, 429: 3036, 499: 3008}
_BY_STATUS |= {503: _CAPACITY_CODE}


def envelope(result: object) -> dict[str, object]:
    return {"result": result, "success": True, "errors": [], "messages": []}


def failure(error: RequestError) -> dict[str, object]:
    return {"result": None, "success": False, "errors": [error_entry(error)], "messages": []}


def error_entry(error: RequestError) -> dict[str, object]:
    default = _INTERNAL_CODE if error.status >= 500 else _BAD_INPUT_CODE
    code = _BY_CODE.get(error.code or "") or _BY_STATUS.get(error.status, default)
    message = error.message.encode(errors="replace").decode()  # it may quote undecodable input
    return {"code": code, "message": f"{_OUT_OF_CAPACITY} {message}" if code == _CAPACITY_CODE else message}


def failure_response(error: RequestError) -> web.Response:
    response = error_response(error, failure(error))
    if error.code == "model_not_found":
        response.set_status(400)
    return response
