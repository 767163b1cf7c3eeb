"""Splits what a process wrote into records."""

import re
import time
from dataclasses import dataclass, field
from datetime import datetime

from stoker_fleet.logs import LogLine

LONGEST_LINE_CHARS = 2000
LONGEST_RECORD_CHARS = 32_000

_OURS = re.compile(
    r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}Z) (DEBUG|INFO|WARNING|ERROR|CRITICAL) ([^ ]{1,200}): ?(.*)", re.ASCII
)
_GLOG = re.compile(  # Mooncake's, in local time, and in older builds with no year
    r"([IWEF])(\d{4})?(\d\d)(\d\d) (\d\d:\d\d:\d\d\.\d{6}) +\d+ ([^ \]]{1,200})\] ?(.*)", re.ASCII
)
_GLOG_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}
_DUMPS = {
    "Fatal Python error": "CRITICAL",
    "Traceback (most recent call last)": "ERROR",
    "Timeout (": "WARNING",
    "Thread 0x": "WARNING",
    "Current thread 0x": "WARNING",
}
_DUMP_STARTS = tuple(_DUMPS)
_ROUTINE = ("DEBUG", "INFO")


@dataclass
class _Record:
    at: float | None
    level: str
    logger: str
    lines: list[str] = field(default_factory=list)


def parse_records(data: bytes, node: str, source: str, written_at: float, from_a_record: bool) -> list[LogLine]:
    """Unless `data` begins `from_a_record`, what comes before its first time stamp is taken for a remnant.

    `written_at` is when its last byte was written.
    """
    records: list[_Record] = []
    for line in data.decode(errors="replace").removesuffix("\n").split("\n"):
        line = line.rstrip("\r").rpartition("\r")[2].lstrip("\0")  # a progress bar's last state
        if (record := _stamped(line, written_at)) or (record := _unstamped(line, records[-1] if records else None)):
            records.append(record)
        elif records:
            records[-1].lines.append(line)
    if not from_a_record and any(record.at is not None for record in records):
        del records[: next(index for index, record in enumerate(records) if record.at is not None)]
    latest = next((record.at for record in reversed(records) if record.at is not None), written_at)
    at, lines = max(written_at, latest), []  # a file's clock is coarser than a process's
    for record in reversed(records):
        at = at if record.at is None else record.at
        lines.append(LogLine(at, node, source, record.level, _bounded(record.lines), record.logger))
    return lines[::-1]


def _stamped(line: str, written_at: float) -> _Record | None:
    try:
        if match := _OURS.match(line):
            return _Record(datetime.fromisoformat(match[1]).timestamp(), match[2], match[3], [match[4]])
        if match := _GLOG.match(line):
            year = match[2] or time.localtime(written_at).tm_year
            at = datetime.fromisoformat(f"{year}-{match[3]}-{match[4]} {match[5]}").timestamp()
            return _Record(min(at, written_at), _GLOG_LEVELS[match[1]], match[6], [match[7]])
    except (ValueError, OverflowError):  # it only looks like a time
        pass
    return None


def _unstamped(line: str, last: _Record | None) -> _Record | None:
    """None if it continues `last`. What a library or a dying interpreter prints is no part of a routine record."""
    if line.startswith(_DUMP_STARTS):
        level = next(level for start, level in _DUMPS.items() if line.startswith(start))
        if last is None or last.level in (*_ROUTINE, "") or level == "CRITICAL":
            return _Record(None, level, "", [line])
        return None
    if not line.strip() or (last and (line[0].isspace() or last.level not in (*_ROUTINE, ""))):
        return None
    return _Record(None, "", "", [line])


def _bounded(lines: list[str]) -> str:
    """A long one keeps both ends, since a traceback names its cause last."""
    cut = LONGEST_LINE_CHARS - 40
    shortened = (
        line if len(line) <= LONGEST_LINE_CHARS else f"{line[:cut]}… [{len(line) - cut:,} more characters]"
        for line in lines
    )
    text = "\n".join(shortened).rstrip()
    if len(text) <= LONGEST_RECORD_CHARS:
        return text
    half = LONGEST_RECORD_CHARS // 2 - 40
    head, tail = text[:half].rpartition("\n")[0], text[-half:].partition("\n")[2]
    left_out = text.count("\n") - head.count("\n") - tail.count("\n") - 1
    return f"{head}\n… [{left_out:,} lines left out]\n{tail}"
