"""`stoker role`."""

import asyncio
from contextlib import suppress
from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    read_view,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.previews.direct import preview_role_change
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetView

_RESULT_WAIT_S = 15.0
_POLL_S = 0.1


@with_manner()
def role(
    context: typer.Context,
    worker: Annotated[str, typer.Argument(help="A worker's id, as `stoker status` shows it.")],
    role: Annotated[Role, typer.Argument(case_sensitive=False)],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Move a worker to another pool. It keeps its weights, its cache and its running requests."""
    config = fleet_of(context, fleet)
    view = read_view(config)
    target = _find_worker(view, worker)
    preview = preview_role_change(view, target, role)
    manner.show(preview)
    changes = target.role is not role
    if manner.goes_ahead() if changes else not manner.dry_run:
        asyncio.run(_change_role(config, target, role, wait=not manner.no_wait))
    if changes or manner.as_json:
        manner.conclude({"worker": target.id, "from": target.role, "to": role})


def _find_worker(view: FleetView, worker_id: str) -> WorkerStatus:
    workers = {worker.id: worker for worker in view.workers}
    if worker_id in workers:
        return workers[worker_id]
    raise unknown_name("worker", worker_id, workers)


async def _change_role(config: FleetConfig, worker: WorkerStatus, role: Role, wait: bool) -> None:
    async with connect(config) as client:
        await client.set_role(worker, role)
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESULT_WAIT_S):
                while wait and not _has_role(await client.refresh(), worker.id, role):
                    await asyncio.sleep(_POLL_S)
                return
    raise StokerError(f"{worker.id} does not answer; it will become {role} when it does")


def _has_role(view: FleetView, worker_id: str, role: Role) -> bool:
    return any(worker.id == worker_id and worker.role is role for worker in view.workers)
