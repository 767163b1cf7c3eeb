"""A Prometheus page, and how its counters moved since the last."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

MAX_SERIES = 8192
_MAX_LINE_CHARACTERS = 8192
_LARGEST_VALUE = 2.0**53
_COUNTER_ENDINGS = ("_total", "_bucket", "_count")
_START_TIME = "process_start_time_seconds"

Labels = frozenset[tuple[str, str]]
Series = tuple[str, Labels]


@dataclass
class Page:
    """Names are without the engine's prefix. A value that is no count (negative, infinite or NaN) is None."""

    series: dict[str, dict[Labels, float | None]] = field(default_factory=dict)
    started: str | None = None  # differs for each process, where the server tells

    def rows(self, *names: str, **wanted: str) -> list[tuple[dict[str, str], float]]:
        """Of the first name that has any: the later ones are older spellings, which a server may publish as well."""
        for name in names:
            rows = [(dict(labels), value) for labels, value in self.series.get(name, {}).items() if value is not None]
            if rows:
                return [row for row in rows if wanted.items() <= row[0].items()]
        return []

    def total(self, *names: str, **wanted: str) -> float | None:
        return sum(value for _, value in self.rows(*names, **wanted)) if self.rows(*names) else None

    def mean(self, *names: str) -> float | None:
        rows = self.rows(*names)
        return sum(value for _, value in rows) / len(rows) if rows else None

    def buckets(self, *names: str) -> dict[float, float] | None:
        """Cumulative counts by upper bound, over all label sets."""
        counts: dict[float, float] = {}
        for labels, value in self.rows(*(f"{name}_bucket" for name in names)):
            with suppress(ValueError):
                if (bound := float(labels.get("le", ""))) >= 0:
                    counts[bound] = counts.get(bound, 0.0) + value
        return counts or None

    def counters(self) -> Iterator[tuple[Series, float | None]]:
        for name, rows in self.series.items():
            if name.endswith(_COUNTER_ENDINGS):
                yield from (((name, labels), value) for labels, value in rows.items())


def parse_page(body: bytes, prefix: str, names: Collection[str]) -> Page:
    """Line by line, so that a bad one costs only itself, and the many that we do not use cost nothing."""
    page, count = Page(), 0
    for line in body.decode(errors="replace").split("\n"):
        name = line.partition("{")[0].partition(" ")[0]
        short = name[len(prefix) + 1 :]
        wanted = name.startswith((f"{prefix}:", f"{prefix}_")) and short in names
        if len(line) > _MAX_LINE_CHARACTERS or not (wanted or name == _START_TIME):
            continue
        with suppress(ValueError, IndexError, OverflowError):
            sample = next(iter(text_string_to_metric_families(line))).samples[0]
            if not wanted:
                page.started = str(sample.value) if math.isfinite(sample.value) else None
                continue
            value = float(sample.value) if 0 <= sample.value <= _LARGEST_VALUE else None
            page.series.setdefault(short, {})[frozenset(sample.labels.items())] = value
            if (count := count + 1) == MAX_SERIES:
                break
    return page


class Odometer:
    """Follows each series by itself, since one rank may restart alone. In doubt it counts too little, never twice."""

    def __init__(self) -> None:
        self.starts = 1
        self._last: dict[Series, float | None] | None = None  # None until there is a page to count from
        self._started: str | None = None

    @property
    def has_read(self) -> bool:
        return self._last is not None

    def restart(self) -> None:
        self.starts += 1
        self._started = None
        self._last = None if self._last is None else {}

    def advance(self, page: Page, was_gone: bool = False) -> Page:
        """The counters' growth. The first page has none: what came before it is not ours to report."""
        now = dict(page.counters())
        if self._is_another_process(page, now, was_gone):
            self.restart()
        self._started = page.started or self._started
        last = self._last if self._last is not None else dict(now)
        fallen = {_whole(key) for key, value in now.items() if value is not None and value < (last.get(key) or 0)}
        if fallen:
            self.starts += 1
            owners = {_owner(key) for key in fallen}
            # A new process publishes some series only later, and their return is not one more restart.
            last = {
                key: value
                for key, value in last.items()
                if _whole(key) not in fallen and (key in now or _owner(key) not in owners)
            }
        growth = Page()
        for key, value in now.items():
            if key not in last and len(last) >= 2 * MAX_SERIES:
                continue
            before = last.get(key, 0.0)
            last[key] = value if value is not None else last.get(key)
            if value is not None:
                growth.series.setdefault(key[0], {})[key[1]] = 0.0 if before is None else value - before
        self._last = last
        return growth

    def _is_another_process(self, page: Page, now: dict[Series, float | None], was_gone: bool) -> bool:
        if page.started and self._started:
            return page.started != self._started
        moved = [key for key, value in (self._last or {}).items() if value]
        return was_gone and not any(key in now for key in moved)


def _whole(key: Series) -> Series:
    """A histogram's buckets are reset together."""
    return key[0], frozenset(label for label in key[1] if label[0] != "le")


def _owner(key: Series) -> str | None:
    """The vLLM engine that a series belongs to, if any."""
    return dict(key[1]).get("engine")
