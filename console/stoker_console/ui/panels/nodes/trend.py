"""Charts of one node's load."""

from collections.abc import Sequence

from stoker_console.formatting import duration, percent
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import Bar, chart
from stoker_console.ui.drawing.lines import Line, beside, split_width, text
from stoker_console.ui.drawing.palette import MUTED, STRONG, Gradient
from stoker_console.ui.figures.nodes import gpus_of
from stoker_fleet.state import TREND_SAMPLES, TREND_STEP_S, HostTrend
from stoker_fleet.view import NodeView


def trend_boxes(node: NodeView, width: int, height: int) -> list[Line]:
    """Each from 0 to 100%."""
    trend = node.status.host.trend if node.status else HostTrend()
    charts = [("CPU", trend.cpu_percent, palette.BLUE), ("RAM", trend.ram_percent, palette.VIOLET)]
    if gpus_of(node):
        charts.insert(0, ("GPUs", trend.gpu_percent, palette.GREEN))
    return beside(
        *(
            _chart_box(title, series, palette.GREY if node.stale else gradient, each, height)
            for (title, series, gradient), each in zip(charts, split_width(width, [1] * len(charts)), strict=True)
        )
    )


def _chart_box(title: str, series: Sequence[int | None], gradient: Gradient, width: int, height: int) -> list[Line]:
    columns = max(1, width - FRAME_COLUMNS)
    samples = min(columns, TREND_SAMPLES)
    padded = [*[None] * samples, *series][-samples:]
    bars = [Bar(padded[column * samples // columns]) for column in range(columns)]
    latest = text(percent(None if padded[-1] is None else padded[-1] / 100), palette.accent(gradient) + STRONG)
    span = text(f"last {duration(samples * TREND_STEP_S)}", MUTED)
    body = chart(bars, height - FRAME_ROWS, 100, gradient, None)
    return box(body, width, height, (text(title, STRONG), latest), ([], span))
