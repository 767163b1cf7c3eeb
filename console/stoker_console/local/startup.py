"""Waits for a local fleet to serve, showing how far it has come."""

import asyncio
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from stoker_console.formatting import plain, size
from stoker_console.local.agents import LocalAgents
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.state import SERVING_STATES, State, WorkerStatus
from stoker_fleet.view import FleetView

_POLL_S = 0.05
_LINES_PER_PHASE = 4
_MOST_WORKER_BARS = 8
_STORE_WAIT_S = 20.0  # beyond the workers' start; they serve without it


class StartupProgress:
    """Bars on a terminal; elsewhere, a few lines for each phase. Both go to stderr."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            redirect_stdout=False,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, tuple[str, int]] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def show(self, subject: str, step: Progress) -> None:
        subject, detail = plain(subject), step.phase
        if step.total_bytes:
            detail += f" {size(step.done_bytes)} of {size(step.total_bytes)}"
        elif step.done_bytes:
            detail += f" {size(step.done_bytes)}"
        if subject not in self._tasks:
            self._tasks[subject] = self._bars.add_task(subject, total=None, detail=detail)
        self._bars.update(
            self._tasks[subject], completed=step.done_bytes, total=step.total_bytes or None, detail=detail
        )
        line = (step.phase, _LINES_PER_PHASE * step.done_bytes // step.total_bytes if step.total_bytes else 0)
        if not self._console.is_terminal and self._last_line.get(subject) != line:
            self._last_line[subject] = line
            self._console.out(f"{subject}: {detail}", highlight=False)


async def wait_until_serving(client: FleetClient, agents: LocalAgents, stop: asyncio.Event) -> bool:
    """False if `stop` came first. Raises `StokerError` if the fleet cannot start."""
    cluster, serving_since_s = client.config.cluster_cache, None
    store_wait_s = _STORE_WAIT_S if cluster and cluster.master_node else 0.0
    with StartupProgress() as progress:
        while not stop.is_set():
            view = client.view()
            if failure := agents.failure or _failure(view):
                raise StokerError(failure)
            _show(progress, view)
            if _serving(view):
                serving_since_s = serving_since_s or time.monotonic()
                if _store_is_ready(view) or time.monotonic() - serving_since_s >= store_wait_s:
                    return True
            await asyncio.sleep(_POLL_S)
    return False


def _show(progress: StartupProgress, view: FleetView) -> None:
    """A bar for each worker, or in a large fleet for each node: that of its first worker that does not serve yet."""
    for node in view.nodes:
        if len(view.workers) <= _MOST_WORKER_BARS:
            for worker in node.workers:
                progress.show(f"{worker.id} ({worker.role})", _progress(worker))
        elif node.workers:
            last = max(node.workers, key=lambda worker: worker.state not in SERVING_STATES)
            progress.show(node.id, _progress(last))


def _progress(worker: WorkerStatus) -> Progress:
    return (worker.report.loading if worker.report else Progress("starting")) or Progress(worker.state)


def _serving(view: FleetView) -> bool:
    ready = {worker.id for worker in view.workers if worker.state in SERVING_STATES}
    routed = [set(gateway.report.workers) for gateway in view.gateways if gateway.report]
    return len(ready) == len(view.workers) and routed == [ready]


def _store_is_ready(view: FleetView) -> bool:
    return all(each.state is State.READY for node in view.nodes if node.status for each in node.status.cluster_cache)


def _failure(view: FleetView) -> str | None:
    for worker in view.workers:
        failed_twice = worker.state is State.DOWN and worker.error and worker.restarts  # once may be bad luck
        if failed_twice or worker.state is State.STALLED:
            return f"{worker.id} cannot start: {worker.error}"
    for gateway in view.gateways:
        if gateway.state is State.DOWN and gateway.error:
            return f"the gateway cannot start: {gateway.error}"
        if gateway.report and gateway.report.warnings:
            return gateway.report.warnings[0]
    return None
