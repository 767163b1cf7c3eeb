"""Commands that change nothing."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker_console.cli.common import FleetOption, JsonOption, fleet_of, print_json, require_an_agent
from stoker_console.formatting import UNKNOWN, plain, size
from stoker_core.report import WorkerReport
from stoker_fleet.client import read_fleet
from stoker_fleet.fleet_file import as_plain_data, load_fleet
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView

_PIPED_WIDTH = 1000  # so that a line is never folded on its way to grep


def status(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Show the nodes, gateways and workers."""
    view = asyncio.run(read_fleet(fleet_of(context, fleet)))
    if as_json:
        print_json(
            {
                "nodes": [_node_json(node) for node in view.nodes],
                "gateways": [{"url": g.url, "pid": g.pid, "state": g.state, "error": g.error} for g in view.gateways],
                "workers": [_worker_json(worker) for worker in view.workers],
                "warnings": _warnings(view),
            }
        )
    require_an_agent(view)
    if not as_json:
        _print_status(view)


def check(file: Annotated[Path, typer.Argument(help="A fleet file.")], as_json: JsonOption = False) -> None:
    """Validate a fleet file. With --json, print it as understood."""
    config = load_fleet(file)
    if as_json:
        print_json(as_plain_data(config))
        return
    counts = {
        "model": len(config.models),
        "node": len(config.nodes),
        "worker": sum(len(node.workers) for node in config.nodes),
        "gateway": sum(node.gateway is not None for node in config.nodes),
    }
    summary = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
    print(plain(f"{file} is valid: {summary}"))


def _node_json(node: NodeView) -> dict[str, Any]:
    status = node.status
    return {
        "id": node.id,
        "url": node.url,
        "state": _node_state(node),
        "pid": status.pid if status else None,
        "error": node.error,
        "host": status.host if status else None,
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
    return figures | {
        "id": worker.id,
        "node": worker.node,
        "role": worker.role,
        "state": worker.state,
        "model": worker.model,
        "pid": worker.pid,
        "restarts": worker.restarts,
        "error": worker.error,
        "speculation": {"drafted_tokens": 0, "accepted_tokens": 0},  # no worker drafts
    }


def _warnings(view: FleetView) -> list[str]:
    lines = [f"{node.id} at {node.url}: {node.error}" for node in view.nodes if node.error]
    for gateway in view.gateways:
        problems = [gateway.error, *(gateway.report.warnings if gateway.report else [])]
        lines += [f"gateway {gateway.url}: {problem}" for problem in problems if problem]
    for worker in view.workers:
        problems = [worker.error, *(worker.report.warnings if worker.report else [])]
        lines += [f"{worker.id}: {problem}" for problem in problems if problem]
    return lines


def _print_status(view: FleetView) -> None:
    table = Table("WORKER", "NODE", "ROLE", "STATE", box=None, pad_edge=False)
    for heading in ("RUN", "QUEUE", "PREFILLED", "GENERATED", "KV USED"):
        table.add_column(heading, justify="right")
    for worker in view.workers:
        figures = [UNKNOWN] * 5
        if (report := worker.report) and not report.loading:
            counts = (report.running, report.queued, report.prefilled_tokens, report.generated_tokens)
            figures = [*(f"{count:,}" for count in counts), size(report.kv.tiers.device.used_bytes)]
        table.add_row(*(Text(plain(cell)) for cell in (worker.id, worker.node, worker.role, worker.state, *figures)))

    reachable = sum(node.status is not None for node in view.nodes)
    models = ", ".join(dict.fromkeys(worker.model for worker in view.workers))
    print(plain(f"{view.name}: {reachable} of {len(view.nodes)} nodes answer; serving {models or 'nothing'}"))
    for gateway in view.gateways:
        print(plain(f"gateway {gateway.url} is {gateway.state}"))
    print()
    console = Console()
    (console if console.is_terminal else Console(width=_PIPED_WIDTH)).print(table)
    for line in _warnings(view):
        print(f"! {plain(line)}")
