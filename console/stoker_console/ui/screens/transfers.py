"""How fast KV moves between each pair of workers."""

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.base import ListScreen


class TransfersScreen(ListScreen[str]):
    TAB = "Transfers"

    def row_keys(self) -> list[str]:
        return []

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return []
