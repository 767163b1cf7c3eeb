"""Serves the logs of the node's processes. A query only chooses among the files that are there: it names no path."""

import asyncio
import logging
import os
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Annotated

import msgspec
from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.host.supervisor import MAX_LOG_BYTES
from stoker_agent.logs.file import LogFile, Place
from stoker_core.errors import StokerError
from stoker_fleet.config import AGENT_ID
from stoker_fleet.logs import LOGS_PATH, LogLine, LogPage, LogQuery

log = logging.getLogger(__name__)

MOST_FILES = 64  # the last written; retired workers leave theirs
MOST_PAGE_CHARS = 2**20
_MOST_READERS = 2
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_CURSOR = msgspec.json.Decoder(dict[str, tuple[_Number, _Number]])


class LogShelf:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._readers = asyncio.Semaphore(_MOST_READERS)

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(LOGS_PATH, LogQuery, self._read)]

    async def run(self) -> None:
        """An agent that logs to a terminal or to systemd keeps a copy where the others are."""
        path, root = self._post.directory / f"{AGENT_ID}.log", logging.getLogger()
        if self._post.fleet.simulation or _is_stderr(path):
            return
        try:
            handler = _QuietHandler(path, "a", MAX_LOG_BYTES, backupCount=1, encoding="utf-8", errors="replace")
        except OSError as error:
            log.warning("the agent's own log cannot be served: %s", error)
            return
        handler.setFormatter(next((each.formatter for each in root.handlers), None))
        root.addHandler(handler)
        try:
            await asyncio.Event().wait()
        finally:
            root.removeHandler(handler)
            with suppress(OSError):
                handler.close()

    async def _read(self, query: LogQuery) -> LogPage:
        node = self._post.node
        async with self._readers:
            return await asyncio.to_thread(read_logs, self._post.directory, node.id, set(node.workers), query)


class _QuietHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, stderr still has the record."""


def _is_stderr(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(os.fstat(sys.stderr.fileno()), path.stat())
    return False


def read_logs(directory: Path, node: str, workers: Collection[str], query: LogQuery) -> LogPage:
    """Blocks. One process's log comes with what the agent said of that process."""
    source = None if query.target == node else query.target
    paths = _log_files(directory)
    if source is not None:
        if source not in paths and source not in workers:
            return LogPage([], {})
        paths = {name: path for name, path in paths.items() if name in (source, AGENT_ID)}
    places, wanted = _places(query.after.get(node)), _matcher(source, query.contains)
    lines, skipped, cursor = list[LogLine](), [], dict[str, Place]()
    for name, path in list(paths.items())[:MOST_FILES]:
        file = LogFile(path, node, wanted)
        try:
            reading = file.last(query.count) if places is None else file.since(places.get(name))
        except OSError as error:
            skipped.append(f"the log of {name} on {node} cannot be read: {error.strerror}")
            cursor |= {name: places[name]} if places and name in places else {}
            continue
        lines += reading.lines
        cursor[name] = reading.place
        skipped += [f"the log of {name} on {node}: {reading.skipped}"] if reading.skipped else []
    lines.sort(key=lambda line: line.at)
    kept = _within_a_page(lines[-query.count :])
    if len(kept) < (min(len(lines), query.count) if places is None else len(lines)):
        skipped.append(f"{node} left out {len(lines) - len(kept):,} earlier records, which one answer cannot hold")
    encoded = msgspec.json.encode({name: (place.offset, place.print) for name, place in cursor.items()})
    return LogPage(kept, {node: encoded.decode()}, skipped=skipped)


def _log_files(directory: Path) -> dict[str, Path]:
    """By source, the last written first."""
    found = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.name.endswith(".log") and entry.name.isprintable() and entry.is_file():
                        found.append((entry.stat().st_mtime, Path(entry.path)))
    except OSError as error:
        raise StokerError(f"cannot list the logs in {directory}: {error.strerror}") from error
    return {path.stem: path for _, path in sorted(found, reverse=True)}


def _places(cursor: str | None) -> dict[str, Place] | None:
    try:
        return None if cursor is None else {name: Place(*pair) for name, pair in _CURSOR.decode(cursor).items()}
    except ValueError as error:
        raise StokerError(f"the cursor is not one that this agent gave: {error}") from error


def _matcher(source: str | None, contains: str) -> Callable[[LogLine], bool]:
    phrase, mention = contains.casefold(), re.compile(rf"(?<![\w.-]){re.escape(source or '')}(?![\w-]|\.\w)")

    def wanted(line: LogLine) -> bool:
        if source not in (None, line.source) and not mention.search(line.text):
            return False
        return not phrase or phrase in line.words.casefold()

    return wanted


def _within_a_page(lines: list[LogLine]) -> list[LogLine]:
    chars = 0
    for index in reversed(range(len(lines))):
        chars += len(lines[index].text)
        if chars > MOST_PAGE_CHARS:
            return lines[index + 1 :]
    return lines
