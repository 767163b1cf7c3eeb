"""`stoker status`."""

import asyncio
from collections import Counter
from typing import Any

import msgspec
import typer

from stoker_console.cli.autopilot import autopilot_lines
from stoker_console.cli.common import FleetOption, JsonOption, fleet_of, print_json, require_an_agent
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.cli.speculation import speculation_json
from stoker_console.formatting import UNKNOWN, age, percent, size
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.fleet_files import file_problem
from stoker_console.ui.figures.lead import is_simulated, lead_problem, running_operations, steps_words
from stoker_console.ui.figures.warnings import reported_by
from stoker_core.protocol import Role
from stoker_core.report import WorkerReport
from stoker_core.words import counted
from stoker_fleet import known
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.split_view import splits_of
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView


def status(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Show the nodes, gateways, models, workers, running operations and open incidents."""
    view = asyncio.run(read_fleet(fleet_of(context, fleet)))
    if as_json:
        print_json(status_json(view))
    require_an_agent(view)
    if not as_json:
        _print_status(view)


def status_json(view: FleetView) -> dict[str, Any]:
    return {
        "nodes": [_node_json(node) for node in view.nodes],
        "gateways": [{"url": g.url, "pid": g.pid, "state": g.state, "error": g.error} for g in view.gateways],
        "workers": [_worker_json(worker) for worker in view.workers],
        "lead": _lead_json(view),
        "models": view.lead.models if view.lead else [],
        "splits": [{"model": name, "to": each.to, "percent": each.percent} for name, each in splits_of(view).items()],
        "operations": running_operations(view),
        "incidents": view.open_incidents,
        "autopilot": view.lead.autopilot if view.lead else None,
        "simulated": is_simulated(view),
        "watch_only": view.watch_only,
        "warnings": _warnings(view),
    }


def _lead_json(view: FleetView) -> dict[str, Any]:
    epoch = max((node.status.epoch for node in view.nodes if node.status), default=0)
    return {"node": view.lead_id, "epoch": epoch, "elected": bool(view.leaderships), "problem": lead_problem(view)}


def _node_json(node: NodeView) -> dict[str, Any]:
    status = node.status
    return {
        "id": node.id,
        "url": node.url,
        "state": _node_state(node),
        "pid": status.pid if status else None,
        "error": node.error,
        "zone": (status.zone if status else "") or None,
        "host": status.host if status else None,
        "cluster_cache": status.cluster_cache if status else [],
    }


def _node_state(node: NodeView) -> State:
    if node.status is None:
        return State.DOWN
    if not node.status.cordoned:
        return State.READY
    return State.DRAINING if any(worker.state is State.DRAINING for worker in node.workers) else State.CORDONED


def _worker_json(worker: WorkerStatus) -> dict[str, Any]:
    report = worker.report or WorkerReport(worker.role)
    figures = msgspec.structs.asdict(report)
    del figures["warnings"]
    if worker.external:
        figures = _server_json(worker, figures)
    return figures | {
        "id": worker.id,
        "node": worker.node,
        "role": worker.role,
        "state": worker.state,
        "model": worker.model,
        "pid": worker.pid,
        "restarts": worker.restarts,
        "error": worker.error,
        "version": worker.version,
        "pin": worker.pin,
        "reserved_for": worker.reserved_for or None,
        "replacement": worker.replacement,
        "retiring": worker.retiring,
        "halted": worker.halted,
        "stacks_file": worker.stacks_file,
        "stage_idle_shares": worker.rates.stage_idle_shares if worker.rates else (),
        "speculation": speculation_json(report.speculation),
        "cached_tokens": known.cached_tokens(_current_report(worker)),
    }


def _server_json(worker: WorkerStatus, figures: dict[str, Any]) -> dict[str, Any]:
    """The same fields, with null for whatever its engine does not report."""
    report = _current_report(worker)
    kept = {name: figures[name] for name in ("loading", "availability", "stalled_s", "gateways", "external")}
    return (
        dict.fromkeys(figures)
        | kept
        | {
            "running": known.running(report),
            "queued": known.queued(report),
            "prefilled_tokens": known.prefilled_tokens(report),
            "generated_tokens": known.generated_tokens(report),
            "preemptions": known.preemptions(report),
        }
    )


def _current_report(worker: WorkerStatus) -> WorkerReport | None:
    """An adapter still reports while its server is down, but only the last figures that it read."""
    report = worker.report
    return None if report is None or report.loading or (worker.external and worker.state is State.DOWN) else report


def _warnings(view: FleetView) -> list[str]:
    lines = [f"{node.id} at {node.url}: {node.error}" for node in view.nodes if node.error]
    lines += filter(None, (lead_problem(view), file_problem(view)))
    reported = (each for node in view.nodes if node.status for each in reported_by(view, node))
    return lines + [f"{each.subject}: {each.text}" for each in reported]


def _print_status(view: FleetView) -> None:
    output = Output()
    reachable = sum(node.status is not None for node in view.nodes)
    models = ", ".join(dict.fromkeys(worker.model for worker in view.workers))
    verb = "watching" if view.watch_only else "serving"
    output.label_if_simulated(view)
    output.say(f"{view.name}: {reachable} of {len(view.nodes)} nodes answer; {verb} {models or 'nothing'}")
    if lead := view.acting_lead:
        output.say(f"{lead.lead} leads, in epoch {lead.epoch}")
    for gateway in view.gateways:
        output.say(f"gateway {gateway.url} is {gateway.state}")
    output.say(*_zones(view), *_wires(view), *_cluster_cache(view))
    for model in view.lead.models if view.lead and not view.watch_only else ():
        versions = {"current": model.current, "candidate": model.candidate, "previous": model.previous}
        listed = [f"{label} {each.id} ({each.source})" for label, each in versions.items() if each]
        output.say(f"model {model.name}: {', '.join(listed) or 'not loaded yet'}")
    for name, split in splits_of(view).items():
        output.say(f"split of {name}: {split.words}; `stoker split` compares them")
    for operation in running_operations(view):
        output.say(f"operation #{operation.id} is {operation.state}, {steps_words(operation)}: {operation.summary}")
    if view.lead and not view.watch_only:
        output.say(*autopilot_lines(view, view.lead))

    headings = ["WORKER", "NODE", "ROLE", "STATE", "VERSION", "RUN", "QUEUE", "PREFILLED", "GENERATED", "KV USED", ""]
    rows = [[text(cell) for cell in _worker_cells(worker)] for worker in view.workers]
    output.draw([[], *table(headings, rows, UNFOLDED_COLUMNS, right=range(5, 10))])
    output.say(*(f"! {line}" for line in _warnings(view)))
    output.say(*_incidents(view))


def _incidents(view: FleetView) -> list[str]:
    lines = []
    for incident in view.open_incidents:
        lasted = age(view.at - incident.opened_at)
        lines.append(f"! incident {incident.id} ({incident.severity}, open for {lasted}): {incident.summary}")
    return [*lines, "`stoker incidents` has their causes and remedies"] if lines else []


def _zones(view: FleetView) -> list[str]:
    zones: dict[str, list[NodeView]] = {}
    for node in view.nodes:
        if node.status and node.status.zone:
            zones.setdefault(node.status.zone, []).append(node)
    lines = []
    for zone, nodes in zones.items():
        roles = Counter(worker.role for node in nodes for worker in node.workers)
        pools = " + ".join(f"{roles[role]} {role}" for role in Role if roles[role])
        lines.append(f"zone {zone}: {pools or 'no workers'} on {', '.join(node.id for node in nodes)}")
    return lines


def _wires(view: FleetView) -> list[str]:
    """What each worker's transport really uses."""
    users: dict[str, list[str]] = {}
    for worker in view.workers:
        if (report := known.native(worker.report)) and report.transport:
            wire = f" ({report.wire})" if report.wire not in (None, report.transport) else ""
            users.setdefault(report.transport + wire, []).append(worker.id)
    return [f"KV moves over {wire}{' for ' + ', '.join(ids) if len(users) > 1 else ''}" for wire, ids in users.items()]


def _cluster_cache(view: FleetView) -> list[str]:
    nodes: dict[tuple[str, State], list[str]] = {}
    for node in view.nodes:
        for process in node.status.cluster_cache if node.status else ():
            nodes.setdefault((process.id, process.state), []).append(node.id)
    return [f"{name} is {state} on {', '.join(ids)}" for (name, state), ids in nodes.items()]


def _worker_cells(worker: WorkerStatus) -> list[str]:
    figures = [UNKNOWN] * 5
    if report := _current_report(worker):
        counts = (
            read(report) for read in (known.running, known.queued, known.prefilled_tokens, known.generated_tokens)
        )
        kv = percent(known.kv_share(report)) if worker.external else size(report.kv.tiers.device.used_bytes)
        figures = [*(UNKNOWN if count is None else f"{count:,}" for count in counts), kv]
    server = " at ".join(filter(None, (known.engine_words(worker), known.server_url(worker))))
    notes = [server, worker.pin, "retiring" if worker.retiring else None, "restarts halted" if worker.halted else None]
    notes.append(f"crashed {counted(worker.crashes, 'time')}" if worker.crashes else None)
    notes.append(worker.reserved_for and f"reserved for {worker.reserved_for}")
    if replacement := worker.replacement:
        how = f"failed: {replacement.error}" if replacement.error else replacement.progress.phase
        notes.append(f"replacement {replacement.version} {how}")
    identity = [worker.id, worker.node, worker.role, worker.state, worker.version or UNKNOWN]
    return [*identity, *figures, ", ".join(filter(None, notes))]
