"""Which rank a stalled worker is waiting for."""

from collections.abc import Collection, Sequence

from stoker_core.parallel.layout import Layout
from stoker_engine.ranks.messages import Pulse


def culprit(layout: Layout, pulses: Sequence[Pulse], silent: Collection[int], steps_given: Sequence[int]) -> str | None:
    """`steps_given` has a count for each stage."""
    unfinished = [rank for rank, pulse in enumerate(pulses) if pulse.steps < steps_given[rank // layout.tp]]
    if silent:
        return f"rank {min(silent)} is behind: its process is frozen or cut off, and sends no heartbeat"
    if standing := [rank for rank in unfinished if not pulses[rank].waiting]:
        # On GPUs, the others of its stage launch on past it, and stand too once their queues of kernels are full.
        rank = min(standing, key=lambda rank: (rank // layout.tp, pulses[rank].layers))
        return f"rank {rank} is behind: it stands in the middle of a step, and the others wait for it"
    for first in range(0, layout.ranks, layout.tp):
        # Each layer ends in a collective, so only a rank that has left one out can be further than its stage.
        reached = [(pulse.layers, pulse.steps) for pulse in pulses[first : first + layout.tp]]
        if reached.count(furthest := max(reached)) == 1 < layout.tp:
            rank = first + reached.index(furthest)
            return f"rank {rank} is out of step: it has passed a collective that the rest of its stage waits in"
        if min(reached) < furthest:
            return (
                f"rank {first + reached.index(min(reached))} is behind: it waits in a collective that others have left"
            )
    if not unfinished:
        return None
    first = unfinished[0] - unfinished[0] % layout.tp
    ranks = f"rank {first}" if layout.tp == 1 else f"ranks {first} to {first + layout.tp - 1}"
    return f"stage {first // layout.tp} ({ranks}) is behind: it waits on its devices or their links"
