"""The keys, and how to read the screen."""

from collections.abc import Sequence

from textual.binding import Binding

from stoker_console.ui.drawing.bars import EMPTY, HOLLOW, SOLID
from stoker_console.ui.drawing.lines import Line, beside, fit, text
from stoker_console.ui.drawing.palette import BRAND, MUTED, STRONG
from stoker_console.ui.figures.traffic import WINDOW_S
from stoker_console.ui.panels.cache.marks import DOWN, LEASED, UP
from stoker_console.ui.screens.base import FleetScreen, changes_the_fleet
from stoker_console.ui.screens.page import Page

_COLUMN_WIDTH = 52
_READING = (
    ("p50 p90", f"percentiles over all gateways, last {WINDOW_S} s"),
    ("▂▅█ _ ·", "history: a value, zero, no sample"),
    (f"{SOLID} {HOLLOW} {EMPTY}", "KV blocks: held, kept for reuse, free"),
    (LEASED, "on Cache: kept for another worker to pull"),
    (f"{DOWN} {UP}", "bytes into a tier, and out of it"),
    ("lasts", "from a block's last use to its eviction"),
    ("busy", "share of time spent computing"),
    ("tok/s", "prompt tokens computed plus generated"),
    ("2P + 6D", "workers in prefill and decode; M is mixed"),
    ("◆ ◇", "pinned; moved by an operator"),
    ("→", "a new process is on its way to take over"),
    ("n/a", "unknown, which is not zero"),
)


class HelpScreen(Page):
    def __init__(self, screens: Sequence[type[FleetScreen]], *, readonly: bool, owns_fleet: bool) -> None:
        def keys_of(screen: type[FleetScreen]) -> list[tuple[str, str]]:
            return [
                (" ".join(key if len(key) == 1 else key.capitalize() for key in each.key.split(",")), each.tooltip)
                for each in screen.BINDINGS
                if isinstance(each, Binding) and each.tooltip and not (readonly and changes_the_fleet(each.action))
            ]

        everywhere = [
            (f"1-{len(screens)}", "open a screen"),
            ("↑ ↓ k j", "select (also PgUp, PgDn, g, G)"),
            *keys_of(FleetScreen),
            ("p", "freeze the view, or resume"),
            ("Esc", "close, resume, or go to the first screen"),
            ("q", "quit and stop the fleet" if owns_fleet else "quit; the fleet runs on"),
        ]
        left = _section("Keys", everywhere)
        right = [line for n, each in enumerate(screens, 1) for line in _section(f"{n} {each.TAB}", keys_of(each))]
        reading = _section("Reading it", _READING)
        promise = [] if readonly else [text("No key changes the fleet before you confirm its preview.", MUTED), []]

        def lines(width: int) -> list[Line]:
            if width < 2 * _COLUMN_WIDTH - 2:
                return (promise + left + right + reading)[:-1]
            columns = [left + reading, right]
            rows = max(map(len, columns))
            padded = [[fit(line, _COLUMN_WIDTH) for line in each + [[]] * (rows - len(each))] for each in columns]
            return promise + beside(*padded)[:-1]

        super().__init__("Help", lines)


def _section(title: str, entries: Sequence[tuple[str, str]]) -> list[Line]:
    rows = [fit(text(keys, BRAND), 9) + text(meaning) for keys, meaning in entries]
    return [text(title, STRONG), *rows, []] if rows else []
