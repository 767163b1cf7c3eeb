"""Proposals that change how many workers each pool has."""

from collections.abc import Iterator
from itertools import count

from stoker_agent.lead.crew import Crew
from stoker_agent.lead.draft_fit import draft_effects
from stoker_agent.lead.external_rules import check_roles, is_external
from stoker_agent.lead.fit import UNDRAFTED, Drafted, load_s
from stoker_agent.lead.plans import Growth, Reshuffle, RoleMove, Seat, Shrinkage
from stoker_agent.lead.proposal import Proposal, pool_sizes, running, served_by
from stoker_core.errors import StokerError
from stoker_core.launch import device_of, each_device
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.operation import AUTOPILOT, LEAD, Rebalance, Scale
from stoker_fleet.planning.scaling import choose_to_add, choose_to_retire
from stoker_fleet.preview import Preview
from stoker_fleet.previews.direct import advised_command, describe_pools, empty_pool_warning
from stoker_fleet.state import NodeStatus, Pin, State, WorkerStatus

MAX_CPU_WORKERS = 64  # of a node


def propose_rebalance(crew: Crew, change: Rebalance, roles: dict[str, Role]) -> Proposal:
    fate = "finish in place or move; weights and cache are kept"
    if is_external(crew.config, change.model):
        check_roles(crew, change.model, roles)
        fate = "finish first; then each server switches its role, or is relaunched"
    workers = [worker for worker in crew.workers(change.model) if worker.state is State.READY]
    moving = [worker for worker in workers if worker.id in roles]
    before, after = pool_sizes([w.role for w in workers]), pool_sizes([roles.get(w.id, w.role) for w in workers])
    plan = Reshuffle([RoleMove(worker.id, worker.node, worker.role, roles[worker.id]) for worker in moving])
    effects = [
        f"Pools: {describe_pools(before)} → {describe_pools(after)}",
        *(
            f"{text}: the cheapest to move, now {', '.join(m.worker for m in plan.moves if m.text == text)}"
            for text in dict.fromkeys(m.text for m in plan.moves)
        ),
        f"Their running requests ({running(moving)}) {fate}",
    ]
    summary = (
        f"Rebalance {change.model} to {describe_pools(after)}"
        if moving
        else f"{change.model} already has {describe_pools(after)}"
    )
    words = advised_command(change, len(crew.config.models) > 1)
    return Proposal(Preview(summary, effects if moving else [], empty_pool_warning(after), words), plan, [change.model])


def propose_scale(crew: Crew, change: Scale, actor: str, booked: list[Seat], drafted: Drafted = UNDRAFTED) -> Proposal:
    """`booked` are the seats of other operations, which no node may know of yet."""
    workers = crew.workers(change.model)
    roles, name_to_type = [worker.role for worker in workers], None
    before = pool_sizes(roles)
    plan: Growth | Shrinkage
    if change.workers > len(workers):
        plan = Growth(change.model, served_by(crew, change.model), _seats(crew, change, workers, actor, booked))
        after = pool_sizes(roles + [seat.role for seat in plan.seats])
        effects = [f"{seat.worker} will {seat.text}" for seat in plan.seats] + draft_effects(drafted.new)
        if (seconds := load_s(workers, plan.wanted.weight_bytes, drafted)) is not None:
            effects.append(f"Predicted load time: {seconds:.0f} s, once its node has the files")
    else:
        going = _choose_to_retire(change, workers, actor, crew.silent_nodes())
        staying = [worker for worker in workers if worker not in going]
        plan, after = (
            Shrinkage(change.model, {w.id: w.node for w in going}),
            pool_sizes([worker.role for worker in staying]),
        )
        effects = [
            f"Retiring: the cheapest to lose, now {', '.join(worker.id for worker in going)}",
            f"Their running requests ({running(going)}) move with their KV, or finish first",
        ]
        if idle := [worker.id for worker in staying if worker.state is not State.READY]:
            effects.append(f"Of those that stay, these take no requests: {', '.join(idle)}")
        if going and not any(worker.state is State.READY for worker in staying):
            name_to_type = change.model
    words = advised_command(change, len(crew.config.models) > 1)
    if change.workers == len(workers):
        preview = Preview(f"{change.model} already has {counted(len(workers), 'worker')}", [], None, words)
    else:
        warning = f"No worker will be left to serve {change.model}" if name_to_type else empty_pool_warning(after)
        summary = f"Scale {change.model} from {len(workers)} to {counted(change.workers, 'worker')}"
        pools = f"Pools: {describe_pools(before)} → {describe_pools(after)}"
        preview = Preview(summary, [pools, *effects], warning, words, name_to_type)
    return Proposal(preview, plan, [change.model])


def _seats(crew: Crew, change: Scale, workers: list[WorkerStatus], actor: str, booked: list[Seat]) -> list[Seat]:
    wanted, view = change.workers - len(workers), crew.view()
    nodes = [node.status for node in view.nodes if node.status and not node.stale and not node.status.cordoned]
    if actor == LEAD:  # it replaces a halted worker, whose host may be about to restart
        nodes = [node for node in nodes if not any(worker.halted for worker in node.workers)]
    has_gpus = any(status.host.gpus for status in crew.statuses())
    ranks = _ranks_of_new_worker(crew, change)
    on_gpus = has_gpus or actor == AUTOPILOT
    places = list(_spare_gpus(nodes, crew.statuses(), booked, ranks) if on_gpus else _cpu_places(nodes))
    if len(places) < wanted:
        room = counted(len(places), "spare GPU") if has_gpus and ranks == 1 else f"room for {len(places)}"
        each = f" of {ranks} GPUs on one node" if has_gpus and ranks > 1 else ""
        raise StokerError(f"that takes {counted(wanted, 'more worker')}{each}, and the fleet has {room}")

    present = {worker.id for worker in view.workers} | {seat.worker for seat in booked}
    retired = {node.id: [w.id for w in node.workers if w.id not in present] for node in crew.config.nodes}
    taken = present | {name for node in crew.config.nodes for name in (node.id, *(w.id for w in node.workers))}
    fresh_ids = (name for number in count() if (name := f"worker-{number}") not in taken)
    zones, seats = {node.id: node.zone for node in nodes}, []
    for place, role in choose_to_add(workers, [zones[node_id] for node_id, _ in places], wanted, change.role):
        node_id, device = places[place]
        seats.append(Seat(retired[node_id].pop(0) if retired[node_id] else next(fresh_ids), node_id, role, device))
    return seats


def _ranks_of_new_worker(crew: Crew, change: Scale) -> int:
    configured = [worker for node in crew.config.nodes for worker in node.workers if worker.model == change.model]
    alike = max(configured, key=lambda worker: worker.role == change.role, default=None)
    return alike.layout.ranks if alike else 1


def _spare_gpus(
    nodes: list[NodeStatus], every_node: list[NodeStatus], booked: list[Seat], ranks: int
) -> Iterator[tuple[str, str]]:
    """Agents that share a host all see its GPUs."""
    claims = [(node, worker.device) for node in every_node for worker in node.workers]
    claims += [(node, seat.device) for node in every_node for seat in booked if seat.node == node.id]
    taken = {(node.host.hostname, device) for node, devices in claims for device in each_device(devices)}
    for node in nodes:
        free = [device for device in node.spare_devices if (node.host.hostname, device) not in taken]
        for first in range(0, len(free) - ranks + 1, ranks):
            taken |= {(node.host.hostname, device) for device in free[first : first + ranks]}
            yield node.id, device_of(free[first : first + ranks])


def _cpu_places(nodes: list[NodeStatus]) -> Iterator[tuple[str, str]]:
    sizes = {node.id: len(node.workers) for node in nodes}
    while sizes and sizes[emptiest := min(sizes, key=sizes.__getitem__)] < MAX_CPU_WORKERS:
        sizes[emptiest] += 1
        yield emptiest, "cpu"


def _choose_to_retire(
    change: Scale, workers: list[WorkerStatus], actor: str, silent_nodes: set[str]
) -> list[WorkerStatus]:
    free = [worker for worker in workers if worker.pin is not Pin.PINNED and change.role in (None, worker.role)]
    free = [worker for worker in free if worker.node not in silent_nodes]
    if actor == AUTOPILOT:
        free = [worker for worker in free if worker.added_by == AUTOPILOT and worker.pin is None]
    if (surplus := len(workers) - change.workers) > len(free):
        kind = f"{change.role} worker" if change.role else "worker"
        available = f"{change.model} has {len(free)} that can be reached and that no pin holds"
        raise StokerError(f"that retires {counted(surplus, kind)}, and {available}")
    return choose_to_retire(workers, free, surplus)
