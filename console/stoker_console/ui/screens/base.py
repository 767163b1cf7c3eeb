"""What every full screen shares."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from stoker_console.ui.controls import Controls
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.header import Session, header
from stoker_console.ui.panels.notices import notices_page
from stoker_console.ui.panels.overview import HEADER_ROWS, NARROWEST_COLUMNS
from stoker_console.ui.panels.ticker import news_count, ticker
from stoker_console.ui.screens.page import Page
from stoker_console.ui.widgets.lines import LinesView
from stoker_fleet.incident import Incident, IncidentKind
from stoker_fleet.view import FleetSource

Key = TypeVar("Key")

FOOTER_ROWS = 1
_PAGE_ROWS = 10
_ALL_ROWS = 1_000_000


@dataclass
class Desk:
    """What the screens work from. The app keeps it current."""

    source: FleetSource
    controls: Controls
    fleet: FleetFigures
    session: Session
    go: Callable[[str, str | None], None]  # to the screen with that `TAB`, and there to the row with that id


def changes_the_fleet(action: str) -> bool:
    """Read-only mode removes these actions' keys, from every screen and from the help."""
    return action.startswith("change_")


class FleetScreen(Screen[None]):
    """A binding's tooltip is its line in the help."""

    TAB: ClassVar[str]
    ALIASES: ClassVar[tuple[str, ...]] = ()  # more names for it after `:`
    INCIDENT_KINDS: ClassVar[tuple[IncidentKind, ...]] = ()  # whose remedies come first here
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("A", "change_as_advised", show=False, tooltip="apply the autopilot's advice", id="autopilot.apply"),
        Binding("a", "change_autopilot", show=False, tooltip="switch the autopilot", id="autopilot.switch"),
        Binding("e", "events", show=False, tooltip="all warnings and events, in full", id="fleet.events"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__()
        self.desk = desk
        self.listing: Listing[Any] | None = None  # with one, the keys to filter, sort and mark work

    @property
    def session(self) -> Session:
        return replace(self.desk.session, screen=self.TAB)

    def draw(self) -> None:
        raise NotImplementedError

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
        self.draw()

    def on_resize(self) -> None:
        self.draw()

    def on_screen_resume(self) -> None:
        self.draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self.desk.session.readonly and changes_the_fleet(action))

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

    def row_keys(self) -> Sequence[Key]:
        raise NotImplementedError

    def body(self, index: int, width: int, height: int) -> list[Line]:
        """`index` is the selected row's, or 0 if there is none."""
        raise NotImplementedError

    def selected_identity(self) -> Hashable | None:
        return self.selected

    def compose(self) -> ComposeResult:
        yield self._lines
        yield Footer(show_command_palette=False)

    def draw(self) -> None:
        fleet, width = self.desk.fleet, max(self.app.size.width, NARROWEST_COLUMNS)
        height = self.app.size.height - FOOTER_ROWS
        lines = header(fleet, self.session, width, HEADER_ROWS)
        if news_count(fleet.view):
            lines += ticker(fleet.view, self.session, width)[:1]
        lines += self.body(self._settle(0), width, height - len(lines))
        self._lines.show(lines[: max(height, 0)])

    def action_move(self, rows: int) -> None:
        self._settle(rows)
        self.draw()

    def _settle(self, rows: int) -> int:
        keys = self.row_keys()
        index = max(0, min((keys.index(self.selected) if self.selected in keys else 0) + rows, len(keys) - 1))
        self.selected = keys[index] if keys else None
        return index
