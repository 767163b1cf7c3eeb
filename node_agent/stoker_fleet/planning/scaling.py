"""Which workers a scaling retires, and where and in which roles it adds others."""

from collections import Counter
from collections.abc import Sequence

from stoker_core.protocol import Role
from stoker_fleet.planning.spreading import Group, group_of, is_lonely
from stoker_fleet.state import State, WorkerStatus


class _Pairing:
    """The pools of each zone, as workers come and go."""

    def __init__(self, workers: Sequence[WorkerStatus], groups: set[Group]) -> None:
        self._pools = {group: Counter(w.role for w in workers if group_of(w) == group) for group in groups}

    def harm(self, group: Group, role: Role, change: int) -> int:
        """1 if it leaves a pool there with no partner, and -1 if it ends that."""
        if len(self._pools) < 2:
            return 0
        after = self._pools[group].copy()
        after[role] += change
        return is_lonely(after) - is_lonely(self._pools[group])

    def note(self, group: Group, role: Role, change: int) -> None:
        self._pools[group][role] += change


def choose_to_retire(workers: Sequence[WorkerStatus], free: Sequence[WorkerStatus], count: int) -> list[WorkerStatus]:
    """Of `free`, those that serve nothing go first.

    Then each zone keeps both pools, and the pools their proportions, each losing its added or idlest.
    """
    before = Counter(worker.role for worker in workers)
    pairing = _Pairing([worker for worker in workers if worker.state is State.READY], set(map(group_of, workers)))
    sizes, left, going = before.copy(), list(free), []

    def worth(worker: WorkerStatus) -> tuple[object, ...]:
        serves, size, report = worker.state is State.READY, sizes[worker.role], worker.report
        harm = pairing.harm(group_of(worker), worker.role, -1) if serves else 0
        pool_share = (size - 0.5) / before[worker.role]
        return serves, size == 1, harm, -pool_share, worker.added_by is None, report.running if report else 0

    for _ in range(count):
        going.append(cheapest := min(reversed(left), key=worth))
        left.remove(cheapest)
        sizes[cheapest.role] -= 1
        if cheapest.state is State.READY:
            pairing.note(group_of(cheapest), cheapest.role, -1)
    return going


def choose_to_add(
    workers: Sequence[WorkerStatus], zones: Sequence[str], count: int, role: Role | None
) -> list[tuple[int, Role]]:
    """`zones` are those of the free places, best first. Gives each new worker's place in that list, and its role."""
    before = Counter(worker.role for worker in workers)
    pairing = _Pairing(workers, {*map(group_of, workers), *((zone, "") for zone in zones)})
    roles = [role] if role else list(before) or [Role.MIXED]
    sizes, left, chosen = before.copy(), dict(enumerate(zones)), []

    def cost(choice: tuple[int, Role]) -> tuple[int, float, int]:
        place, new_role = choice
        return pairing.harm((zones[place], ""), new_role, 1), (sizes[new_role] + 0.5) / (before[new_role] or 1), place

    for _ in range(count):
        best_places = {zone: place for place, zone in reversed(left.items())}
        place, new_role = min(((place, each) for place in best_places.values() for each in roles), key=cost)
        chosen.append((place, new_role))
        sizes[new_role] += 1
        pairing.note((left.pop(place), ""), new_role, 1)
    return chosen
