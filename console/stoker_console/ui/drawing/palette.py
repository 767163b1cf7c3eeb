"""The console's colours. All are among xterm's 256, so tmux shows the same picture."""

from rich.style import Style

BACKGROUND_COLOR = "#121212"
SURFACE_COLOR = "#1c1c1c"
RAISED_COLOR = "#303030"
TEXT_COLOR = "#d0d0d0"
MUTED_COLOR = "#8a8a8a"
BRAND_COLOR = "#ff875f"
GOOD_COLOR = "#87d787"
WARNING_COLOR = "#ffd75f"
BAD_COLOR = "#ff5f5f"

# Plain text names no colour, so that a printed snapshot also reads on a light terminal.
TEXT = Style()
STRONG = Style(bold=True)
MUTED = Style(color=MUTED_COLOR)
FAINT = Style(color="#4e4e4e")
SELECTED = Style(bgcolor=RAISED_COLOR, bold=True)
BRAND = Style(color=BRAND_COLOR)
GOOD = Style(color=GOOD_COLOR)
WARNING = Style(color=WARNING_COLOR)
BAD = Style(color=BAD_COLOR)
BADGE = Style(bold=True, reverse=True)
SIMULATED = Style(color="#ff87ff") + BADGE

Gradient = tuple[Style, ...]  # from a chart's floor to its top


def _gradient(*colors: str) -> Gradient:
    return tuple(Style(color=color) for color in colors)


AMBER = _gradient("#af5f00", "#d78700", "#ffaf5f", "#ffd787")
BLUE = _gradient("#005faf", "#0087d7", "#5fafff", "#87d7ff")
TEAL = _gradient("#008787", "#00afaf", "#5fd7d7", "#87ffff")
VIOLET = _gradient("#5f5faf", "#875fd7", "#af87ff", "#d7afff")
GREEN = _gradient("#00875f", "#5faf5f", "#87d787", "#afffaf")
RED = _gradient("#af0000", "#d70000", "#ff5f5f", "#ff8787")
GREY = _gradient("#4e4e4e", "#585858", "#8a8a8a", "#8a8a8a")


def accent(gradient: Gradient) -> Style:
    """The shade of a gradient that suits text."""
    return gradient[2]


def pressure(share: float | None) -> Style:
    """For a resource that hurts when it runs out."""
    if share is None or share < 0.75:
        return GOOD
    return WARNING if share < 0.9 else BAD
