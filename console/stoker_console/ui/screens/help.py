"""The keys, and how to read the screen."""

from stoker_console.ui.drawing.bars import EMPTY, HOLLOW, SOLID
from stoker_console.ui.drawing.lines import Line, fit, text
from stoker_console.ui.drawing.palette import BRAND, STRONG
from stoker_console.ui.figures.traffic import WINDOW_S
from stoker_console.ui.screens.page import Page

_CHANGING_KEYS = (
    ("r Enter", "change its role, after a preview"),
    ("C D R", "cordon or uncordon, drain, restart it, after a preview"),
)
_READING = (
    ("p50 p90", f"percentiles over all gateways, last {WINDOW_S} s"),
    ("▂▅█ _ ·", "history, newest at the right: a value, zero, no sample"),
    (f"{SOLID} {HOLLOW} {EMPTY}", "KV blocks: held by requests, kept for reuse, free"),
    ("busy", "share of time spent computing"),
    ("tok/s", "prompt tokens computed plus tokens generated"),
    ("n/a", "unknown, which is not zero"),
)


class HelpScreen(Page):
    def __init__(self, *, readonly: bool, owns_fleet: bool) -> None:
        keys = [
            ("↑ ↓ k j", "select a worker (also PgUp, PgDn, g, G)"),
            *([] if readonly else _CHANGING_KEYS),
            ("d", "all its details"),
            ("e", "all warnings and events, in full"),
            ("p", "freeze the view, or resume; the fleet runs on"),
            ("Esc", "close a dialog"),
            ("q", "quit and stop the fleet" if owns_fleet else "quit; the fleet runs on"),
        ]
        lines = [text("Keys", STRONG), *map(_entry, keys), [], text("Reading it", STRONG), *map(_entry, _READING)]
        super().__init__("Help", lambda width: lines, widest_columns=72)


def _entry(entry: tuple[str, str]) -> Line:
    return fit(text(entry[0], BRAND), 10) + text(entry[1])
