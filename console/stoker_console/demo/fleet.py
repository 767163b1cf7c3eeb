"""The demo's fleet. It is small on purpose, so that a few clients fill its batch and its caches on any machine."""

from pathlib import Path

from stoker_console.local.layout import DEFAULT_MODEL, CacheOptions, LocalOptions
from stoker_core.protocol import Role
from stoker_fleet.config import ByteCount
from stoker_fleet.view import Targets

ROLES = (Role.PREFILL, Role.PREFILL, Role.DECODE)
# What runs short is places in a batch, not processor time, so a second decode worker helps however few the cores are.
BATCH_STREAMS = 8
TARGETS = Targets(ttft_ms=2000)
MAX_WAIT_S = 120.0  # on a slow machine, the story is still of a queue and not of refusals
_MIB = 2**20
CACHE = CacheOptions(device=ByteCount(128 * _MIB), host=ByteCount(136 * _MIB), disk=ByteCount(512 * _MIB))


def demo_options(port: int | None, state_dir: Path) -> LocalOptions:
    return LocalOptions(
        source=DEFAULT_MODEL,
        name=DEFAULT_MODEL,
        roles=list(ROLES),
        state_dir=state_dir,
        port=port,
        cache=CACHE,
        step_tokens=BATCH_STREAMS,  # which also bounds the batch
        max_wait_s=MAX_WAIT_S,
        targets=TARGETS,
        device="cpu",
        threads=1,
    )
