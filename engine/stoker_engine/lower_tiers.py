"""The tiers under a real worker's device."""

import torch

from stoker_core.host import available_memory_bytes
from stoker_core.launch import WorkerSpec
from stoker_core.memory_plan import default_host_tier_bytes
from stoker_core.tiers.hierarchy import LowerTiers
from stoker_core.tiers.host import HostTier
from stoker_core.tiers.tier import Tier
from stoker_engine.cluster.tier import ClusterTier
from stoker_engine.disk.tier import DiskTier
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.host_memory import ThreadedMemory
from stoker_engine.startup import Engine


def lower_tiers(spec: WorkerSpec, engine: Engine, executor: ThreadedExecutor) -> LowerTiers:
    block_bytes, memory = engine.kv_format.block_bytes, ThreadedMemory(engine.hardware.device, executor)
    host_workers = max(1, max(spec.peer_count, torch.cuda.device_count()) // spec.local_ranks)
    pool_bytes = engine.kv_format.pool_bytes(engine.kv_blocks)
    host_bytes = default_host_tier_bytes(pool_bytes, available_memory_bytes(), host_workers)
    tiers: list[Tier] = [HostTier(memory, block_bytes, host_bytes)]
    if spec.kv_disk_dirs:
        tiers.append(DiskTier(spec.kv_disk_dirs, spec.id, block_bytes, spec.kv_budget))
    if spec.kv_cluster_master:
        tiers.append(ClusterTier(spec.kv_cluster_master, spec.host, block_bytes, spec.wire))
    return LowerTiers(tiers, memory)
