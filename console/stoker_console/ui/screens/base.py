"""What every full screen shares."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from stoker_console.ui.bars import Bar
from stoker_console.ui.controls import Controls
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.keys import key_name
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.footer import Hint, footer
from stoker_console.ui.panels.header import Session, header
from stoker_console.ui.panels.notices import notices_page
from stoker_console.ui.panels.overview import HEADER_ROWS, NARROWEST_COLUMNS
from stoker_console.ui.panels.ticker import incident_line, news_count, ticker
from stoker_console.ui.screens.page import Page
from stoker_console.ui.widgets.lines import LinesView
from stoker_fleet.incident import Incident, IncidentKind
from stoker_fleet.view import FleetSource

Key = TypeVar("Key")

FOOTER_ROWS = 1
NEEDS_A_GATEWAY = "That takes a gateway, which `stoker watch --port PORT` starts"
_PAGE_ROWS = 10
_LISTING_INCIDENTS = ("Fleet", "Incidents")  # so they need none in their ticker
_ALWAYS_SHOWN = ("app.help", "app.quit", "app.stop_fleet")
_ALL_ROWS = 1_000_000
_TRIAGE_ACTIONS = ("change_owner", "change_silence", "change_notes", "change_by_test_page")


@dataclass
class Desk:
    """What the screens work from. The app keeps it current."""

    source: FleetSource
    controls: Controls
    fleet: FleetFigures
    session: Session
    go: Callable[[str, str | None], None]  # to the screen with that `TAB`, and there to the row with that id
    replay: Callable[[str], None] = lambda when: None  # as `:replay WHEN` does
    bar: Bar | None = None  # that is being typed in
    banner: Callable[[int], list[Line]] = lambda width: []  # under every screen's header


def changes_the_fleet(action: str) -> bool:
    """Read-only mode removes these actions' keys, from every screen and from the help."""
    return action.startswith("change_")


def is_offered(action: str, *, readonly: bool, watch_only: bool) -> bool:
    """Where servers are only watched, incidents can still be handled."""
    return not changes_the_fleet(action) or not (readonly or (watch_only and action not in _TRIAGE_ACTIONS))


class FleetScreen(Screen[None]):
    """A binding's tooltip is its line in the help."""

    TAB: ClassVar[str]
    ALIASES: ClassVar[tuple[str, ...]] = ()  # more names for it after `:`
    INCIDENT_KINDS: ClassVar[tuple[IncidentKind, ...]] = ()  # whose remedies come first here
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("A", "change_as_advised", show=False, tooltip="apply the remedy or the advice", id="autopilot.apply"),
        Binding("a", "change_autopilot", show=False, tooltip="switch the autopilot", id="autopilot.switch"),
        Binding("e", "events", show=False, tooltip="all warnings and events, in full", id="fleet.events"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__()
        self.desk = desk
        self.listing: Listing[Any] | None = None  # with one, the keys to filter, sort and mark work
        self._footer = LinesView()
        self._footer.add_class("footer")

    @classmethod
    def described_bindings(cls) -> list[Binding]:
        """Its own and those that it inherits."""
        bindings = [each for base in cls.__mro__ for each in vars(base).get("BINDINGS", ())]
        described = [each for each in bindings if isinstance(each, Binding) and each.tooltip]
        return list({each.key: each for each in reversed(described)}.values())[::-1]

    @property
    def session(self) -> Session:
        return replace(self.desk.session, screen=self.TAB)

    def draw(self) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        """With the footer."""
        if self.is_mounted:
            self.draw()
            self.draw_footer()

    def draw_footer(self) -> None:
        width, bar = self.app.size.width, self.desk.bar
        self._footer.show([bar.row(width) if bar else footer(self.listing, *self._footer_hints(), width)])

    def top_lines(self, width: int) -> list[Line]:
        """The header, the incident at hand, and the most pressing news."""
        fleet, session = self.desk.fleet, self.session
        lines = header(fleet, session, width, HEADER_ROWS) + self.desk.banner(width)
        if self.TAB not in _LISTING_INCIDENTS and (incidents := fleet.view.open_incidents):
            at_hand = self.incident_at_hand()
            if (shown := at_hand or incidents[0]).silenced_until is None:
                lines.append(incident_line(shown, fleet.view, bool(at_hand) and not session.readonly, width))
        return lines + (ticker(fleet.view, session, width)[:1] if news_count(fleet.view) else [])

    def refresh_bindings(self) -> None:
        super().refresh_bindings()
        if self.is_mounted:
            self.draw_footer()

    def reveal(self, subject: str) -> None:
        """Select the row with that id. The screen may not be mounted yet."""

    def selected_identity(self) -> Hashable | None:
        """The selected row's, as `listing` has it."""
        return None

    def text_to_copy(self) -> str | None:
        return None

    def incident_at_hand(self) -> Incident | None:
        """The one whose remedy `A` applies."""
        incidents = self.desk.fleet.view.open_incidents
        return min(incidents, key=lambda incident: incident.kind not in self.INCIDENT_KINDS, default=None)

    def on_mount(self) -> None:
        self.mount(self._footer)
        self.draw()
        self.draw_footer()

    def on_resize(self) -> None:
        self.redraw()

    def on_screen_resume(self) -> None:
        self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        desk = self.desk
        if not is_offered(action, readonly=desk.session.readonly, watch_only=desk.fleet.view.watch_only):
            return False
        return not (desk.fleet.servers and changes_the_fleet(action)) or self.supports(action, parameters)

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Whether the selection can take this change. Asked only in a fleet with external workers."""
        return True

    def action_change_as_advised(self) -> None:
        if incident := self.incident_at_hand():
            self.desk.controls.apply_remedy(incident)
        else:
            self.desk.controls.apply_advice()

    def action_change_autopilot(self) -> None:
        self.desk.controls.switch_autopilot()

    def action_events(self) -> None:
        fleet = self.desk.fleet
        self.app.push_screen(Page("Warnings and events (UTC)", lambda width: notices_page(fleet, width)))

    def _footer_hints(self) -> tuple[list[Hint], list[Hint]]:
        """The screen's keys and then the app's, and those that are always shown."""
        shown: dict[str, tuple[Binding, Hint]] = {}
        for _, binding, enabled, _ in self.active_bindings.values():
            if binding.show and binding.description and enabled:
                hint = binding.key_display or key_name(binding.key), binding.description
                shown.setdefault(binding.action, (binding, hint))
        keys = [hint for binding, hint in shown.values() if binding.id not in _ALWAYS_SHOWN]
        if replay := self.desk.session.replay:
            leave = [] if replay.bundle else [(":live", "leave")]
            keys = [("[ ]", "step"), ("p", "pause" if replay.playing else "play"), *leave, *keys]
        return keys, [hint for binding, hint in shown.values() if binding.id in _ALWAYS_SHOWN]


class ListScreen(FleetScreen, Generic[Key]):
    """Drawn whole, around one list. The selection is a row's key, so it stays on that row wherever the row goes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False, id="list.up"),
        Binding("down,j", "move(1)", show=False, id="list.down"),
        Binding("pageup", f"move({-_PAGE_ROWS})", show=False, id="list.page_up"),
        Binding("pagedown", f"move({_PAGE_ROWS})", show=False, id="list.page_down"),
        Binding("home,g", f"move({-_ALL_ROWS})", show=False, id="list.first"),
        Binding("end,G", f"move({_ALL_ROWS})", show=False, id="list.last"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.selected: Key | None = None
        self._lines = LinesView()
        self._settled_at = 0
        self._awaited: Key | None = None  # the selection, while there are no rows

    def row_keys(self) -> Sequence[Key]:
        raise NotImplementedError

    def body(self, index: int, width: int, height: int) -> list[Line]:
        """`index` is the selected row's, or 0 if there is none."""
        raise NotImplementedError

    def selected_identity(self) -> Hashable | None:
        return self.selected

    def compose(self) -> ComposeResult:
        yield self._lines

    def draw(self) -> None:
        width = max(self.app.size.width, NARROWEST_COLUMNS)
        height = self.app.size.height - FOOTER_ROWS
        lines = self.top_lines(width)
        lines += self.body(self._settle(0), width, height - len(lines))
        self._lines.show(lines[: max(height, 0)])

    def action_move(self, rows: int) -> None:
        self._settle(rows)
        self.draw()
        if self.desk.fleet.servers:  # whose keys differ from row to row
            self.draw_footer()

    def _settle(self, rows: int) -> int:
        """When the selected row has gone, the one that took its place is selected."""
        keys = self.row_keys()
        wanted = self._awaited if self.selected is None else self.selected
        if not keys:
            self.selected, self._awaited = None, wanted
            return 0
        index = 0 if wanted is None else keys.index(wanted) if wanted in keys else min(self._settled_at, len(keys) - 1)
        self._settled_at = max(0, min(index + rows, len(keys) - 1))
        self.selected, self._awaited = keys[self._settled_at], None
        return self._settled_at
