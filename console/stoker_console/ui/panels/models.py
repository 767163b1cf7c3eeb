"""The models screen: the list, the selected one's versions and last operation, and each node's store."""

from collections import Counter
from collections.abc import Container, Sequence

from msgspec.structs import replace

from stoker_console.formatting import UNKNOWN, percent, short_version, size
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.lines import Line, clip, fit_right, joined, space, text
from stoker_console.ui.drawing.palette import BAD, BRAND, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.lead import canary_share, model_status, operations_of, split_of
from stoker_console.ui.panels.canary import CANARY_ROWS, canary_box, is_in_canary
from stoker_console.ui.panels.history import operation_box
from stoker_console.ui.panels.marks import CHANGING, progress_mark, split_mark
from stoker_console.ui.panels.operation import operation_mark
from stoker_console.ui.panels.split import split_box
from stoker_core.words import counted
from stoker_fleet.operation import Operation
from stoker_fleet.split_view import compare, split_with
from stoker_fleet.view import FleetView, NodeView

_HEAD_ROWS = FRAME_ROWS + 1
_SHORTEST_OPERATION_ROWS = 6


def spare_gpus(view: FleetView) -> int:
    return sum(len(node.status.spare_devices) for node in view.nodes if node.status and not node.stale)


def models_body(
    fleet: FleetFigures, models: Sequence[str], selected: int, marked: Container[int], width: int, height: int
) -> list[Line]:
    view, inner = fleet.view, width - FRAME_COLUMNS
    if not models:
        empty = "no model matches the filter" if fleet.models else "no models"
        return box([text(empty, MUTED)], width, height, (text("Models", STRONG), []))
    model = models[selected]
    headings = ["MODEL", "POOLS", "READY", "VERSION", "LAST OPERATION"]
    listed = table(headings, [_model_row(fleet, name, inner) for name in models], inner, right=(2,))
    top = (text("Models", STRONG), text(counted(spare_gpus(view), "spare GPU"), MUTED))
    lines = list_box(listed, selected, width, _HEAD_ROWS + min(len(models), max(1, height // 6)), top, marked=marked)

    versions = _versions(fleet, model, inner)
    title = text("Versions ", STRONG) + text(model, BRAND)
    versions = box(versions, width, FRAME_ROWS + len(versions), (title, _canary(view, model)))
    operation = _last_operation(view, model)
    if operation and is_in_canary(operation):
        return lines + _rollout(view, operation, versions, width, height - len(lines))
    if split := split_with(view, model):
        lines += split_box(compare(view, split), width)
        if height - len(lines) < len(versions) + _HEAD_ROWS + 1:
            return (lines + versions if height - len(lines) >= len(versions) else lines)[:height]
    lines += versions

    nodes = sorted(view.nodes, key=lambda node: not _pulls(node))
    free = height - len(lines)
    rows = _HEAD_ROWS + min(len(nodes), max(2, free // 3))
    if operation is None or free - rows < _SHORTEST_OPERATION_ROWS:
        return lines + _stores(nodes, width, free)
    return lines + _stores(nodes, width, rows) + operation_box(view, operation, width, free - rows)


def _rollout(view: FleetView, operation: Operation, versions: list[Line], width: int, height: int) -> list[Line]:
    """The canary comes first, and the rest as there is room."""
    lines = canary_box(operation, view.at, width)
    if height - CANARY_ROWS >= len(versions):
        lines += versions
    if (free := height - len(lines)) > FRAME_ROWS:
        lines += operation_box(view, replace(operation, canary=[]), width, free)
    return lines


def _last_operation(view: FleetView, model: str) -> Operation | None:
    """A rollout that is being called off has more to show than the rollback that waits for it."""
    own = [each for each in reversed(operations_of(view)) if model in each.models]
    return next(filter(is_in_canary, own), next(iter(own), None))


def _model_row(fleet: FleetFigures, model: str, width: int) -> list[Line]:
    status, last = model_status(fleet.view, model), _last_operation(fleet.view, model)
    workers = [worker for worker in fleet.workers if worker.status.model == model]
    ready = sum(worker.ready for worker in workers)
    version = text(short_version(status.current.id)) if status.current else text(UNKNOWN, MUTED)
    if status.candidate and width >= 100:
        version += text(f" → {short_version(status.candidate.id)}", CHANGING)
    return [
        text(model, STRONG),
        split_mark(split_of(fleet.view, model)),
        text(f"{ready}/{len(workers)}", GOOD if ready == len(workers) > 0 else WARNING),
        version,
        text(f"{last.change.kind} ") + operation_mark(last) if last else [],
    ]


def _versions(fleet: FleetFigures, model: str, width: int) -> list[Line]:
    status, nodes = model_status(fleet.view, model), fleet.view.nodes
    running = Counter(worker.status.version for worker in fleet.workers if worker.status.model == model)
    stored = Counter(each.version.id for node in nodes if node.status for each in node.status.store.versions)
    stages = [
        ("candidate", status.candidate, CHANGING),
        ("current", status.current, GOOD),
        ("previous", status.previous if status.previous != status.candidate else None, MUTED),
    ]
    rows = [
        [
            text(stage, style),
            text(short_version(version.id), STRONG),
            meter(running[version.id] / max(running.total(), 1), width // 9, style)
            + fit_right(text(str(running[version.id])), 1 + len(str(running.total()))),
            text(size(version.weight_bytes or None)),
            text(UNKNOWN if version.is_external else f"{stored[version.id]}/{len(nodes)}"),
            _tail(version.source, width - width // 9 - 44),
        ]
        for stage, version, style in stages
        if version
    ]
    if not rows:
        return [text("no worker has loaded it yet" if fleet.view.lead else "n/a without the lead", MUTED)]
    return table(["", "VERSION", "WORKERS", "WEIGHTS", "NODES", "SOURCE"], rows, width, right=(3, 4))


def _tail(source: str, columns: int) -> Line:
    """Two paths differ at their ends."""
    return text(source if len(source) <= columns else "…" + source[-max(columns - 1, 5) :])


def _canary(view: FleetView, model: str) -> Line:
    return text(f"canary at {percent(share)}", CHANGING) if (share := canary_share(view, model)) else []


def _pulls(node: NodeView) -> list[Line]:
    """Those that are running, then those that failed."""
    pulls = [pull for pull in node.status.store.pulls if not pull.version] if node.status and not node.stale else []
    return [
        (text(f"× {pull.error}", BAD) if pull.error else progress_mark(pull.progress, 10))
        + space()
        + text(pull.source, MUTED)
        for pull in sorted(pulls, key=lambda pull: pull.error is not None)
    ]


def _stores(nodes: list[NodeView], width: int, height: int) -> list[Line]:
    def row(node: NodeView) -> list[Line]:
        name = clip(text(node.id), 20)
        if node.status is None:
            return [name, text(UNKNOWN, MUTED), text(UNKNOWN, MUTED), text("not heard", WARNING)]
        store = node.status.store
        held = [text(short_version(each.version.id), TEXT if each.needed else MUTED) for each in store.versions]
        return [
            name,
            text(size(sum(each.size_bytes for each in store.versions))),
            text(size(store.free_bytes)),
            joined([text("stale", WARNING) if node.stale else [], *_pulls(node), *held], width - 34),
        ]

    shown = nodes[: max(0, height - _HEAD_ROWS)]
    lines = table(["NODE", "USED", "FREE", "PULLS AND VERSIONS"], list(map(row, shown)), width - FRAME_COLUMNS, (1, 2))
    more = text(f"+{len(nodes) - len(shown)} more", MUTED) if len(shown) < len(nodes) else []
    return box(lines, width, height, (text("Stores", STRONG), []), ([], more))
