"""Lets gateways count each other's use of limited keys. It travels in their agents' statuses, so it needs no lead."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from stoker_fleet.leadership import Spending
from stoker_fleet.state import NodeStatus

SHARE_EVERY_S = 0.5
MAX_SHARED_KEYS = 200  # in one `Spending`; those that waited longest go first
_KEPT_SPENDINGS = 8  # so a gateway that hears nothing for 4 s may miss some


class Sharing:
    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._untold: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by key id, and then by unit
        self._serial = 0
        self._told: deque[Spending] = deque(maxlen=_KEPT_SPENDINGS)
        self._heard: dict[str, tuple[float | None, int]] = {}  # by node: its gateway's start, and the last serial

    @property
    def spendings(self) -> list[Spending]:
        return [spending for spending in self._told if spending.amounts]

    def spend(self, key_id: str, unit: str, amount: int) -> None:
        if amount:
            self._untold[key_id][unit] += amount

    def exchange(self, statuses: Iterable[NodeStatus], charge: Callable[[str, str, int], None]) -> None:
        """Seals what was spent here, and charges what is new from elsewhere."""
        self._serial += 1
        keys = list(self._untold)[:MAX_SHARED_KEYS]
        self._told.append(Spending(self._serial, {key: dict(self._untold.pop(key)) for key in keys}))
        for status in statuses:
            if status.id == self._node_id or not (gateway := status.gateway) or not gateway.report:
                continue
            for spending in gateway.report.spendings:
                started_at, serial = self._heard.get(status.id, (None, 0))
                if gateway.started_at != started_at or spending.serial > serial:
                    self._heard[status.id] = (gateway.started_at, spending.serial)
                    for key_id, amounts in spending.amounts.items():
                        for unit, amount in amounts.items():
                            charge(key_id, unit, amount)
