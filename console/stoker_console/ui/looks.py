"""The light theme, `NO_COLOR` and ASCII. Screens draw one way, dark and in Unicode; these filter the result."""

import colorsys
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from rich.color import Color
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color as TextualColor
from textual.filter import LineFilter, Monochrome, NoColor

from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.ascii import in_ascii
from stoker_core.errors import StokerError

ThemeName = Literal["dark", "light"]
THEMES: tuple[ThemeName, ...] = ("dark", "light")
THEME_VARIABLE = "STOKER_THEME"
ASCII_VARIABLE = "STOKER_ASCII"

_LIGHT_BACKGROUNDS = ("7", "15")  # in COLORFGBG
_GREY_CHROMA = 0.06
_DIMMED_COLORS = (palette.FAINT.color,)


@dataclass(frozen=True)
class Looks:
    theme: ThemeName = "dark"
    ascii: bool = False


def looks_from_environment(theme: str | None = None, ascii: bool = False) -> Looks:
    """What was asked for, else what the terminal says of itself."""
    on_light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in _LIGHT_BACKGROUNDS
    wanted = (theme or os.environ.get(THEME_VARIABLE) or ("light" if on_light else "dark")).strip().lower()
    unicode_works = (getattr(sys.stdout, "encoding", None) or "utf-8").lower().startswith("utf")
    for name in THEMES:
        if name == wanted:
            return Looks(name, ascii or os.environ.get(ASCII_VARIABLE, "0") not in ("", "0") or not unicode_works)
    raise StokerError(f"there is no theme {wanted!r}; there are {' and '.join(THEMES)}")


def apply_looks(app: App[Any], looks: Looks) -> None:
    """In place of Textual's own answer to `NO_COLOR`, which still paints in greys."""
    kept = [each for each in app._filters if not isinstance(each, _LooksFilter | Monochrome | NoColor)]
    colored = not os.environ.get("NO_COLOR")
    app._filters[:] = kept if looks == Looks() and colored else [*kept, _LooksFilter(looks, colored)]
    if app.is_running:
        for screen in app.screen_stack:
            for widget in screen.query("*"):
                widget.refresh()
            screen.refresh()


def printable(renderable: RenderableType, looks: Looks) -> RenderableType:
    """Rich itself leaves out colours under `NO_COLOR`."""
    return _Printed(renderable, _LooksFilter(looks, colored=True))


class _LooksFilter(LineFilter):
    def __init__(self, looks: Looks, colored: bool) -> None:
        super().__init__()
        self._ascii = looks.ascii
        self._restyle = _colorless if not colored else _on_light if looks.theme == "light" else None

    def apply(self, segments: list[Segment], background: TextualColor | None = None) -> list[Segment]:
        restyle = self._restyle
        return [
            Segment(in_ascii(text) if self._ascii else text, restyle(style) if restyle and style else style, control)
            for text, style, control in segments
        ]


@dataclass(frozen=True)
class _Printed:
    renderable: RenderableType
    through: _LooksFilter

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterable[Segment]:
        return self.through.apply(list(console.render(self.renderable, options)))


@lru_cache(maxsize=4096)
def _colorless(style: Style) -> Style:
    """What stood out by a bright background, such as a button in focus, is reversed instead."""
    bright = style.bgcolor is not None and _luminance(style.bgcolor) > 0.15
    return style.without_color + Style(dim=style.color in _DIMMED_COLORS or None, reverse=bright or None)


@lru_cache(maxsize=4096)
def _on_light(style: Style) -> Style:
    return style + Style.from_color(*(_for_light(color) if color else None for color in (style.color, style.bgcolor)))


def _for_light(color: Color) -> Color:
    """The same hue, standing out from the light background about as much as it did from the dark one."""
    if color.is_default:
        return color
    parts = color.get_truecolor().normalized
    if max(parts) - min(parts) < _GREY_CHROMA:
        grey = min(255.0, 255 * (1.07 - 1.15 * max(parts)))
        return Color.from_rgb(*[max(grey, 0.0)] * 3)
    hue, _, saturation = colorsys.rgb_to_hls(*parts)
    # Against white, a luminance of 0.18 has the 4.5:1 contrast that text needs.
    wanted = max(0.09, min(0.9, 0.0525 / (_luminance(color) + 0.05) ** 1.05))
    shades = (
        Color.from_rgb(*(255 * part for part in colorsys.hls_to_rgb(hue, step / 50, saturation))) for step in range(50)
    )
    return min(shades, key=lambda shade: abs(_luminance(shade) - wanted))


def _luminance(color: Color) -> float:
    red, green, blue = (part**2.2 for part in color.get_truecolor().normalized)
    return float(0.2126 * red + 0.7152 * green + 0.0722 * blue)
