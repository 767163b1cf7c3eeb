"""CPU, RAM and GPUs: in full for one host, a line each for several."""

from collections.abc import Sequence

from stoker_console.formatting import UNKNOWN, percent, size
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, fit, fit_right, joined, restyled, space, text, wrapped
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, STRONG, pressure
from stoker_console.ui.figures.hosts import Host
from stoker_console.ui.panels.marks import stale_mark
from stoker_core.words import counted
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import HostStatus


def host_rows_wanted(hosts: Sequence[Host]) -> int:
    return 2 + max(1, len(hosts[0].status.gpus)) if len(hosts) == 1 else len(hosts)


def hosts_box(hosts: Sequence[Host], width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    if len(hosts) == 1:
        return _one_host(hosts[0], width, height)
    worst_first = sorted(hosts, key=lambda host: host.stale_for_s is None) if len(hosts) > rows else hosts
    name_width = min(max((len(host.status.hostname) for host in hosts), default=0), inner // 4)
    body = [_host_line(host, name_width, inner) for host in worst_first[:rows]] or [text(UNKNOWN, MUTED)]
    more = text(f"+{len(hosts) - rows} more", MUTED) if len(hosts) > rows else []
    gpus = sum(len(host.status.gpus) for host in hosts)
    summary = (text(counted(gpus, "GPU"), MUTED) if gpus else text(_no_gpu(hosts[0].status), MUTED)) if hosts else []
    return box(body, width, height, (text("Hosts", STRONG), more), (summary, []))


def _one_host(host: Host, width: int, height: int) -> list[Line]:
    inner, rows, status = width - FRAME_COLUMNS, height - FRAME_ROWS, host.status
    note_width = 29 if status.gpus and inner >= 54 else 18 if inner >= 44 else 10
    used = size(status.memory_used_bytes) + " of " if note_width > 10 else "of "
    ram_share = _ram_share(status)
    body = [
        _gauge("CPU", _cpu_share(status), counted(status.cores, "core"), inner, note_width),
        _gauge("RAM", ram_share, used + size(status.memory_total_bytes), inner, note_width, scarce=True),
    ]
    gpus = [_gpu_line(gpu, inner, note_width) for gpu in status.gpus] or wrapped(_no_gpu(status), inner, MUTED)
    if len(body) + len(gpus) <= rows:
        body += gpus
        caption = text(status.gpus[0].name or "", MUTED) if status.gpus and status.gpus[0].name else []
    else:
        body += gpus if status.gpus else []
        caption = _gpu_summary(status.gpus, inner) if status.gpus else text(_no_gpu(status), MUTED)
    title = text("Host ", STRONG) + clip(text(status.hostname), inner - 17)
    if host.stale_for_s is None:
        return box(body, width, height, (title, []), (caption, []))
    body = [restyled(line, MUTED) for line in body]
    return box(body, width, height, (title, stale_mark(host.stale_for_s)), (caption, []))


def _gauge(label: str, share: float | None, note: str, width: int, note_width: int, *, scarce: bool = False) -> Line:
    """A busy processor is doing its job; only what is `scarce` turns red as it fills."""
    bar = meter(share, max(0, width - 11 - note_width), pressure(share) if scarce else GOOD)
    value = fit_right(text(percent(share), STRONG), 5)
    return fit(text(label, MUTED), 5) + bar + value + space() + fit_right(text(note, MUTED), note_width)


def _gpu_line(gpu: GpuStatus, width: int, note_width: int) -> Line:
    if gpu.error:
        return fit(text(f"GPU{gpu.index}", MUTED), 5) + text(gpu.error, BAD)
    note = size(gpu.memory_used_bytes)
    if note_width > 10:
        note += f" of {size(gpu.memory_total_bytes)}"
    if note_width > 18:
        power = UNKNOWN if gpu.power_w is None else f"{gpu.power_w:.0f} W"
        note += f" {power:>6} {UNKNOWN if gpu.temperature_c is None else f'{gpu.temperature_c}°C':>4}"
    return _gauge(f"GPU{gpu.index}", _gpu_share([gpu]), note, width, note_width)


def _gpu_summary(gpus: Sequence[GpuStatus], width: int) -> Line:
    parts = [counted(len(gpus), "GPU"), f"{percent(_gpu_share(gpus))} busy", gpus[0].name or ""]
    return joined([text(part, MUTED) for part in parts], width)


def _host_line(host: Host, name_width: int, width: int) -> Line:
    status = host.status
    name = status.hostname if len(status.hostname) <= name_width else status.hostname.partition(".")[0]
    line = fit(text(name), name_width)
    if host.stale_for_s is not None:
        return line + space() + stale_mark(host.stale_for_s)
    gauges = [("CPU", _cpu_share(status), GOOD), ("RAM", _ram_share(status), pressure(_ram_share(status)))]
    if status.gpus:
        gauges.insert(0, ("GPU", _gpu_share(status.gpus), GOOD))
    each = (width - name_width) // len(gauges)
    for label, share, style in gauges:
        value = text(percent(share), STRONG)
        if each >= 15:
            line += text(f"  {label} ", MUTED) + meter(share, each - 11, style) + fit_right(value, 5)
        else:
            line += fit(text(f" {label} ", MUTED) + value, each)
    return line


def _no_gpu(status: HostStatus) -> str:
    return f"no GPU: {status.no_gpu_reason}" if status.no_gpu_reason else "no GPU"


def _cpu_share(status: HostStatus) -> float | None:
    return None if status.cpu_percent is None else status.cpu_percent / 100


def _ram_share(status: HostStatus) -> float | None:
    return status.memory_used_bytes / status.memory_total_bytes if status.memory_total_bytes else None


def _gpu_share(gpus: Sequence[GpuStatus]) -> float | None:
    known = [gpu.utilisation_percent for gpu in gpus if gpu.utilisation_percent is not None]
    return sum(known) / len(known) / 100 if known else None
