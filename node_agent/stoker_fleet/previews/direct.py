"""Previews that the client words itself: what goes straight to one node, and what needs no planning."""

import shlex
from collections.abc import Sequence
from functools import partial

from stoker_core.errors import StokerError
from stoker_core.external import Ability
from stoker_core.protocol import Role
from stoker_core.words import named
from stoker_fleet import known
from stoker_fleet.abilities import refusal, refuse_if_watching
from stoker_fleet.action import Action, Verb
from stoker_fleet.operation import AutopilotMode, Operation, OperationState, Rebalance, Scale
from stoker_fleet.preview import Preview
from stoker_fleet.split_view import takers_of
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView

RESTART_DRAIN_S = 60.0
DISRUPTIVE_VERBS = (Verb.CORDON, Verb.DRAIN, Verb.RESTART)

Subject = tuple[str, WorkerStatus | None]  # a node's id, and one of its workers or else all of them

_some = partial(named, most=8)
_AUTOPILOT_EFFECTS = {
    AutopilotMode.OFF: ["It gives no advice and changes nothing"],
    AutopilotMode.ADVISE: ["It says what it would change, and changes nothing"],
    AutopilotMode.ACT: [
        "It changes roles and scales onto spare GPUs by itself, to hold the latency targets",
        "It leaves alone the workers that an operator pinned or moved",
    ],
}


def preview_role_change(fleet: FleetView, worker: WorkerStatus, role: Role) -> Preview:
    """Raises `StokerError` if the worker cannot change its role."""
    command = shlex.join(["stoker", "role", worker.id, role.value])
    if role is worker.role:
        return Preview(f"{worker.id} is already {role}", [], None, command)
    if reason := refusal(fleet, worker, Ability.ROLE):
        raise StokerError(reason)

    before = {each: len(fleet.pool(worker.model, each)) for each in Role}
    after = dict(before)
    if worker.state is State.READY:
        after[worker.role] -= 1
        after[role] += 1
    effects = [f"Pools: {describe_pools(before)} → {describe_pools(after)}", *_role_effects(worker, role)]
    return Preview(f"{worker.id}: {worker.role} → {role}", effects, empty_pool_warning(after), command)


def _role_effects(worker: WorkerStatus, role: Role) -> list[str]:
    if worker.external:
        return [
            _running(known.running(worker.report), "finish in place first, and it takes no new ones meanwhile"),
            "Its server then switches roles if it can, and else is launched anew; its cache may be lost",
        ]
    running = worker.report.running if worker.report else 0
    fate = "move with their KV if there is room" if role is Role.PREFILL else "finish in place"
    return [_running(running, fate), "Weights and cache are kept"]


def subjects_by_name(fleet: FleetView) -> dict[str, Subject]:
    subjects: dict[str, Subject] = {node.id: (node.id, None) for node in fleet.nodes}
    return subjects | {worker.id: (worker.node, worker) for worker in fleet.workers}


def plan_action(fleet: FleetView, verb: Verb, node_id: str, worker: WorkerStatus | None) -> tuple[Action, Preview]:
    """For `worker`, or with none, for every worker of the node."""
    (action,), preview = plan_actions(fleet, verb, [(node_id, worker)])
    return action, preview


def plan_actions(fleet: FleetView, verb: Verb, subjects: Sequence[Subject]) -> tuple[list[Action], Preview]:
    """All at once, so the capacity left is what remains without any of them. Raises `StokerError` if one cannot."""
    subjects = _able(fleet, verb, subjects)
    whole_nodes = {node_id for node_id, worker in subjects if worker is None}
    by_name = {w.id if w else node_id: (node_id, w) for node_id, w in subjects if not (w and node_id in whole_nodes)}
    targets = [each for each in fleet.workers if each.id in by_name or each.node in whole_nodes]
    others = _others_ready(fleet, targets)
    stranded = stranded_model(fleet, targets)
    stand_in = _stand_in(fleet, targets) if stranded else None
    # With nowhere for streams to go, or no step to move them, a drain would only keep requests waiting for longer.
    # Another engine's streams finish in place, which keeps nobody waiting if a split's far side takes the new ones.
    covered = not stranded or (stand_in is not None and all(each.external for each in targets))
    drains = covered and not all(each.state is State.STALLED for each in targets)

    effects = _effects(verb, targets, stranded, drains)
    warning, name_to_type = None, None
    if verb in DISRUPTIVE_VERBS:
        sizes = {role: sum(other.role is role for other in others) for role in Role}
        effects.append(f"Capacity {'meanwhile' if verb is Verb.RESTART else 'left'}: {describe_pools(sizes)}")
        warning = empty_pool_warning(sizes)
        unserved = _stranded_models(fleet, targets)
        if stand_in:
            warning = f"{stand_in} will take all new requests for {stranded}"
        elif stranded and verb is Verb.RESTART:
            whose = "their" if unserved[1:] else "its"
            warning = f"No other worker serves {_some(unserved)}, so {whose} requests will wait"
        elif stranded:
            warning, name_to_type = f"No worker will be left to serve {_some(unserved)}", stranded
    if verb is Verb.RECLAIM and any(each.report and each.report.kv.leaked_blocks for each in targets):
        warning = "A leak is a bug in Stoker: please report it, with `stoker export`"
    touched = {node_id for node_id, _ in by_name.values()}
    if silent := [node.id for node in fleet.nodes if node.id in touched and node.stale]:
        silence = f"{_some(silent)} {'is' if len(silent) == 1 else 'are'} not answering, so this may not get through"
        warning = f"{warning}. {silence}" if warning else silence

    drain_s = RESTART_DRAIN_S if verb is Verb.RESTART and drains else 0.0
    actions = [
        Action(verb, node_id, worker.id if worker else None, worker.incarnation or None if worker else None, drain_s)
        for node_id, worker in by_name.values()
    ]
    summary = f"{'Reclaim the leaked KV of' if verb is Verb.RECLAIM else verb.capitalize()} {_some(list(by_name))}"
    if whole_nodes:
        summary += f" ({_some([each.id for each in targets]) or 'no workers'})"
    return actions, Preview(summary, effects, warning, shlex.join(["stoker", verb.value, *by_name]), name_to_type)


def _able(fleet: FleetView, verb: Verb, subjects: Sequence[Subject]) -> list[Subject]:
    """A node stands for those of its workers that the verb applies to."""
    refuse_if_watching(fleet.watch_only)
    able: list[Subject] = []
    for node_id, chosen in subjects:
        workers = [chosen] if chosen else [each for each in fleet.workers if each.node == node_id]
        reasons = {each.id: reason for each in workers if (reason := refusal(fleet, each, verb))}
        if reasons and len(reasons) == len(workers):
            raise StokerError(reasons[workers[0].id])
        able += [(node_id, each) for each in workers if each.id not in reasons] if reasons else [(node_id, chosen)]
    return able


def stranded_model(fleet: FleetView, targets: Sequence[WorkerStatus]) -> str | None:
    """One that only `targets` serve."""
    return next(iter(_stranded_models(fleet, targets)), None)


def _stranded_models(fleet: FleetView, targets: Sequence[WorkerStatus]) -> list[str]:
    served = {other.model for other in _others_ready(fleet, targets)}
    return list(dict.fromkeys(each.model for each in targets if each.state is State.READY and each.model not in served))


def _stand_in(fleet: FleetView, targets: Sequence[WorkerStatus]) -> str | None:
    """The far side of a split, if the targets are of one model and that side serves on."""
    models = {each.model for each in targets}
    takers = set(takers_of(fleet, *models)) - models if len(models) == 1 else set()
    return next((each.model for each in fleet.workers if each.model in takers and each.state is State.READY), None)


def _others_ready(fleet: FleetView, targets: Sequence[WorkerStatus]) -> list[WorkerStatus]:
    """A silent node's last word does not count, unless a gateway is still connected to that worker."""
    ids, models = {each.id for each in targets}, {each.model for each in targets}
    gateways = [node.status.gateway for node in fleet.nodes if node.status and not node.stale]
    routed = {worker_id for each in gateways if each and each.report for worker_id in each.report.workers}
    heard = (each for node in fleet.nodes for each in node.workers if not node.stale or each.id in routed)
    return [each for each in heard if each.model in models and each.state is State.READY and each.id not in ids]


def _effects(verb: Verb, targets: list[WorkerStatus], stranded: str | None, drains: bool) -> list[str]:
    ours, servers = [each for each in targets if not each.external], [each for each in targets if each.external]
    if not servers or verb not in DISRUPTIVE_VERBS:
        return _native_effects(verb, targets, stranded, drains)
    if not ours:
        return _server_effects(verb, servers, drains)
    apart = f"On {_some([each.id for each in servers])}: "
    theirs = [apart + line for line in _server_effects(verb, servers, drains)]
    return _native_effects(verb, ours, stranded, drains) + theirs


def _server_effects(verb: Verb, servers: list[WorkerStatus], drains: bool) -> list[str]:
    """Another engine cannot hand a stream on."""
    running = known.total(read(each.report) for each in servers for read in (known.running, known.queued))
    it = "Each" if len(servers) > 1 else "It"
    if verb is Verb.RESTART:
        fate = f"get {RESTART_DRAIN_S:g} s to finish in place, and then end" if drains else "end"
        return [_running(running, f"{fate} in an error"), f"{it} is launched anew, and its cache is lost"]
    return [
        f"{it} gets no new requests from the gateways until it is uncordoned",
        _running(running, "finish in place"),
        "The server keeps running, and still answers whoever calls it directly",
    ]


def _native_effects(verb: Verb, targets: list[WorkerStatus], stranded: str | None, drains: bool) -> list[str]:
    reports = [each.report for each in targets if each.report]
    running = sum(report.running + report.queued for report in reports)
    it = "Each" if len(targets) > 1 else "It"
    closed = f"{it} takes no new requests until it is uncordoned"
    if verb is Verb.RESTART:
        fate = "pause, then go on" if stranded else "go on elsewhere, or end in an error"
        cache = "Each worker's cache" if len(targets) > 1 else "Its cache"
        on_disk = any(report.kv.tiers.disk.used_bytes for report in reports)
        return [
            *(["A stalled worker's stacks are saved first"] if any(w.state is State.STALLED for w in targets) else []),
            _running(running, f"get {RESTART_DRAIN_S:g} s to move or finish" if drains else fate),
            f"{cache} in memory is lost; what is on disk stays" if on_disk else f"{cache} is lost",
        ]
    if verb is Verb.RECLAIM:
        leaked, total = sum(r.kv.leaked_blocks for r in reports), sum(r.kv.total_blocks for r in reports)
        freed = f"Leaked blocks ({leaked:,} of {total:,}) return to the pool, with no restart"
        return [
            freed if leaked else "No leaked block is reported now, so it may free none",
            "Expired leases are revoked first, so a late pull is refused and recomputes",
            _running(running, "and live leases are untouched"),
        ]
    halted = [each.id for each in targets if each.halted]
    stay = [f"Halted for a GPU fault, and so still cordoned: {_some(halted)}"] if halted else []
    return {
        Verb.UNCORDON: [f"{it} takes new requests again, and its share ramps up", *stay],
        Verb.PIN: ["Neither the autopilot nor a rebalance changes its role, and scaling does not retire it"],
        Verb.UNPIN: ["The autopilot may move it again"],
        Verb.CORDON: [closed, _running(running, "finish in place")],
        Verb.DRAIN: [
            closed,
            _running(running, "finish in place" if stranded else "move with their KV if there is room"),
        ],
    }[verb]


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


def _running(count: int | None, fate: str) -> str:
    return f"Running requests ({'n/a' if count is None else count}) {fate}"


def describe_pools(sizes: dict[Role, int]) -> str:
    return ", ".join(f"{size} {role}" for role, size in sizes.items() if size) or "none ready"


def empty_pool_warning(sizes: dict[Role, int]) -> str | None:
    for empty, other in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
        if sizes[other] and not sizes[empty] and not sizes[Role.MIXED]:
            return f"The {empty} pool will be empty, so the {other} pool will do both jobs"
    return None
