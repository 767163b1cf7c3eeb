"""What one node holds: its GPUs, its workers and its journal."""

from collections.abc import Sequence

from stoker_console.formatting import UNKNOWN, count, duration, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, hanging, joined, restyled, text
from stoker_console.ui.drawing.palette import BAD, BRAND, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures import nodes as figures
from stoker_console.ui.figures.nodes import MemorySplit
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.marks import (
    ROLE_STYLES,
    figure_mark,
    silence_mark,
    state_mark,
    utc_clock,
)
from stoker_console.ui.panels.nodes import cells
from stoker_console.ui.panels.nodes.cells import Column
from stoker_core.words import counted
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.known import memory_bytes
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import NodeView


def gpus_box(node: NodeView, now: float, width: int, height: int) -> list[Line]:
    gpus, inner, rows = figures.gpus_of(node), width - FRAME_COLUMNS, height - FRAME_ROWS - 1
    unwell_first = sorted(gpus, key=lambda gpu: figures.gpu_trouble(gpu) is None)
    shown = sorted(unwell_first[:rows], key=lambda gpu: gpu.index)
    body = cells.tabulate(_gpu_columns(node, now, inner), shown, inner)
    kinds = ", ".join(sorted({gpu.name for gpu in gpus if gpu.name}))
    return _node_box(node, [counted(len(gpus), "GPU"), kinds], body, len(gpus) - len(shown), width, height)


def workers_box(node: NodeView, width: int, height: int) -> list[Line]:
    inner, shown = width - FRAME_COLUMNS, node.workers[: max(0, height - FRAME_ROWS - 1)]
    body = cells.tabulate(_worker_columns(node, inner), shown, inner) if node.workers else [text("no workers", MUTED)]
    more = len(node.workers) - len(shown)
    if figures.gpus_of(node):
        captions = (_more(more), cells.memory_legend())
        return box(_aged(node, body), width, height, (text("Workers", STRONG), []), captions)
    facts = [counted(len(node.workers), "worker")]
    if host := node.status and node.status.host:
        facts += [counted(host.cores, "core"), f"no GPU: {host.no_gpu_reason}" if host.no_gpu_reason else "no GPU"]
    return _node_box(node, facts, body, more, width, height)


def journal_box(node: NodeView, width: int, height: int) -> list[Line]:
    """Newest first."""
    body: list[Line] = []
    for event in reversed(node.status.events if node.status else []):
        if len(body) >= height - FRAME_ROWS:
            break
        lead = text(f"{utc_clock(event.at)} ", MUTED)
        body += hanging(lead, f"{event.subject}: {event.text}", width - FRAME_COLUMNS, STRONG if event.actor else TEXT)
    nothing = text("nothing has happened yet" if node.status else UNKNOWN, MUTED)
    return box(body or [nothing], width, height, (text("Journal", STRONG), text("UTC", MUTED)))


def _node_box(node: NodeView, facts: Sequence[str], body: list[Line], more: int, width: int, height: int) -> list[Line]:
    """Its worst trouble takes the bottom edge."""
    inner, troubles = width - FRAME_COLUMNS, figures.node_troubles(node)
    age = silence_mark(node)
    name = clip(text(node.id, BRAND + STRONG), inner // 3)
    title = joined([name, age, *(text(fact, MUTED) for fact in facts)], inner)
    legend = cells.memory_legend()
    if troubles:
        worst = troubles[0]
        caption = text(f"{'×' if worst.severe else '▲'} {worst.full}", BAD if worst.severe else WARNING)
        return box(_aged(node, body), width, height, (title, _more(more) or legend), (caption, []))
    return box(_aged(node, body), width, height, (title, []), (_more(more), legend))


def _more(hidden: int) -> Line:
    return text(f"+{hidden} more: d", MUTED) if hidden else []


def _aged(node: NodeView, body: list[Line]) -> list[Line]:
    return [restyled(line, MUTED) for line in body] if node.stale else body


def _gpu_columns(node: NodeView, now: float, width: int) -> list[Column[GpuStatus]]:
    def split(gpu: GpuStatus) -> MemorySplit | None:
        return figures.gpu_memory(gpu, figures.workers_on(node, gpu))

    def workers(gpu: GpuStatus, _: int) -> Line:
        placed = figures.workers_on(node, gpu)
        names = [text(worker.id, ROLE_STYLES[worker.role]) for worker in placed]
        return joined(names, 200, ",") or text("none", MUTED)

    def used(gpu: GpuStatus, room: int) -> Line:
        total = text(f" of {size(gpu.memory_total_bytes)}", MUTED) if room > 7 and gpu.memory_total_bytes else []
        return figure_mark(size(gpu.memory_used_bytes)) + total

    def power(gpu: GpuStatus, room: int) -> Line:
        limit = text(f" of {gpu.power_limit_w:.0f}", MUTED) if room > 6 and gpu.power_limit_w else []
        return figure_mark(cells.watts(gpu.power_w)) + limit

    names = [",".join(gpu.workers) for gpu in figures.gpus_of(node)]
    return [
        Column("GPU", 3, lambda gpu, _: text(str(gpu.index), STRONG), right=True),
        Column("WORKER", cells.name_width(names, 6, width // 7), workers),
        Column("MEMORY", 10, lambda gpu, room: cells.memory_bar(split(gpu), gpu.memory_total_bytes, room), grows=1),
        Column("USED", 17 if width >= 130 else 7, used, right=True),
        *cells.memory_columns(split, from_columns=170),
        Column("BUSY", 13 if width >= 110 else 4, _busy, right=width < 110),
        Column("POWER", 13 if width >= 150 else 6, power, right=True),
        Column("TEMP", 4, lambda gpu, _: cells.temperature(gpu.temperature_c), right=True),
        Column("ECC", 7 if width >= 100 else 3, _ecc, right=True, from_columns=70),
        Column("LINKS", 5, _links, right=True, from_columns=70),
        Column("LAST XID", 15, lambda gpu, _: _last_xid(gpu, now), from_columns=140),
        Column("HEALTH", 22 if width >= 110 else 11, _health),
    ]


def _busy(gpu: GpuStatus, width: int) -> Line:
    return cells.gauge(None if gpu.utilisation_percent is None else gpu.utilisation_percent / 100, width)


def _ecc(gpu: GpuStatus, width: int) -> Line:
    """Uncorrected errors, and where there is room the corrected ones."""
    if gpu.ecc_uncorrected is None:
        return text(UNKNOWN, MUTED)
    corrected = text(f"+{count(gpu.ecc_corrected)}", MUTED) if width > 3 and gpu.ecc_corrected else []
    return text(count(gpu.ecc_uncorrected), BAD if gpu.ecc_uncorrected else MUTED) + corrected


def _links(gpu: GpuStatus, _: int) -> Line:
    if not gpu.nvlinks:
        return text(UNKNOWN if gpu.nvlinks is None else "none", MUTED)
    return text(f"{gpu.nvlinks_up}/{gpu.nvlinks}", MUTED if gpu.nvlinks_up == gpu.nvlinks else WARNING)


def _last_xid(gpu: GpuStatus, now: float) -> Line:
    if not gpu.xids:
        return text("none", MUTED)
    return text(str(gpu.xids[-1].code), WARNING) + text(f", {duration(now - gpu.xids[-1].at)} ago", MUTED)


def _health(gpu: GpuStatus, width: int) -> Line:
    if trouble := figures.gpu_trouble(gpu):
        return cells.trouble_mark(trouble, width)
    capped = "power cap" in (gpu.throttled_by or ())
    return text("● ", GOOD) + text("power cap" if capped else "ok", MUTED)


def _worker_columns(node: NodeView, width: int) -> list[Column[WorkerStatus]]:
    largest_bytes = max((memory_bytes(worker) or 0 for worker in node.workers), default=0)

    def bar(worker: WorkerStatus, room: int) -> Line:
        return cells.memory_bar(figures.worker_memory(worker), largest_bytes, room)

    def busy(worker: WorkerStatus, room: int) -> Line:
        return cells.gauge(worker.rates.busy_share if worker.rates and not worker.external else None, room)

    names = [worker.id for worker in node.workers]
    return [
        Column("WORKER", cells.name_width(names, 6, width // 6), lambda worker, _: text(worker.id)),
        Column("ROLE", 7, lambda worker, _: text(worker.role, ROLE_STYLES[worker.role])),
        Column("STATE", 10, lambda worker, _: state_mark(Worker(worker, node))),
        Column("DEVICE", 7, lambda worker, _: text(worker.device or UNKNOWN, MUTED), from_columns=90),
        Column("PID", 8, lambda worker, _: text(str(worker.pid or UNKNOWN), MUTED), right=True, from_columns=110),
        Column("BUSY", 19 if width >= 150 else 4, busy, right=width < 150),
        Column("RAM", 8, bar, grows=1),
        Column("USED", 8, lambda worker, _: figure_mark(size(memory_bytes(worker))), right=True),
        *cells.memory_columns(figures.worker_memory, from_columns=110),
    ]
