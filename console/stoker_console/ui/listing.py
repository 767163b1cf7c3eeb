"""What an operator has done to a list: its filter, its order and its marks."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

Row = TypeVar("Row")


class Listing(Generic[Row]):
    def __init__(
        self,
        identity: Callable[[Row], Hashable],
        words: Callable[[Row], str],
        sorts: Mapping[str, Callable[[Row], Any]],
    ) -> None:
        """`words` is what the filter searches. Each of `sorts` gives a key that puts the most notable rows first."""
        self.identity, self._words, self.sorts = identity, words, sorts
        self.filter = ""  # every word must be there; a leading "!" inverts
        self.sort: str | None = None  # None: the order that the rows come in
        self.reverse = False
        self.marks: set[Hashable] = set()
        self.counts: tuple[int, int] | None = None  # of the rows last arranged: shown, and all

    def arrange(self, rows: Iterable[Row]) -> list[Row]:
        """Give it every row: marks on any others are forgotten."""
        shown = list(rows)
        total = len(shown)
        if self.marks:
            self.marks &= set(map(self.identity, shown))
        if wanted := self.filter.removeprefix("!").casefold().split():
            inverted = self.filter.startswith("!")
            shown = [row for row in shown if all(map(self._words(row).casefold().__contains__, wanted)) != inverted]
        self.counts = len(shown), total
        if self.sort:
            shown.sort(key=self.sorts[self.sort])
        return shown[::-1] if self.reverse else shown

    def next_sort(self) -> None:
        orders = [None, *self.sorts]
        self.sort = orders[(orders.index(self.sort) + 1) % len(orders) if self.sort in orders else 0]
        self.reverse = False

    def is_marked(self, row: Row) -> bool:
        return self.identity(row) in self.marks
