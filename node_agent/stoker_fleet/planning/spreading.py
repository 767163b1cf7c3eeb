"""Gives each zone its share of each pool, so that a hand-off need not leave it.

The workers that one tenant has reserved in a zone count as a zone of their own, since they are no partners to the rest.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import combinations, product
from typing import Any

from stoker_core.protocol import Role
from stoker_fleet.state import WorkerStatus

Group = tuple[str, str]
_Swap = tuple[Group, Role, Group, Role]  # each group gives up that role, and takes the other's


def pairable_groups(workers: Sequence[WorkerStatus]) -> int:
    """How many could have both pools."""
    return sum(size > 1 for size in Counter(map(group_of, workers)).values())


def spread(
    workers: Sequence[WorkerStatus],
    roles: Mapping[str, Role],
    movable: Container[str],
    unfitness: Callable[[WorkerStatus, Role], Any],
) -> dict[str, Role]:
    """Swaps roles between groups for as long as that helps. The pools keep their sizes."""
    roles = dict(roles)
    if len(set(map(group_of, workers))) < 2:
        return roles
    totals = Counter(roles.values())
    counts: dict[Group, Counter[Role]] = {group_of(worker): Counter() for worker in workers}
    free: dict[tuple[Group, Role], list[WorkerStatus]] = {key: [] for key in product(counts, Role)}
    for worker in workers:
        counts[group_of(worker)][roles[worker.id]] += 1
        if worker.id in movable:
            free[group_of(worker), roles[worker.id]].append(worker)

    def change(group: Group, old: Role, new: Role) -> int:
        return _badness(counts[group] - Counter([old]) + Counter([new]), totals) - _badness(counts[group], totals)

    def move(group: Group, old: Role, new: Role) -> None:
        worker = min(free[group, old], key=lambda each: unfitness(each, new))
        free[group, old].remove(worker)
        free[group, new].append(worker)
        counts[group].update({old: -1, new: 1})
        roles[worker.id] = new

    def best_two(old: Role, new: Role) -> list[tuple[int, Group]]:
        return heapq.nsmallest(2, ((change(group, old, new), group) for group in counts if free[group, old]))

    while True:  # each swap lowers a sum of whole numbers
        swaps: list[tuple[int, _Swap]] = [
            (here + there, (first, one, second, other))
            for one, other in combinations(totals, 2)
            for (here, first), (there, second) in product(best_two(one, other), best_two(other, one))
            if first != second and here + there < 0
        ]
        if not swaps:
            return roles
        first, one, second, other = min(swaps)[1]
        move(first, one, other)
        move(second, other, one)


def group_of(worker: WorkerStatus) -> Group:
    return worker.zone, worker.reserved_for


def is_lonely(counts: Counter[Role]) -> bool:
    """Whether a group has a pool with no partner."""
    return not counts[Role.MIXED] and bool(counts[Role.PREFILL]) != bool(counts[Role.DECODE])


def _badness(counts: Counter[Role], totals: Counter[Role]) -> int:
    """A pool with no partner outweighs any unevenness."""
    size, fleet_size = counts.total(), totals.total()
    uneven = sum(abs(counts[role] * fleet_size - total * size) for role, total in totals.items())
    return is_lonely(counts) * 8 * fleet_size + uneven
