"""A simulated worker's cache tiers: the real host tier's logic, with a sleep for each read."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from stoker_agent.simulation import costs
from stoker_core.cache_report import KvReport, TierBudget, TierName, TierReport
from stoker_core.tiers.hierarchy import LoopMemory, LowerTiers
from stoker_core.tiers.host import HostTier
from stoker_core.tiers.tier import Pieces

_DEFAULT_HOST_POOLS = 2


class SimulatedTier(HostTier):
    """Its disk is memory too, so it is cold after a restart."""

    def __init__(self, name: TierName, block_bytes: int, byte_scale: int, default_bytes: int, slowdown: float) -> None:
        """A block stands for `byte_scale` times its bytes, and budgets count those."""
        super().__init__(LoopMemory(), block_bytes, default_bytes, name)
        self._byte_scale = byte_scale
        self._byte_s = slowdown * byte_scale / costs.TIER_BYTES_PER_S[name]

    @asynccontextmanager
    async def read(self, names: Sequence[bytes]) -> AsyncIterator[Pieces]:
        async with super().read(names) as pieces:
            await asyncio.sleep(sum(map(len, pieces)) * self._byte_s)
            yield pieces

    async def trim(self, keep_bytes: int) -> None:
        await super().trim(keep_bytes)
        self.bypassed = False

    def report(self) -> TierReport:
        report = super().report()
        if self.bypassed:
            report.full, report.volume_free_bytes, report.warning = True, 0, "the disk is full (simulated)"
        return report

    def set_budget(self, budget: TierBudget) -> None:
        size_bytes = budget.disk_bytes if self.name is TierName.DISK else budget.host_bytes
        super().set_budget(TierBudget(None if size_bytes is None else size_bytes // self._byte_scale))


def simulated_tiers(block_bytes: int, byte_scale: int, pool_blocks: int, slowdown: float) -> LowerTiers:
    defaults = {TierName.HOST: _DEFAULT_HOST_POOLS * pool_blocks * block_bytes, TierName.DISK: 0}
    return LowerTiers([SimulatedTier(name, block_bytes, byte_scale, size, slowdown) for name, size in defaults.items()])


def scale_bytes(kv: KvReport, byte_scale: int) -> None:
    for figures in (kv, kv.peers, *(kv.tiers[name] for name in TierName)):
        for field in figures.__struct_fields__:
            if field.endswith("_bytes") and getattr(figures, field) is not None:
                setattr(figures, field, getattr(figures, field) * byte_scale)
