"""The logs of every node."""

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.base import ListScreen


class LogsScreen(ListScreen[str]):
    TAB = "Logs"

    def row_keys(self) -> list[str]:
        return []

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return []
