"""The fleet's nodes, a row each."""

from collections.abc import Callable, Container, Sequence

from stoker_console.formatting import UNKNOWN, duration, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_row
from stoker_console.ui.drawing.lines import Line, joined, restyled, text, window
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures import nodes as figures
from stoker_console.ui.panels.nodes.cells import Column, gauge, name_width, tabulate, temperature, trouble_mark, watts
from stoker_core.words import counted
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.view import FleetView, NodeView

LIST_FRAME_ROWS = FRAME_ROWS + 1

_STATE_MARKS = {
    "ready": ("●", GOOD),
    "degraded": ("▲", BAD),
    "cordoned": ("○", WARNING),
    "draining": ("◑", WARNING),
    "stale": ("?", WARNING),
    "unknown": ("?", WARNING),
    "lost": ("×", BAD),
}
_LEVELS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_MOST_GPU_MARKS = 16


def node_mark(node: NodeView) -> Line:
    glyph, style = _STATE_MARKS[state := figures.node_state(node)]
    return text(f"{glyph} {state}", style)


def nodes_box(
    view: FleetView, nodes: Sequence[NodeView], selected: int, marks: Container[object], width: int, height: int
) -> list[Line]:
    """`nodes` are those that the filter leaves."""
    shown, inner = window(len(nodes), selected, height - LIST_FRAME_ROWS), width - FRAME_COLUMNS
    heading, *rows = tabulate(_columns(view, inner), [nodes[index] for index in shown], inner)
    empty = [] if nodes else [text("no node matches the filter" if view.nodes else "no nodes", MUTED)]
    position = text(f"{selected + 1} of {len(nodes)}", MUTED) if len(shown) < len(nodes) else []
    lead = text(f"the lead is {view.lead_id}", MUTED) if view.lead_id and len(view.nodes) > 1 else []
    top = (text("Nodes", STRONG), _totals(view, inner - 10))
    lines = box([heading, *empty], width, height, top, (lead, position))
    for at, (index, row) in enumerate(zip(shown, rows, strict=True), 2):
        lines[at] = list_row(row, width, index == selected, nodes[index].id in marks)
    return lines


def _totals(view: FleetView, width: int) -> Line:
    live = [node for node in view.nodes if not node.stale]
    gpus = [gpu for node in live for gpu in figures.gpus_of(node)]
    unwell = sum(figures.gpu_trouble(gpu) is not None for gpu in gpus)
    spare = sum(len(node.status.spare_devices) for node in live if node.status)
    power_w = [gpu.power_w for gpu in gpus if gpu.power_w is not None]
    parts = [
        text(f"{len(live)} of {len(view.nodes)} answer", MUTED if len(live) == len(view.nodes) else WARNING),
        text(counted(len(gpus), "GPU"), MUTED) if gpus else [],
        text(f"{unwell} unwell", WARNING) if unwell else [],
        text(f"{spare} spare", MUTED) if spare else [],
        text(watts(sum(power_w)), MUTED) if power_w else [],
    ]
    return joined(parts, width)


def _columns(view: FleetView, width: int) -> list[Column[NodeView]]:
    gpu_count = min(max((len(figures.gpus_of(node)) for node in view.nodes), default=0), _MOST_GPU_MARKS)
    gauge_width = 4 if gpu_count and width < 100 else 11 if width < 150 else 19
    hostnames = [node.status.host.hostname for node in view.nodes if node.status]
    zones = [node.status.zone for node in view.nodes if node.status and node.status.zone]
    with_zones: list[Column[NodeView]] = [Column("ZONE", name_width(zones, 4, width // 8), _figure(_zone))]
    with_gpus: list[Column[NodeView]] = [
        Column("GPUS", max(4, gpu_count), _figure(_gpu_marks)),
        Column("POWER", 6, _figure(_power), right=True, from_columns=84 if zones else 72),
        Column("TEMP", 4, _figure(_hottest), right=True, from_columns=102 if zones else 90),
    ]
    return [
        Column("NODE", name_width([node.id for node in view.nodes], 6, width // 6), lambda node, _: text(node.id)),
        *(with_zones if zones else []),
        Column("STATE", 10, lambda node, _: node_mark(node)),
        Column("AGE", 6, _age, right=True),
        Column("HOST", name_width(hostnames, 4, 24), _figure(_hostname), from_columns=170),
        Column("RUNS", 12, lambda node, _: _duties(view, node), from_columns=140),
        Column("UP", 5, _figure(_serving), right=True),
        Column("CPU", gauge_width, _figure(_cpu), right=gauge_width == 4),
        Column("RAM", gauge_width, _figure(_ram), right=gauge_width == 4),
        Column("OF", 7, _figure(_ram_total), right=True, from_columns=130),
        *(with_gpus if gpu_count else []),
        Column("TROUBLE", 7, _trouble, grows=1),
    ]


def _figure(cell: Callable[[NodeView, int], Line]) -> Callable[[NodeView, int], Line]:
    """What a stale node last said is greyed; what it never said is unknown."""

    def shown(node: NodeView, width: int) -> Line:
        if node.status is None:
            return text(UNKNOWN, MUTED)
        return restyled(cell(node, width), MUTED) if node.stale else cell(node, width)

    return shown


def _age(node: NodeView, _: int) -> Line:
    return text(duration(node.age_s), WARNING) if node.stale else text("live", MUTED)


def _zone(node: NodeView, _: int) -> Line:
    return text(node.status.zone if node.status else UNKNOWN, MUTED)


def _hostname(node: NodeView, _: int) -> Line:
    return text(node.status.host.hostname if node.status else UNKNOWN, MUTED)


def _duties(view: FleetView, node: NodeView) -> Line:
    duties = {"lead": node.id == view.lead_id, "gateway": node.status and node.status.gateway}
    return text(" ".join(duty for duty, held in duties.items() if held), MUTED)


def _serving(node: NodeView, _: int) -> Line:
    serving = figures.serving_count(node)
    return text(f"{serving}/{len(node.workers)}", TEXT if serving == len(node.workers) else WARNING)


def _cpu(node: NodeView, width: int) -> Line:
    return gauge(figures.cpu_share(node), width)


def _ram(node: NodeView, width: int) -> Line:
    return gauge(figures.ram_share(node), width, scarce=True)


def _ram_total(node: NodeView, _: int) -> Line:
    return text(size(node.status.host.memory_total_bytes if node.status else None), MUTED)


def _gpu_marks(node: NodeView, _: int) -> Line:
    marks = [segment for gpu in figures.gpus_of(node)[:_MOST_GPU_MARKS] for segment in _gpu_mark(gpu)]
    return marks or text("none", MUTED)


def _gpu_mark(gpu: GpuStatus) -> Line:
    """As high as it is busy."""
    if trouble := figures.gpu_trouble(gpu):
        return text("×", BAD) if trouble.severe else text("▲", WARNING)
    if gpu.utilisation_percent is None:
        return text("?", MUTED)
    level = min(len(_LEVELS) - 1, max(0, gpu.utilisation_percent) * len(_LEVELS) // 100)
    return text(_LEVELS[level], GOOD) if gpu.workers or gpu.utilisation_percent else text("·", MUTED)


def _power(node: NodeView, _: int) -> Line:
    power_w = figures.known(node, lambda gpu: gpu.power_w)
    return text(watts(sum(power_w))) if power_w else text(UNKNOWN, MUTED)


def _hottest(node: NodeView, _: int) -> Line:
    return temperature(max(figures.known(node, lambda gpu: gpu.temperature_c), default=None))


def _trouble(node: NodeView, width: int) -> Line:
    troubles = figures.node_troubles(node)
    more = f" +{len(troubles) - 1}" if len(troubles) > 1 else ""
    return trouble_mark(troubles[0], width - len(more)) + text(more, MUTED) if troubles else []
