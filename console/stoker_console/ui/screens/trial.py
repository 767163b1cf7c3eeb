"""A prompt box, to try the fleet."""

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.base import ListScreen


class TrialScreen(ListScreen[str]):
    TAB = "Try"

    def row_keys(self) -> list[str]:
        return []

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return []
