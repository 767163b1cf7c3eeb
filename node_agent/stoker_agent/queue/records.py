"""The queue's database. Every change is one transaction, which is on disk when it ends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from stoker_agent.database.files import FileConnection
from stoker_agent.database.interface import Connection, Part, Store
from stoker_core.errors import StokerError
from stoker_fleet.queue import QueueSettings

LEASED = "pending INDEXED BY leased"  # with `lease IS NOT NULL`, so that a deep backlog is never scanned


class Records:
    """For one thread."""

    def __init__(self, path: Path | Store) -> None:
        self._connection: Connection = (
            FileConnection(path, Part.QUEUE) if isinstance(path, Path) else path.connect(Part.QUEUE)
        )

    @cached_property
    def identity(self) -> str:
        return str(self.value("SELECT identity FROM queue"))

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._connection.transaction():
                yield
        except msgspec.DecodeError as error:
            raise StokerError(f"cannot use the queue's records: {error}") from error

    def rows(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values)

    def for_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(statement, rows)

    def audit(self, text: str, actor: str) -> None:
        self._connection.audit("queue", text, actor)

    def value(self, statement: str, *values: object) -> Any:
        """The first row's first column, or None."""
        rows = self.rows(statement, *values)
        return rows[0][0] if rows else None

    def insert(self, statement: str, *values: object) -> int:
        """Gives the new row's id."""
        return int(self.value(f"{statement} RETURNING id", *values))

    def settings(self) -> QueueSettings:
        return msgspec.json.decode(self.value("SELECT settings FROM queue"), type=QueueSettings)

    def change_settings(self, **changes: object) -> None:
        settings = msgspec.structs.replace(self.settings(), **changes)
        self.rows("UPDATE queue SET settings = ?", msgspec.json.encode(settings))
