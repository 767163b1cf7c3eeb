"""Reads a trace of requests: Mooncake's JSON lines, or Azure's CSV. The content says which it is."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import msgspec

from stoker_core.errors import StokerError

HASH_BLOCK_TOKENS = 512  # that one of Mooncake's ids stands for
MAX_TOKENS = 10_000_000  # in one prompt, or one answer
MAX_LINE_CHARACTERS = 2**20
# Reading stops at the first of these, so that the start of a week-long trace can be replayed.
MAX_REQUESTS = 500_000
MAX_HASH_IDS = 4_000_000
MAX_LINES = 2_000_000
MAX_CHARACTERS = 2**28

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_LINES_TO_FIRST_RECORD = 20  # a title or comments may come first
_SHOWN_CHARACTERS = 40
# "1.000" is left out: it is one in some countries, and a thousand in others.
_WHOLE_NUMBER = re.compile(r"(\d{1,12}|\d{1,3}(?:[,'\s]\d{3}){1,3})(?:\.00?)?")
_WITH_EXPONENT = re.compile(r"\d(\.\d{1,20})?[eE]\+?0?\d")  # as NumPy saves numbers
_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class TraceError(StokerError):
    """The file cannot be read as a trace."""


class TraceRequest(NamedTuple):
    at_s: float  # from the trace's first request
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()  # one for each `HASH_BLOCK_TOKENS`; what they leave uncovered is shared with nothing


@dataclass(frozen=True)
class Trace:
    format: str  # "mooncake" or "azure"
    requests: list[TraceRequest]  # by time, then in the file's order; never empty
    unread_from_line: int | None = None  # if the file goes on beyond the limits


class _MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e14)]  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] | None = None


def read_trace(path: Path) -> list[TraceRequest]:
    """All of it, in order of time. Raises `TraceError`."""
    trace = load_trace(path)
    if trace.unread_from_line:
        raise TraceError(f"{path}, line {trace.unread_from_line}: the trace is too long to read whole")
    return trace.requests


def load_trace(path: Path) -> Trace:
    """As much as the limits allow. Raises `TraceError`."""
    try:
        with path.open("rb") as file:
            wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = _Lines(io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="replace"))
            try:
                return _parse(lines)
            except (ValueError, csv.Error) as error:
                raise TraceError(f"{path}, line {max(1, lines.number)}: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


class _Lines:
    """Those that are neither blank nor comments. `number` is that of the last one read."""

    def __init__(self, file: TextIO) -> None:
        self.number = 0
        self.full = False  # set it to end the reading
        self.unread_from: int | None = None
        self._file = file
        self._characters = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        while not self.unread_from and (line := self._file.readline(MAX_LINE_CHARACTERS + 1)):
            self.number += 1
            self._characters += len(line)
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"it is over {MAX_LINE_CHARACTERS} characters long")
            text = line.strip().lstrip("\ufeff")  # files that were joined each bring their own mark
            counts = bool(text) and not text.startswith("#")
            if (self.full and counts) or self.number > MAX_LINES or self._characters > MAX_CHARACTERS:
                self.unread_from = self.number
            elif counts:
                return line.lstrip("\ufeff")
        raise StopIteration


def _parse(lines: _Lines) -> Trace:
    name, records = _recognize(lines)
    requests, hash_ids = [], 0
    for request in records:
        requests.append(request)
        hash_ids += len(request.hash_ids)
        lines.full = len(requests) >= MAX_REQUESTS or hash_ids >= MAX_HASH_IDS
    if not requests:
        raise ValueError("no request follows the header")
    requests.sort(key=lambda request: request.at_s)
    first_s = requests[0].at_s
    for index, request in enumerate(requests):
        requests[index] = TraceRequest(round(request.at_s - first_s, 6), *request[1:])
    return Trace(name, requests, lines.unread_from)


def _recognize(lines: _Lines) -> tuple[str, Iterator[TraceRequest]]:
    first_number = 0
    for line in islice(lines, _LINES_TO_FIRST_RECORD):
        if not first_number and line.lstrip().startswith(("{", "[")):
            return "mooncake", map(_mooncake_request, chain([line], lines))
        first_number = first_number or lines.number
        for delimiter in ",;\t|":
            header = _column_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if len(set(header) & set(_column_names(_COLUMNS))) > 1:
                return "azure", _azure_requests(header, csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    if not first_number:
        raise ValueError("the file holds no request")
    lines.number = first_number
    raise ValueError(f"expected a JSON object, as in Mooncake's traces, or Azure's header {','.join(_COLUMNS)}")


def _mooncake_request(line: str) -> TraceRequest:
    try:
        fields = msgspec.json.decode(line.strip())
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"each line must be one whole JSON object ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError("each line must be one JSON object")
    record = msgspec.convert({name.lower(): value for name, value in fields.items()}, _MooncakeLine, strict=False)
    hash_ids = record.hash_ids or ()
    whole, rest = divmod(record.input_length, HASH_BLOCK_TOKENS)
    if len(hash_ids) not in (0, whole, whole + bool(rest)):
        raise ValueError(
            f"an input_length of {record.input_length} needs {whole + bool(rest)} hash_ids, "
            f"one for each {HASH_BLOCK_TOKENS} tokens, and there are {len(hash_ids)}"
        )
    return TraceRequest(record.timestamp / 1000, record.input_length, record.output_length, hash_ids)


def _column_names(cells: list[str] | tuple[str, ...]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell).lower() for cell in cells]


def _azure_requests(header: list[str], rows: Iterator[list[str]]) -> Iterator[TraceRequest]:
    for column, name in zip(_COLUMNS, _column_names(_COLUMNS), strict=True):
        if header.count(name) != 1:
            raise ValueError(f"the header must have one column {column}, and has {header.count(name)}")
    time, prompt, output = map(header.index, _column_names(_COLUMNS))
    for row in rows:
        if not "".join(row).strip():
            continue
        if len(row) <= max(time, prompt, output) or any(map(str.strip, row[len(header) :])):
            raise ValueError(f"the header has {len(header)} fields, and this line has {len(row)}")
        if row[time].strip().lower() == "timestamp" and _column_names(row) == header:  # files that were joined
            continue
        yield TraceRequest(_unix_s(row[time]), _tokens(row[prompt], _COLUMNS[1]), _tokens(row[output], _COLUMNS[2]))


def _unix_s(cell: str) -> float:
    """Azure wrote seven decimals and no zone in 2023, and six or none with +00:00 in 2024."""
    text = cell.strip()
    try:
        if _DATE_AND_TIME.match(text):
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        pass
    raise ValueError(f"{_COLUMNS[0]} must be a time such as 2024-01-31 23:59:58.25, not {_shown(text)}")


def _tokens(cell: str, column: str) -> int:
    text = cell.strip()
    if match := _WHOLE_NUMBER.fullmatch(text):
        text = "".join(filter(str.isdecimal, match[1]))
    if (match or _WITH_EXPONENT.fullmatch(text)) and (tokens := float(text)).is_integer() and tokens <= MAX_TOKENS:
        return int(tokens)
    raise ValueError(f"{column} must be a whole number from 0 to {MAX_TOKENS}, not {_shown(cell)}")


def _shown(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
