"""Which workers take which role in a split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.planning.hardware import Hardware
from stoker_fleet.planning.spreading import spread
from stoker_fleet.state import Pin, State, WorkerStatus

_UNLIKE = 1.2  # a smaller difference between two kinds of hardware may be the fit's noise, and is not worth a move


def dividable(workers: Sequence[WorkerStatus], model: str) -> list[WorkerStatus]:
    return [
        worker for worker in workers if worker.model == model and worker.state is State.READY and not worker.retiring
    ]


def is_held(worker: WorkerStatus, *, by_autopilot: bool) -> bool:
    return worker.pin is Pin.PINNED or (by_autopilot and worker.pin is Pin.MOVED)


def least_sizes(workers: Sequence[WorkerStatus], *, by_autopilot: bool) -> Counter[Role]:
    """How small pins let each pool become."""
    kept = {worker.role for worker in workers if by_autopilot and worker.pin is Pin.MOVED}
    return Counter(w.role for w in workers if w.role in kept or is_held(w, by_autopilot=by_autopilot))


def assign(
    workers: Sequence[WorkerStatus], hardware: Mapping[str, Hardware], prefill: int, decode: int, *, by_autopilot: bool
) -> dict[str, Role]:
    """Every worker's role. Hardware gets the role it suits; within that, the fewest and cheapest workers move.

    Above both, each zone gets its share of each pool.
    """
    if prefill + decode > len(workers):
        raise StokerError(
            f"{prefill} prefill + {decode} decode needs {prefill + decode} workers, but {len(workers)} "
            f"{'is' if len(workers) == 1 else 'are'} ready"
        )
    sizes = Counter({Role.PREFILL: prefill, Role.MIXED: len(workers) - prefill - decode, Role.DECODE: decode})
    for role, least in least_sizes(workers, by_autopilot=by_autopilot).items():
        if sizes[role] < least:
            held = ", ".join(w.id for w in workers if w.role is role and is_held(w, by_autopilot=by_autopilot))
            raise StokerError(f"the {role} pool cannot shrink to {sizes[role]} until `stoker unpin` frees {held}")
    roles = {worker.id: worker.role for worker in workers if is_held(worker, by_autopilot=by_autopilot)}
    vacancies = (sizes - Counter(roles.values())).elements()  # prefill first and decode last, as the tiers are
    tiers = _tiers([worker for worker in workers if worker.id not in roles], hardware)
    for tier in tiers:
        roles |= _fill(tier, Counter(islice(vacancies, len(tier))))
    places = {worker.id: place for place, tier in enumerate(tiers) for worker in tier}

    def unfitness(worker: WorkerStatus, role: Role) -> tuple[int, bool, tuple[int, int, str]]:
        place = {Role.PREFILL: places[worker.id], Role.DECODE: -places[worker.id]}.get(role, 0)
        return place, worker.role is not role, _cost_to_move(worker)

    return spread(workers, roles, places, unfitness)


def _tiers(workers: list[WorkerStatus], hardware: Mapping[str, Hardware]) -> list[list[WorkerStatus]]:
    """Groups of like workers, from those that suit prefill best."""
    if not all(worker.id in hardware for worker in workers):
        return [workers]
    advantages = {kind: kind.prefill_advantage for kind in set(hardware.values())}
    tiers: list[list[WorkerStatus]] = []
    for worker in sorted(workers, key=lambda worker: -advantages[hardware[worker.id]]):
        if not tiers or advantages[hardware[tiers[-1][0].id]] > _UNLIKE * advantages[hardware[worker.id]]:
            tiers.append([])
        tiers[-1].append(worker)
    return tiers


def _fill(workers: list[WorkerStatus], vacancies: Counter[Role]) -> dict[str, Role]:
    roles, moving = {}, []
    for worker in sorted(workers, key=_cost_to_move, reverse=True):
        if vacancies[worker.role]:
            vacancies[worker.role] -= 1
            roles[worker.id] = worker.role
        else:
            moving.append(worker)
    # Only a new prefill worker sends its streams away, so the cheapest go there.
    return roles | {worker.id: role for worker, role in zip(reversed(moving), vacancies.elements(), strict=True)}


def _cost_to_move(worker: WorkerStatus) -> tuple[int, int, str]:
    report = worker.report
    return (report.kv.held_blocks, report.running + report.queued, worker.id) if report else (0, 0, worker.id)
