"""The row that takes the header's place while the past is shown."""

from stoker_console.ui.drawing.lines import Line, clip, joined, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, FAINT, MUTED, STRONG, VIOLET, accent
from stoker_console.ui.panels.marks import utc_clock, utc_moment
from stoker_console.ui.time_travel import ReplayState

_PAST = accent(VIOLET)
_SHORTEST_BAR_COLUMNS = 10
_LABELLED_BAR_COLUMNS = 50


def replay_banner(state: ReplayState, fleet: Line, incidents: Line, width: int) -> Line:
    doing = "► playing" if state.playing else "paused"
    right = text(" GAP ", BAD + BADGE) if state.in_gap else incidents
    right = joined([right, text(doing, _PAST + STRONG)], width, " ") + space()
    for moment in (utc_moment(state.at), utc_clock(state.at)):
        left = text(f" REPLAY {moment} UTC ", _PAST + BADGE) + space() + fleet
        room = width - width_of(left + right) - 2
        if room >= _SHORTEST_BAR_COLUMNS:
            break
    if state.bundle and room >= _LABELLED_BAR_COLUMNS:
        left = joined([left, clip(text(state.bundle, MUTED), room // 3)], width)
        room = width - width_of(left + right) - 2
    if room >= _LABELLED_BAR_COLUMNS:
        first, last = (text(f" {utc_moment(at)[5:16]} ", MUTED) for at in (state.first_at, state.last_at))
        bar = first + position_bar(state, room - width_of(first + last)) + last
    else:
        bar = position_bar(state, room)
    return spread(left, bar + space() + right, width)


def position_bar(state: ReplayState, width: int) -> Line:
    """All that was recorded: heavy up to the moment shown, and dotted over gaps."""
    if width < 3:
        return []

    def cell(at: float) -> int:
        share = (at - state.first_at) / max(state.last_at - state.first_at, 1e-9)
        return round(max(0.0, min(share, 1.0)) * (width - 1))

    here = cell(state.at)
    cells = [("━", _PAST)] * here + [("─", FAINT)] * (width - here)
    for since, until in state.gaps:
        for index in range(cell(since), cell(until) + 1):
            cells[index] = ("·", BAD)
    cells[here] = ("●", STRONG)
    return [segment for glyph, style in cells for segment in text(glyph, style)]
