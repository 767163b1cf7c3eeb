"""Previews that the client words itself: what goes straight to one node, and what needs no planning."""

import shlex

from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.operation import AutopilotMode, Operation, OperationState, Rebalance, Scale
from stoker_fleet.preview import Preview
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView

RESTART_DRAIN_S = 60.0

_AUTOPILOT_EFFECTS = {
    AutopilotMode.OFF: ["It gives no advice and changes nothing"],
    AutopilotMode.ADVISE: ["It says what it would change, and changes nothing"],
    AutopilotMode.ACT: [
        "It changes roles and scales onto spare GPUs by itself, to hold the latency targets",
        "It leaves alone the workers that an operator pinned or moved",
    ],
}


def preview_role_change(fleet: FleetView, worker: WorkerStatus, role: Role) -> Preview:
    command = shlex.join(["stoker", "role", worker.id, role.value])
    if role is worker.role:
        return Preview(f"{worker.id} is already {role}", [], None, command)

    before = {each: len(fleet.pool(worker.model, each)) for each in Role}
    after = dict(before)
    if worker.state is State.READY:
        after[worker.role] -= 1
        after[role] += 1
    running = worker.report.running if worker.report else 0
    effects = [
        f"Pools: {describe_pools(before)} → {describe_pools(after)}",
        _running(running, "move with their KV if there is room" if role is Role.PREFILL else "finish in place"),
        "Weights and cache are kept",
    ]
    return Preview(f"{worker.id}: {worker.role} → {role}", effects, empty_pool_warning(after), command)


def plan_action(fleet: FleetView, verb: Verb, node_id: str, worker: WorkerStatus | None) -> tuple[Action, Preview]:
    """For `worker`, or with none, for every worker of the node."""
    subject = worker.id if worker else node_id
    targets = [each for each in fleet.workers if each.id == subject or (not worker and each.node == node_id)]
    models = list(dict.fromkeys(each.model for each in targets))
    others = [w for w in fleet.workers if w.model in models and w.state is State.READY and w not in targets]
    losing = dict.fromkeys(each.model for each in targets if each.state is State.READY)
    stranded = next((model for model in losing if not any(other.model == model for other in others)), None)
    running = sum(each.report.running + each.report.queued for each in targets if each.report)
    on_disk = any(each.report.kv.tiers.disk.used_bytes for each in targets if each.report)

    sizes = {role: sum(other.role is role for other in others) for role in Role}
    effects = {
        Verb.UNCORDON: ["It takes new requests again, and its share ramps up"],
        Verb.PIN: ["Neither the autopilot nor a rebalance changes its role, and scaling does not retire it"],
        Verb.UNPIN: ["The autopilot may move it again"],
        Verb.CORDON: ["It takes no new requests until it is uncordoned", _running(running, "finish in place")],
        Verb.DRAIN: [
            "It takes no new requests until it is uncordoned",
            _running(running, "finish in place" if stranded else "move with their KV if there is room"),
        ],
        Verb.RESTART: [
            _running(running, "pause, then go on" if stranded else f"get {RESTART_DRAIN_S:g} s to move or finish"),
            "Its cache in memory is lost; what is on disk stays" if on_disk else "Its cache is lost",
        ],
    }[verb]
    warning, name_to_type = None, None
    if verb in (Verb.CORDON, Verb.DRAIN, Verb.RESTART):
        effects.append(f"Capacity {'meanwhile' if verb is Verb.RESTART else 'left'}: {describe_pools(sizes)}")
        warning = empty_pool_warning(sizes)
        if stranded and verb is Verb.RESTART:
            warning = f"No other worker serves {stranded}, so its requests will wait"
        elif stranded:
            warning, name_to_type = f"No worker will be left to serve {stranded}", stranded

    # With nowhere for streams to go, a drain would only keep new requests waiting for longer.
    drain_s = RESTART_DRAIN_S if verb is Verb.RESTART and not stranded else 0.0
    action = Action(
        verb, node_id, worker.id if worker else None, worker.incarnation or None if worker else None, drain_s
    )
    summary = f"{verb.capitalize()} {subject}" + ("" if worker else f" ({', '.join(each.id for each in targets)})")
    return action, Preview(summary, effects, warning, shlex.join(["stoker", verb.value, subject]), name_to_type)


def preview_autopilot(now: AutopilotMode, mode: AutopilotMode) -> Preview:
    summary = f"The autopilot is already set to {mode}" if mode is now else f"Autopilot: {now} → {mode}"
    return Preview(summary, _AUTOPILOT_EFFECTS[mode], None, f"stoker autopilot {mode}")


def preview_cancellation(operation: Operation) -> Preview:
    summary, command = f"Cancel #{operation.id}: {operation.summary}", f"stoker cancel {operation.id}"
    began = f"{operation.actor} began it"
    if operation.state is OperationState.UNDOING:
        warning = "It is already being undone. Cancelling now stops that too, and leaves the workers as they are"
        return Preview(summary, [began], warning, command)
    return Preview(summary, [began, "The lead stops it, and undoes what it can of the steps taken"], None, command)


def advised_command(change: Rebalance | Scale, among_several_models: bool) -> str:
    if isinstance(change, Rebalance):
        words = ["rebalance", "--prefill", str(change.prefill), "--decode", str(change.decode)]
    else:
        words = ["scale", str(change.workers), *(["--role", change.role.value] if change.role else [])]
    return shlex.join(["stoker", *words, *(["--name", change.model] if among_several_models else [])])


def _running(count: int, fate: str) -> str:
    return f"Running requests ({count}) {fate}"


def describe_pools(sizes: dict[Role, int]) -> str:
    return ", ".join(f"{size} {role}" for role, size in sizes.items() if size) or "none ready"


def empty_pool_warning(sizes: dict[Role, int]) -> str | None:
    for empty, other in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
        if sizes[other] and not sizes[empty] and not sizes[Role.MIXED]:
            return f"The {empty} pool will be empty, so the {other} pool will do both jobs"
    return None
