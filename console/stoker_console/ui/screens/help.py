"""The keys, and how to read the screen."""

from collections.abc import Iterable, Sequence

from textual.binding import Binding

from stoker_console.ui.commands import Command
from stoker_console.ui.drawing.bars import EMPTY, HOLLOW, SOLID
from stoker_console.ui.drawing.lines import Line, beside, column_of, fit, hanging, text, width_of, wrapped
from stoker_console.ui.drawing.palette import BRAND, MUTED, STRONG
from stoker_console.ui.figures.traffic import WINDOW_S
from stoker_console.ui.keys import keys_of
from stoker_console.ui.panels.cache.marks import DOWN, LEASED, UP
from stoker_console.ui.panels.header import NUMBERED_SCREENS
from stoker_console.ui.screens.base import FleetScreen, is_offered
from stoker_console.ui.screens.page import Page

_NARROWEST_COLUMN = 56
_WIDEST_COLUMNS = 190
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

Section = tuple[str, Sequence[tuple[str, str]]]


class HelpScreen(Page):
    """The open screen's keys come first, so they show without scrolling."""

    def __init__(
        self,
        shown: type[FleetScreen],
        screens: Sequence[type[FleetScreen]],
        shared: Sequence[Binding],
        commands: Sequence[Command],
        readonly: bool,
        watch_only: bool = False,
    ) -> None:
        def described(bindings: Iterable[Binding]) -> list[tuple[str, str]]:
            offered = [each for each in bindings if is_offered(each.action, readonly=readonly, watch_only=watch_only)]
            return [(keys_of(each), each.tooltip) for each in offered if each.tooltip]

        def own_keys(screen: type[FleetScreen], title: str) -> Section:
            return title, described(each for each in screen.described_bindings() if each not in common)

        def title(number: int, screen: type[FleetScreen]) -> str:
            key = f"{number % NUMBERED_SCREENS} " if number <= NUMBERED_SCREENS else ""
            return f"{key}{screen.TAB}  {' '.join(f':{name}' for name in (screen.TAB.lower(), *screen.ALIASES))}"

        common, tabs = FleetScreen.described_bindings(), {screen.TAB.lower() for screen in screens}
        moving = [("1-9 0", "open a screen"), ("↑ ↓ k j", "select (also PgUp, PgDn, g, G)")]
        sections = [
            own_keys(shown, f"Keys on {shown.TAB}"),
            ("Keys on every screen", moving + described([*common, *shared])),
            ("Commands", [(each.usage, each.meaning) for each in commands if each.names[0] not in tabs]),
            *(own_keys(screen, title(number, screen)) for number, screen in enumerate(screens, 1)),
            ("Reading it", _READING),
        ]
        promise = "Actions are off." if readonly else "No key changes the fleet before you confirm its preview."
        if watch_only:
            promise = "These servers are only watched: no key changes them."
        super().__init__("Help", lambda width: [text(promise, MUTED), [], *_columns(sections, width)], _WIDEST_COLUMNS)


def _columns(sections: Sequence[Section], width: int) -> list[Line]:
    count = max(1, width // _NARROWEST_COLUMN)
    blocks = [_section(section, width // count - 2 * (count > 1)) for section in sections]
    even_rows, placed = sum(map(len, blocks)) / count, 0
    columns: list[list[Line]] = [[] for _ in range(count)]
    for block in blocks:
        columns[min(count - 1, int((placed + len(block) / 2) / even_rows))] += block
        placed += len(block)
    rows = max(map(len, columns)) - 1
    return beside(*(column_of(column, width // count, rows) for column in columns))


def _section(section: Section, width: int) -> list[Line]:
    title, entries = section
    name, _, aliases = title.partition("  ")
    keys_width = max([8, *(width_of(text(keys)) for keys, _ in entries)]) + 2
    rows = [row for keys, meaning in entries for row in hanging(fit(text(keys, BRAND), keys_width), meaning, width)]
    heading = hanging(text(f"{name}  ", STRONG), aliases, width, MUTED)
    return [*heading, *(rows or wrapped("none of its own", width, MUTED)), []]
