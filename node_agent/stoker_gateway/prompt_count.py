"""Counts a request's prompt once, so that its cached tokens never lie in another minute or credit than the rest."""

from collections.abc import Callable

from stoker_gateway.backend import Delta


class PromptCount:
    """Calls `count` with the first delta that is not provisional. If the answer breaks off before, with the last."""

    def __init__(self, count: Callable[[Delta], None]) -> None:
        self._count = count
        self._is_due = True
        self._last: Delta | None = None

    def note(self, delta: Delta) -> None:
        if self._is_due:
            self._last = delta
            if not delta.provisional:
                self.settle()

    def settle(self) -> None:
        if self._is_due and self._last:
            self._is_due = False
            self._count(self._last)
