"""What is wrong, why, and the fix."""

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.base import ListScreen


class IncidentsScreen(ListScreen[str]):
    TAB = "Incidents"

    def row_keys(self) -> list[str]:
        return []

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return []
