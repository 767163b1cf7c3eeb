"""Any text as ASCII of the same width, for terminals that cannot draw more."""

import unicodedata
from functools import lru_cache

from rich.cells import cell_len

_GLYPHS = {
    "#": "■█▇▆▉▊▋▓▐▌",
    "=": "▅▄▀▣━═",
    "o": "□○◌◦°",
    "%": "▒",
    ":": "░▃",
    ".": "·…⋯∙",
    "_": "▁▂",
    "*": "●•◆◉★",
    "+": "◇✓✔",
    "~": "◐◑◒◓≈",
    "x": "×✗✕✖",
    "!": "⚠",
    ">": "≥▶►▸»›",
    "<": "≤◀◄◂«‹↵⏎",
    "^": "▲",
    "v": "▼",
    "|": "▏▎▍▕",
    "-": "–—−▔",
}
_BY_GLYPH = {glyph: letter for letter, glyphs in _GLYPHS.items() for glyph in glyphs}
_ARROWS = {"LEFT": "<", "RIGHT": ">", "UP": "^", "DOWN": "v"}


def in_ascii(text: str) -> str:
    if text.isascii():
        return text
    width = cell_len(text)  # a joined emoji is narrower than its parts
    return "".join(map(_stand_in, text))[:width].ljust(width)


@lru_cache(maxsize=4096)
def _stand_in(char: str) -> str:
    if char.isascii():
        return char
    name, base = unicodedata.name(char, ""), unicodedata.normalize("NFKD", char)[0]
    if char in _BY_GLYPH:
        return _BY_GLYPH[char]
    if name.startswith("BOX DRAWINGS"):
        if " AND " in name:
            return "+"
        return "|" if name.endswith(("VERTICAL", "UP", "DOWN")) else "-"
    if "ARROW" in name or "TRIANGLE" in name:
        return next((arrow for way, arrow in _ARROWS.items() if way in name), "?").ljust(cell_len(char))
    return (base if base.isascii() else "?") * cell_len(char)
