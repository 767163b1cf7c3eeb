"""The usual reasons to refuse a request, each with its status and code."""

from collections.abc import Sequence

from stoker_gateway.backend import RequestError

MAX_NESTING = 64
_RETRY_AFTER_S = 1
_RETRY_AFTER_OUTAGE_S = 5


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(400, f"Invalid `{param}`: {problem}.", code="invalid_value", param=param)


def invalid_schema(param: str, problem: str) -> RequestError:
    return RequestError(400, f"Invalid `{param}`: {problem}.", code="invalid_schema", param=param)


def unsupported(param: str, detail: str) -> RequestError:
    return RequestError(400, f"Unsupported `{param}`: {detail}.", code="unsupported_parameter", param=param)


def too_long(detail: str, param: str = "prompt") -> RequestError:
    return RequestError(400, f"The request is too long: {detail}.", code="context_length_exceeded", param=param)


def unknown_model(name: str, served: Sequence[str]) -> RequestError:
    message = f"The model {name[:200]!r} does not exist. This fleet serves: {', '.join(served)}."
    return RequestError(404, message, code="model_not_found", param="model")


def overloaded(detail: str) -> RequestError:
    return RequestError(429, f"The fleet is at capacity: {detail}.", code="overloaded", retry_after_s=_RETRY_AFTER_S)


def unavailable(detail: str) -> RequestError:
    message = f"The model is unavailable: {detail}."
    return RequestError(503, message, code="model_unavailable", retry_after_s=_RETRY_AFTER_OUTAGE_S)


def check_nesting(value: object, param: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return
    raise invalid(param, f"it nests more than {MAX_NESTING} levels deep")
