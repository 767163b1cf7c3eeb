"""A worker's ranks, stages and experts."""

from stoker_console.formatting import UNKNOWN, count, percent, size
from stoker_console.ui.drawing.lines import Line, clip, fit, joined, text, wrapped
from stoker_console.ui.drawing.palette import MUTED, TEXT
from stoker_console.ui.figures.workers import Worker
from stoker_core.report import ExpertLoad, WorkerReport

_BUSIEST_EXPERTS = 8


def parallel_facts(worker: Worker) -> list[tuple[str, str | None]]:
    """Empty for a dense model on one rank."""
    report = worker.status.report
    if report is None or not (report.ranks or report.experts):
        return []
    idle = worker.rates.stage_idle_shares if worker.rates else ()
    return [
        ("layout", str(report.layout or "one rank")),
        ("fullest rank", size(max(rank.used_bytes for rank in report.ranks)) if report.ranks else None),
        ("stage idle", " ".join(map(percent, idle)) or None),
        ("expert imbalance", f"{report.experts.imbalance:.2f}x" if report.experts else None),
    ]


def rank_lines(worker: Worker, width: int) -> list[Line]:
    report = worker.status.report
    lines: list[Line] = []
    if report and report.ranks:
        lines += [[], *_table(_rank_rows(report, worker.rates.stage_idle_shares if worker.rates else ()))]
    if report and report.experts:
        lines += [[], *_expert_lines(report.experts, report.layout.ep if report.layout else 1, width)]
    return [clip(line, width) for line in lines]


def _rank_rows(report: WorkerReport, idle: tuple[float, ...]) -> list[list[str]]:
    tp, several_hosts = report.layout.tp if report.layout else 1, len({rank.host for rank in report.ranks}) > 1
    rows = [["RANK", "STAGE", "LAYERS", "IDLE", "MEMORY", "WEIGHTS", "KV POOL", "DEVICE", "PID"]]
    for number, rank in enumerate(report.ranks):
        stage = number // tp
        place = [str(number), str(stage), f"{rank.layers[0]}-{rank.layers[1] - 1}"]
        memory = map(size, (rank.used_bytes, rank.weight_bytes, rank.kv_bytes))
        device = f"{rank.device} of {rank.host}" if several_hosts else rank.device
        rows.append([*place, percent(idle[stage]) if stage < len(idle) else UNKNOWN, *memory, device, str(rank.pid)])
    return rows


def _table(rows: list[list[str]]) -> list[Line]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return [
        [part for cell, width in zip(row, widths, strict=True) for part in fit(text(cell, TEXT if n else MUTED), width)]
        for n, row in enumerate(rows)
    ]


def _expert_lines(load: ExpertLoad, groups: int, width: int) -> list[Line]:
    total = max(1, sum(load.tokens))
    busiest = sorted(range(len(load.tokens)), key=lambda expert: -load.tokens[expert])[:_BUSIEST_EXPERTS]
    imbalance = f"a layer's busiest gets {load.imbalance:.2f}x the mean"
    imbalance += f", and its busiest rank {load.rank_imbalance:.2f}x" if groups > 1 else ""
    shares = [text(f"#{expert} {load.tokens[expert] / total:.1%}") for expert in busiest]
    return [
        *wrapped(f"{len(load.tokens)} experts: {imbalance}", width, TEXT),
        joined([text(f"most chosen, of {count(total)} choices", MUTED), *shares], width),
    ]
