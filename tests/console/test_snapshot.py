import io
import subprocess
import sys

import pytest
from rich.cells import cell_len
from rich.console import Console

from stoker_console.ui.snapshot import render_once
from support import fleet_views as views
from support.first_screen import hurt_fleet


def printed(view, width=100):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(render_once(view, width=width))
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("view", "phrases"),
    [
        (views.large_fleet(), ["w-0 ", "w-999 ", "gpu-124"]),
        (views.large_fleet(8), ["GPU7", "NVIDIA H100"]),
        (views.loading_fleet(), ["downloading", "43% of 257 MiB", "no GPU: no NVIDIA driver"]),
        (views.busy_fleet(age_s=42.0), ["STALE 42 s", "42 s old", "was ready 42 s ago", "no recent report"]),
        (views.fleet(views.node(workers=[views.worker()])), ["decode does both jobs"]),
        (views.fleet(views.unheard_node(error="refused")), ["UNREACHABLE", "unreachable: refused"]),
        (views.led_fleet(simulated=True), ["SIMULATED", "ADVICE", "decode ◆"]),
        (views.led_fleet(reloading=True), ["#4  Reload chat", "retiring", "1 being replaced"]),
        (views.fleet(), ["no workers"]),
        (hurt_fleet(), ["4 open", "decode-3 STALLED", "Hit rate fell", "restart decode-3", "canary at 10%"]),
    ],
)
def test_says_what_is_so(view, phrases):
    output = printed(view)
    assert [phrase for phrase in phrases if phrase not in output] == []


@pytest.mark.parametrize("width", [1, 30, 50, 63, 80, 118, 150, 200])
def test_untrusted_text_keeps_the_layout(width):
    for view in (views.hostile_fleet("[/x]\x1b[31m模型\n\u202e" * 500), views.degraded_fleet()):
        output = printed(view, width)
        assert "\x1b" not in output and "\u202e" not in output
        assert {cell_len(line) for line in output.splitlines()} == {width}


def test_needs_neither_textual_nor_torch():
    check = "import sys, stoker_console.ui.snapshot; assert not {'textual', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
