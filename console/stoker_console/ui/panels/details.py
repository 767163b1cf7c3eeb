"""All that is known of one worker, at three sizes: a caption, a box, and a page."""

from stoker_console.formatting import UNKNOWN, count, percent, short_version, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, box
from stoker_console.ui.drawing.lines import Line, beside, clip, fit, joined, space, text, width_of, wrapped
from stoker_console.ui.drawing.palette import BAD, BRAND, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.warnings import worker_warnings
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.marks import CHANGING, ROLE_STYLES, silence_mark, state_mark, tier_fill
from stoker_console.ui.panels.ranks import parallel_facts, rank_lines
from stoker_core.cache_report import TierName, TierReport
from stoker_core.words import counted
from stoker_fleet import known
from stoker_fleet.state import Pin

DETAILS_ROWS = 6

_Group = list[tuple[str, str | None]]  # four labelled values
_WIDEST_GROUP_COLUMNS = 36
_WIDEST_SERVER_COLUMNS = 60  # for a URL


def details_caption(worker: Worker, width: int) -> Line:
    status, report = worker.status, worker.status.report
    facts = (
        _server_facts(worker)
        if status.external
        else [
            *_changes(worker),
            report and report.layout and str(report.layout),
            report and report.device,
            report and report.kernels and f"{report.kernels} kernels",
            report and report.threads and counted(report.threads, "thread"),
            status.pid and f"pid {status.pid}",
            worker.node.status and counted(status.restarts, "restart"),
            report and f"{count(report.prefilled_tokens)} prefilled",
            report and f"{count(report.generated_tokens)} generated",
        ]
    )
    name = clip(text(status.id, BRAND), width // 3)
    return joined(
        [name, silence_mark(worker.node), *(text(fact, MUTED) for fact in facts if isinstance(fact, str))], width
    )


def _server_facts(worker: Worker) -> list[str | None]:
    status = worker.status
    restarts = counted(known.restarts(status), "restart")
    return [*_changes(worker), known.engine_words(status), known.server_url(status), restarts]


def details_box(worker: Worker | None, width: int) -> list[Line]:
    if worker is None:
        return box([], width, DETAILS_ROWS, (text("Details", STRONG), []))
    problems = [text(f"▲ {message}", BAD if severe else WARNING) for message, severe in _problems(worker)]
    body = _grids(worker, width - FRAME_COLUMNS)[0]
    return box(
        body, width, DETAILS_ROWS, (_title(worker, width), silence_mark(worker.node)), (joined(problems, width - 4), [])
    )


def details_page(worker: Worker, width: int) -> list[Line]:
    lines = [joined([_title(worker, width), silence_mark(worker.node)], width)]
    for message, severe in _problems(worker):
        lines += wrapped(f"▲ {message}", width, BAD if severe else WARNING)
    lines += rank_lines(worker, width)
    for grid in _grids(worker, width):
        lines += [[], *grid]
    return lines


def _title(worker: Worker, width: int) -> Line:
    name, role = clip(text(worker.status.id, BRAND + STRONG), width // 2), worker.status.role
    changes = [text(change, CHANGING) for change in _changes(worker)]
    return joined([name, text(role, ROLE_STYLES[role]), state_mark(worker), *changes], width)


def _changes(worker: Worker) -> list[str]:
    status, changes = worker.status, []
    if incoming := worker.incoming:
        successor = short_version(incoming.version) if incoming.model == status.model else incoming.model
        changes.append(f"being replaced by {successor}")
    if status.halted:
        changes.append("restarts halted")
    if status.leaving:
        changes.append(f"{status.leaving} replaced, still finishing streams")
    if status.pin:
        changes.append("pinned" if status.pin is Pin.PINNED else "moved by an operator")
    return changes


def _problems(worker: Worker) -> list[tuple[str, bool]]:
    """Each message, and whether it is severe."""
    report = worker.status.report
    errors = [(error, True) for error in (worker.node.error, worker.status.error) if error]
    if worker.status.halted:
        errors.append(("halted: its agent no longer restarts it", True))
    warnings = list(worker_warnings(report)) if report else []
    if worker.status.stacks_file:
        warnings.append(f"stacks of its last stall: {worker.status.stacks_file} on {worker.node.id}")
    return errors + [(warning, False) for warning in warnings]


def _grids(worker: Worker, width: int) -> list[list[Line]]:
    """The groups side by side, in as many bands as they need."""
    bands: list[list[list[Line]]] = [[]]
    free, widest = width, min(width, _WIDEST_SERVER_COLUMNS) if worker.status.external else _WIDEST_GROUP_COLUMNS
    for group in _server_groups(worker) if worker.status.external else _groups(worker):
        label_width = max(len(label) for label, _ in group) + 1
        rows = [
            fit(text(label, MUTED), label_width) + text(value or UNKNOWN, TEXT if value and value != UNKNOWN else MUTED)
            for label, value in group
        ]
        # Room for a counter to grow, so that the columns stay put.
        columns = min(max(label_width + 7, *map(width_of, rows)), widest)
        if bands[-1] and columns > free:
            bands.append([])
            free = width
        bands[-1].append([fit(row, columns) + space(3) for row in rows])
        free -= columns + 3
    return [[row[:-1] for row in beside(*band)] for band in bands]


def _fill(tier: TierReport) -> str:
    return tier_fill(tier) + (f" of {size(tier.capacity_bytes)}" if tier.capacity_bytes else "")


def _server_groups(worker: Worker) -> list[_Group]:
    status, report = worker.status, worker.report
    server = status.report.external if status.report else None
    return [
        [
            ("engine", server.engine if server else None),
            ("version", server.engine_version if server else None),
            ("url", server.url if server else None),
            ("serves", server.served_name if server else None),
        ],
        [
            ("running", count(known.running(report))),
            ("queued", count(known.queued(report))),
            ("KV in use", percent(known.kv_share(report))),
            ("restarts", str(known.restarts(status)) if worker.node.status else None),
        ],
        [
            ("prefilled", count(known.prefilled_tokens(report))),
            ("generated", count(known.generated_tokens(report))),
            ("cache hits", count(known.cached_tokens(report))),
            ("preemptions", count(known.preemptions(report))),
        ],
        [
            ("prompt tok/s", count(worker.prompt_tokens_per_s)),
            ("output tok/s", count(worker.output_tokens_per_s)),
            ("server", ("launched" if server.launched else "adopted") if server else None),
            ("its pid", str(server.pid) if server and server.pid else None),
        ],
        [
            ("model", status.model),
            ("hand-off", server.hand_off if server else None),
            ("node", status.node),
            ("adapter's pid", str(status.pid) if status.pid else None),
        ],
    ]


def _groups(worker: Worker) -> list[_Group]:
    status, report, rates = worker.status, worker.status.report, worker.rates
    kv = report.kv if report else None
    return [
        *filter(None, [parallel_facts(worker)]),
        [
            ("device", report.device if report else None),
            ("kernels", report.kernels if report else None),
            ("threads", str(report.threads) if report and report.threads else None),
            ("transport", report.transport if report else None),
        ],
        [
            ("pid", str(status.pid) if status.pid else None),
            ("restarts", str(status.restarts) if worker.node.status else None),
            ("RAM", size(status.memory_bytes) if status.memory_bytes is not None else None),
            ("weights", size(report.weight_bytes) if report and report.weight_bytes else None),
        ],
        [
            ("prefilled", count(report.prefilled_tokens) if report else None),
            ("generated", count(report.generated_tokens) if report else None),
            ("cache hits", count(known.cached_tokens(report)) if kv else None),
            ("preemptions", count(report.preemptions) if report else None),
        ],
        [
            ("KV blocks", f"{kv.total_blocks:,}" if kv else None),
            ("held", f"{kv.held_blocks:,}" if kv else None),
            ("reusable", f"{kv.reusable_blocks:,}" if kv else None),
            ("leases", count(kv.leases) if kv else None),
        ],
        [
            *((f"{name} tier", _fill(kv.tiers[name]) if kv else None) for name in list(TierName)[1:]),
            ("wire", report.wire if report else None),
        ],
        [
            ("KV sent", size(kv.sent_bytes) if kv else None),
            ("KV received", size(kv.received_bytes) if kv else None),
            ("failed pulls", count(kv.failed_transfers) if kv else None),
            ("expired leases", count(kv.expired_leases) if kv else None),
        ],
        [
            ("prompt tok/s", count(rates.prefill_tokens_per_s) if rates else None),
            ("output tok/s", count(rates.output_tokens_per_s) if rates else None),
            ("steps", count(report.steps) if report else None),
            ("queued", count(report.queued) if report else None),
        ],
        [
            ("model", status.model),
            ("version", status.version and short_version(status.version)),
            ("node", status.node),
            ("added by", status.added_by or "the fleet file"),
        ],
        [
            ("url", status.url),
            ("agent", worker.node.url),
            ("host", worker.node.status.host.hostname if worker.node.status else None),
            ("process no.", str(status.incarnation) if status.incarnation else None),
        ],
    ]
