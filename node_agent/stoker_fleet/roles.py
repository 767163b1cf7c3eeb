"""What a role change would do, in the words that the console and the command line both show."""

import shlex
from dataclasses import dataclass

from stoker_core.protocol import Role
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView


@dataclass(frozen=True)
class RolePreview:
    summary: str
    effects: list[str]
    warning: str | None
    command: str


def preview_role_change(fleet: FleetView, worker: WorkerStatus, role: Role) -> RolePreview:
    command = shlex.join(["stoker", "role", worker.id, role.value])
    if role is worker.role:
        return RolePreview(f"{worker.id} is already {role}", [], None, command)

    before = {each: len(fleet.pool(worker.model, each)) for each in Role}
    after = dict(before)
    if worker.state is State.READY:
        after[worker.role] -= 1
        after[role] += 1
    running = worker.report.running if worker.report else 0
    effects = [
        f"Pools: {_split(before)} → {_split(after)}",
        f"{running} running {'request finishes' if running == 1 else 'requests finish'} in place",
        "Weights and cache are kept",
    ]
    return RolePreview(f"{worker.id}: {worker.role} → {role}", effects, _empty_pool_warning(after), command)


def _split(sizes: dict[Role, int]) -> str:
    return ", ".join(f"{size} {role}" for role, size in sizes.items() if size) or "none ready"


def _empty_pool_warning(sizes: dict[Role, int]) -> str | None:
    for empty, other in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
        if sizes[other] and not sizes[empty] and not sizes[Role.MIXED]:
            return f"The {empty} pool will be empty, so the {other} pool will do both jobs"
    return None
