"""What each key has used, and how long the GPUs have run. It blocks, so it is for one thread beside the loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stoker_agent.accounts.pricing import NO_PRICE, Prices
from stoker_agent.accounts.spans import DAY_S, KEPT_S, MINUTE_S, floor_to, oldest_kept
from stoker_agent.database.files import as_store
from stoker_agent.database.interface import Connection, Part, Store
from stoker_fleet.usage import Credit
from stoker_fleet.usage_report import COUNTS

_ADD_USE = f"""
    INSERT INTO uses VALUES ({", ".join("?" * (8 + len(COUNTS)))})
    ON CONFLICT (span_s, start, tenant, key, model, input_price, cached_price, output_price)
    DO UPDATE SET {", ".join(f"{name} = uses.{name} + excluded.{name}" for name in COUNTS)}
"""
_ADD_GPU_TIME = """
    INSERT INTO gpu_time VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (span_s, start, model, hour_price) DO UPDATE SET gpu_s = gpu_time.gpu_s + excluded.gpu_s
"""
_TAKE_SERIAL = """
    INSERT INTO sources VALUES (?, ?, ?) ON CONFLICT (source)
    DO UPDATE SET serial = excluded.serial, at = excluded.at WHERE excluded.serial > sources.serial RETURNING 1
"""
_LONGEST_GAP_S = 7 * DAY_S


class UsageStore:
    def __init__(self, directory: Path | Store, prices: Prices, *, simulated: bool = False) -> None:
        self._store = as_store(directory, simulated=simulated)
        self._database: Connection | None = None
        self.prices = prices

    def credit(self, credit: Credit, now: float) -> None:
        """All of it or none, and never twice. What a fast clock dated ahead counts as of `now`."""
        rows = []
        for use in credit.uses:
            rest = (use.tenant, use.key, use.model, *self.prices.of(use.model), *(getattr(use, n) for n in COUNTS))
            rows += [(span_s, floor_to(span_s, min(use.at, now)), *rest) for span_s in KEPT_S]
        with self.transaction() as database:
            if database.execute(_TAKE_SERIAL, (credit.source, credit.serial, now)):
                database.executemany(_ADD_USE, rows)

    def count_gpus(self, gpus: Mapping[str, float], running_since: float, now: float) -> None:
        """Each model has had that many since the last count, or since `running_since` if that is later."""
        price = NO_PRICE if self.prices.gpu_hour is None else self.prices.gpu_hour
        with self.transaction() as database:
            ((counted_until,),) = database.execute("SELECT counted_until FROM gpu_clock")
            since = max(counted_until, running_since, now - _LONGEST_GAP_S)
            rows = (
                (span_s, start, model, price, count * (min(now, start + span_s) - max(since, start)))
                for span_s in (KEPT_S if since < now else ())
                for start in range(floor_to(span_s, since), floor_to(MINUTE_S, now) + 1, span_s)
                for model, count in gpus.items()
            )
            database.executemany(_ADD_GPU_TIME, rows)
            database.execute("UPDATE gpu_clock SET counted_until = ?", (now,))

    def forget_old(self, now: float) -> None:
        with self.transaction() as database:
            for span_s in KEPT_S:
                for table in ("uses", "gpu_time"):
                    statement = f"DELETE FROM {table} WHERE span_s = ? AND start < ?"
                    database.execute(statement, (span_s, oldest_kept(span_s, now)))
            database.execute("DELETE FROM sources WHERE at < ?", (oldest_kept(DAY_S, now),))

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """A file is open only meanwhile, so one that is mended or moved away needs no restart."""
        database = self._database = self._database or self._store.connect(Part.USAGE)
        try:
            with database.transaction():
                yield database
        finally:
            if not self._store.is_remote:
                self.close()

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
