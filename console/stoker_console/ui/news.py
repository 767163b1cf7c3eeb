"""What happens while the console is open, and deserves a notice whichever screen it shows."""

from collections.abc import Iterator

from textual.notifications import SeverityLevel

from stoker_console.ui.figures.lead import operations_of
from stoker_fleet.incident import Severity
from stoker_fleet.operation import OperationState
from stoker_fleet.view import FleetView

_MOST_NAMED_INCIDENTS = 2
_MOST_REMEMBERED_INCIDENTS = 5000

Notice = tuple[str, SeverityLevel]


class News:
    def __init__(self) -> None:
        self._newest_operation: int | None = None
        self._unfinished: set[int] = set()
        self._heard_nodes: set[str] = set()
        self._incidents: dict[str, None] = {}  # oldest first

    def since_last(self, view: FleetView) -> list[Notice]:
        return [*self._failures(view), *self._openings(view)]

    def _failures(self, view: FleetView) -> Iterator[Notice]:
        operations = operations_of(view)
        for each in operations if self._newest_operation is not None else ():
            is_news = each.id in self._unfinished or each.id > (self._newest_operation or 0)
            if is_news and each.state is OperationState.FAILED and each.ended_at:
                yield f"#{each.id} failed: {each.cause}", "error"
        if view.lead:
            self._newest_operation = max((each.id for each in operations), default=0)
            self._unfinished = {each.id for each in operations if each.ended_at is None}

    def _openings(self, view: FleetView) -> Iterator[Notice]:
        """Those in a node's first report were open before the console was."""
        opened = []
        for node in view.nodes:
            if node.status is None:
                continue
            for each in node.status.incidents:
                is_news = each.id not in self._incidents and node.id in self._heard_nodes
                if is_news and each.closed_at is None and each.silenced_until is None:
                    opened.append(each)
                self._incidents[each.id] = None
            self._heard_nodes.add(node.id)
        while len(self._incidents) > _MOST_REMEMBERED_INCIDENTS:
            del self._incidents[next(iter(self._incidents))]
        if len(opened) > _MOST_NAMED_INCIDENTS:
            yield f"{len(opened)} incidents have opened. :incidents lists them", "error"
            return
        for each in opened:
            yield f"New incident: {each.summary}", "error" if each.severity is Severity.CRITICAL else "warning"
