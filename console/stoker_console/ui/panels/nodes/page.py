"""All that is known of one node."""

from stoker_console.formatting import UNKNOWN, count, count_of, duration, percent, size
from stoker_console.ui.drawing.lines import Line, fit, hanging, joined, text, wrapped
from stoker_console.ui.drawing.palette import BAD, BRAND, MUTED, STRONG, WARNING
from stoker_console.ui.figures import nodes as figures
from stoker_console.ui.figures.nodes import MemorySplit
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.marks import silence_mark, state_mark, utc_moment
from stoker_console.ui.panels.nodes.cells import watts
from stoker_console.ui.panels.nodes.node_list import node_mark
from stoker_core.words import counted
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import NodeView

_LABEL_COLUMNS = 13

_Facts = list[tuple[str, str | None]]  # one whose value is None is left out


def node_page(node: NodeView, now: float, width: int) -> list[Line]:
    age = silence_mark(node)
    lines = [joined([text(node.id, BRAND + STRONG), node_mark(node), age], width)]
    for trouble in figures.node_troubles(node):
        lines += wrapped(f"{'×' if trouble.severe else '▲'} {trouble.full}", width, BAD if trouble.severe else WARNING)
    lines += _listed(_host_facts(node), width)
    for gpu in sorted(figures.gpus_of(node), key=lambda gpu: figures.gpu_trouble(gpu) is None):
        title = joined([text(f"GPU {gpu.index}", STRONG), text(gpu.name or "", MUTED)], width)
        lines += [[], title, *_listed(_gpu_facts(node, gpu), width)]
    for worker in node.workers:
        title = joined([text(worker.id, STRONG), text(worker.role, MUTED), state_mark(Worker(worker, node))], width)
        lines += [[], title, *_listed(_worker_facts(worker, now), width)]
    return lines


def _listed(facts: _Facts, width: int) -> list[Line]:
    known = [(fit(text(label, MUTED), _LABEL_COLUMNS), value) for label, value in facts if value is not None]
    return [line for label, value in known for line in hanging(label, value, width)]


def _host_facts(node: NodeView) -> _Facts:
    if (status := node.status) is None:
        return [("Agent", node.url)]
    host = status.host
    return [
        ("Host", host.hostname + (" (simulated)" if host.simulated else "")),
        ("Zone", status.zone or None),
        ("Agent", f"{node.url}, pid {status.pid}"),
        ("Gateway", f"{status.gateway.url}, {status.gateway.state}" if status.gateway else None),
        ("CPU", f"{percent(figures.cpu_share(node))} of {counted(host.cores, 'core')}"),
        ("RAM", f"{size(host.memory_used_bytes)} of {size(host.memory_total_bytes)}"),
        ("No GPU", None if host.gpus else host.no_gpu_reason),
        ("Spare", ", ".join(status.spare_devices) or None),
        ("Blind spot", host.xid_gap),
    ]


def _gpu_facts(node: NodeView, gpu: GpuStatus) -> _Facts:
    workers = figures.workers_on(node, gpu)
    owners = {worker.pid: worker.id for worker in node.workers}
    processes = [
        f"{each.pid} ({owners.get(each.pid, 'no worker')}) {size(each.memory_bytes)}" for each in gpu.processes
    ]
    energy = f"; {count(gpu.energy_j / 3.6e6)} kWh since the driver loaded" if gpu.energy_j else ""
    utilisation = percent(None if gpu.utilisation_percent is None else gpu.utilisation_percent / 100)
    remap = "failed" if gpu.remap_failed else "pending" if gpu.remap_pending else "none pending"
    links = f"{gpu.nvlinks_up} of {gpu.nvlinks} up, {count_of(gpu.nvlink_errors, 'error')}" if gpu.nvlinks else "none"
    return [
        ("UUID", gpu.uuid or UNKNOWN),
        ("PCI", gpu.pci_address or UNKNOWN),
        ("Workers", ", ".join(gpu.workers) or "none"),
        *(("Xid", f"{xid.code}, {xid.meaning}, at {utc_moment(xid.at)} UTC") for xid in reversed(gpu.xids)),
        ("Error", gpu.error),
        ("Driver asks", gpu.driver_verdict or UNKNOWN),
        ("Memory", _memory(gpu.memory_used_bytes, figures.gpu_memory(gpu, workers))),
        ("Total", f"{size(gpu.memory_total_bytes)}; reserved by the driver: {size(gpu.memory_reserved_bytes)}"),
        ("Processes", "; ".join(processes) or None),
        ("Busy", utilisation),
        ("Power", f"{watts(gpu.power_w)} of {watts(gpu.power_limit_w)}{energy}"),
        ("Temperature", UNKNOWN if gpu.temperature_c is None else f"{gpu.temperature_c}°C"),
        ("Low clocks", UNKNOWN if gpu.throttled_by is None else ", ".join(gpu.throttled_by) or "no"),
        ("ECC errors", f"{count(gpu.ecc_uncorrected)} uncorrected, {count(gpu.ecc_corrected)} corrected"),
        ("Row remap", UNKNOWN if gpu.remap_pending is None else remap),
        ("NVLinks", UNKNOWN if gpu.nvlinks is None else links),
    ]


def _worker_facts(worker: WorkerStatus, now: float) -> _Facts:
    return [
        ("Error", worker.error),
        ("Restart", f"by its agent, in {duration(worker.restart_at - now)}" if worker.restart_at else None),
        (
            "Process",
            f"pid {worker.pid or UNKNOWN} on {worker.device or UNKNOWN}, {counted(worker.restarts, 'restart')}",
        ),
        ("RAM", _memory(worker.memory_bytes, figures.worker_memory(worker))),
        ("Last stacks", worker.stacks_file),
    ]


def _memory(used_bytes: int | None, split: MemorySplit | None) -> str:
    if split is None:
        return UNKNOWN
    parts = f"weights {size(split.weights_bytes)}, KV {size(split.kv_bytes)}, overhead {size(split.overhead_bytes)}"
    return f"{size(used_bytes)}: {parts}"
