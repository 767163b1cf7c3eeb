import random
import re
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.color import Color
from rich.console import Console
from rich.text import Text

from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.ascii import in_ascii
from stoker_console.ui.looks import Looks, apply_looks, looks_from_environment, printable
from stoker_core.errors import StokerError
from support import fleet_views as views
from support.keyboard import console


def styles_on(operator):
    strips = operator.app.screen._compositor.render_strips()
    return [(part.text, part.style) for strip in strips for part in strip if part.style]


def contrast(first, second):
    """As WCAG 2 defines it."""

    def luminance(color):
        parts = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in color.get_truecolor().normalized]
        return 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2]

    darker, lighter = sorted(map(luminance, (first, second)))
    return (lighter + 0.05) / (darker + 0.05)


def test_ascii_keeps_every_width():
    rng = random.Random(5)
    for _ in range(300):
        text = "".join(chr(rng.choice([rng.randrange(32, 127), rng.randrange(0xA0, 0xD000)])) for _ in range(12))
        assert in_ascii(text).isascii() and len(in_ascii(text)) == cell_len(text)
    assert in_ascii("╭─ é ■□· → 日 ─╮") == "+- e #o. > ?? -+"


def test_every_glyph_that_the_console_draws_has_a_stand_in():
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(palette.__file__).parents[1].rglob("*.py"))
    assert {glyph for glyph in re.findall(r"[^\x00-\x7f]", sources) if "?" in in_ascii(glyph)} == set()


async def test_the_theme_and_ascii_switch_on_a_running_console():
    async with console(views.busy_fleet()) as operator:
        assert not operator.screen().isascii()
        apply_looks(operator.app, Looks("light", ascii=True))
        await operator.until(str.isascii)
        words = [style for text, style in styles_on(operator) if re.search("[A-Za-z]{3}", text.replace("o", ""))]
        assert min(contrast(style.bgcolor, Color.parse("#000000")) for style in words) > 12
        assert min(contrast(style.color, style.bgcolor) for style in words) > 3


async def test_no_color_paints_no_colour(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with console(views.degraded_fleet()) as operator:
        assert {(style.color, style.bgcolor) for _, style in styles_on(operator)} == {(None, None)}


def test_printed_text_is_filtered_too():
    output = Console()
    with output.capture() as captured:
        output.print(printable(Text("╭─╮"), Looks(ascii=True)))
    assert captured.get() == "+-+\n"


def test_the_environment_chooses_unless_an_option_does(monkeypatch):
    monkeypatch.delenv("STOKER_THEME", raising=False)
    monkeypatch.setenv("COLORFGBG", "0;15")
    monkeypatch.setenv("STOKER_ASCII", "1")
    assert looks_from_environment() == Looks("light", ascii=True)
    assert looks_from_environment(" Dark").theme == "dark"
    with pytest.raises(StokerError, match="no theme 'pink'"):
        looks_from_environment("pink")
