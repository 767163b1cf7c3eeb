"""The last minute's hand-offs as a grid of senders by receivers, and which of them are slow."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from statistics import median_low

from stoker_console.ui.figures.requests import receiver_is_slower, typical_s
from stoker_fleet.tracing import ANY, TransferPath

Cell = tuple[str, str]  # a sender and a receiver; either may be `ANY`

# Each needs both: so many times the usual, and so many seconds. Under those, nobody waits.
_SLOW, _VERY_SLOW = (3, 0.025), (10, 0.1)
_FAILING_SHARE = 0.1
_PULLS_TO_JUDGE = 3  # of one path alone
_RECEIVER_DOUBT = 0.8  # a lone sender's fault shows as much in each receiver's figure


class Heat(IntEnum):
    USUAL = 0
    SLOW = 1
    VERY_SLOW = 2
    FAILING = 3


class Grid:
    """Bad rows and columns come first, so that they show however many there are."""

    def __init__(self, paths: Sequence[TransferPath], groups: Mapping[str, str] | None = None) -> None:
        """With `groups`, workers count as the group (their node) that it gives them."""
        self.by_node = groups is not None
        self._parts: dict[Cell, list[TransferPath]] = defaultdict(list)
        self._totals: dict[Cell, TransferPath] = {}
        names = groups or {}
        for path in paths:
            sender, receiver = names.get(path.sender, path.sender), names.get(path.receiver, path.receiver)
            for cell in ((sender, receiver), (sender, ANY), (ANY, receiver), (ANY, ANY)):
                self._parts[cell].append(path)
        rows = [cell for cell in self._parts if cell[0] != ANY == cell[1]]
        columns = [cell for cell in self._parts if cell[0] == ANY != cell[1]]
        margins = [total for cell in rows + columns if (total := self.at(cell))]
        # The lower quartile: one bad sender of two also drags up every receiver's figure.
        medians_s = sorted(_median_s(total) for total in margins)
        self.usual_s = medians_s[(len(medians_s) - 1) // 4] if margins else 0.0
        self._usual_bytes = median_low(total.moved_bytes / total.count for total in margins) if margins else 0.0
        self.senders = [sender for sender, _ in sorted(rows, key=self._rank)]
        self.receivers = [receiver for _, receiver in sorted(columns, key=self._rank)]
        bad = [cell for cell in rows + columns if self.heat(cell)]
        if not bad:  # one path may be bad while both its ends are well
            tried = (cell for cell, parts in self._parts.items() if sum(p.count for p in parts) >= _PULLS_TO_JUDGE)
            bad = [cell for cell in tried if ANY not in cell and self.heat(cell)]
        self.worst = max(bad, key=self._badness_s, default=None)

    def at(self, cell: Cell) -> TransferPath | None:
        if cell not in self._totals and cell in self._parts:
            self._totals[cell] = TransferPath.merged(*cell, self._parts[cell])
        return self._totals.get(cell)

    @cached_property
    def slowest_pairs(self) -> list[TransferPath]:
        pairs = (total for cell in self._parts if ANY not in cell and (total := self.at(cell)))
        return sorted(pairs, key=typical_s, reverse=True)

    def heat(self, cell: Cell) -> Heat:
        if (total := self.at(cell)) is None:
            return Heat.USUAL
        if total.failed >= _FAILING_SHARE * total.count:
            return Heat.FAILING
        for heat, (times, least_s) in ((Heat.VERY_SLOW, _VERY_SLOW), (Heat.SLOW, _SLOW)):
            if self.slowness(total) >= times and _median_s(total) >= least_s:
                return heat
        return Heat.USUAL

    def slowness(self, total: TransferPath) -> float:
        """Against the usual, allowing for larger pulls: a long prompt is no fault of the path's."""
        larger = max(1.0, total.moved_bytes / total.count / self._usual_bytes) if self._usual_bytes else 1.0
        return _median_s(total) / (self.usual_s * larger) if self.usual_s else 1.0

    def end_at_fault(self, cell: Cell) -> str | None:
        """None for the total of all."""
        sender, receiver = cell
        if ANY in cell:
            return next((end for end in cell if end != ANY), None)
        sent, received = self.at((sender, ANY)), self.at((ANY, receiver))
        return receiver if sent and received and receiver_is_slower(sent, received) else sender

    def _badness_s(self, cell: Cell) -> float:
        total = self.at(cell)
        assert total
        return typical_s(total) * (_RECEIVER_DOUBT if cell[0] == ANY else 1)

    def _rank(self, cell: Cell) -> tuple[int, list[str]]:
        return -self.heat(cell), [part.zfill(12) for part in re.split(r"(\d+)", "".join(cell))]


def _median_s(total: TransferPath) -> float:
    return total.seconds.percentile_s(50) or 0.0
