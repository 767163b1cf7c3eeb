"""Decodes a JSON body into a struct, or says which field is at fault."""

import json
import re
from typing import TypeVar

import msgspec

from stoker_gateway.backend import RequestError
from stoker_gateway.refusals import invalid

T = TypeVar("T")

MAX_BRACKETS = 500_000
MAX_COMMAS = 2_000_000
_MAX_QUOTED_CHARS = 200
_MAX_FIELDS_SEARCHED = 256
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
_FIELD_START = re.compile(r'\s*[{,]\s*"([\w.-]{1,100})"\s*:\s*')


def decode_body(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    # Parsing holds up every stream, for a time that follows the number of values. Counting their marks does not.
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
        message = f"The request body has over {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas."
        raise RequestError(413, message, code="request_too_large")
    try:
        # msgspec checks UTF-8 only in the fields that it keeps.
        return decoder.decode(body if body.isascii() else body.decode())
    except msgspec.ValidationError as error:
        raise _validation_error(str(error)) from None
    except UnicodeDecodeError:
        problem = "it is not valid UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except msgspec.DecodeError as error:
        problem = str(error)
    field = _first_unreadable_field(body)
    where = f"`{field}`" if field else "the request body"
    raise RequestError(400, f"Cannot read {where} as JSON: {problem}.", code="invalid_json", param=field)


def _validation_error(description: str) -> RequestError:
    """msgspec gives the place only as text: "Expected `int`, got `str` - at `$.messages[0].name`"."""
    problem, found, place = description.replace(" - at `key` in `$", " as a key - at `$").rpartition(" - at `$")
    if not found:
        problem, place = description, ""
    path = place.rstrip("`").replace("[...]", "")
    if missing := _MISSING_FIELD.fullmatch(problem):
        path, problem = f"{path}.{missing[1]}", "it is required"
    if not path:
        return RequestError(400, "The request body must be a JSON object.", code="invalid_json")
    return invalid(path.lstrip("."), problem[:_MAX_QUOTED_CHARS])


def _first_unreadable_field(body: bytes) -> str | None:
    """Syntax errors come with no path, so try the top-level values one by one.

    The standard parser finds where each ends, since it lets lone surrogates and NaN through.
    """
    text = body.decode(errors="surrogateescape")
    lenient = json.JSONDecoder()
    offset = 0
    for _ in range(_MAX_FIELDS_SEARCHED):
        field = _FIELD_START.match(text, offset)
        if field is None:
            break
        try:
            _, offset = lenient.raw_decode(text, field.end())
            msgspec.json.decode(text[field.end() : offset].encode(), type=msgspec.Raw)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return field[1]
    return None
