"""How much of a device's memory a rank takes, when others start and run beside it."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from stoker_core.errors import StokerError
from stoker_core.parallel.overhead import driver_bytes, driver_growth_bytes
from stoker_engine.hardware import Hardware

_RESIDENT = "resident"
_PREDECESSOR_S = 15.0


@contextmanager
def share_of_memory(
    hardware: Hardware, peer_dir: str | None, overhead: Mapping[str, int], early_bytes: int
) -> Iterator[int]:
    """Gives the bytes that the rank's whole plan must fit in. Allocate the weights and the pool inside the block."""
    device = hardware.device
    with tempfile.TemporaryDirectory() as private_dir:
        ledger = Path(peer_dir or private_dir) / str(device).replace(":", "-")
        if device.type == "cpu":
            with memory_share(ledger, hardware.sharers, hardware.free_bytes, None) as share_bytes:
                yield share_bytes + early_bytes  # which the weights have taken already
            return
        with memory_share(ledger, hardware.sharers, hardware.free_bytes, hardware.used_bytes) as share_bytes:
            # The plan counts the context and NCCL's buffers, which are no longer free.
            whole_bytes = share_bytes + min(driver_bytes(overhead), hardware.total_bytes() - hardware.free_bytes())
            _limit_allocator(hardware, whole_bytes - driver_bytes(overhead) - driver_growth_bytes(overhead))
            try:
                yield whole_bytes
            except torch.OutOfMemoryError as error:
                raise StokerError(f"the model does not fit in {share_bytes / 2**30:.1f} GiB of {device}") from error


def _limit_allocator(hardware: Hardware, more_bytes: int) -> None:
    """torch keeps freed blocks until it runs out itself, by when a peer or the driver would have run out first."""
    fraction = (hardware.used_bytes() + more_bytes) / hardware.total_bytes()
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, fraction)), hardware.device)


def wait_for_predecessor(hardware: Hardware) -> None:
    """An agent sees off its own host's ranks before new ones load, but cannot see those of other hosts."""
    deadline_s = time.monotonic() + _PREDECESSOR_S
    while hardware.free_bytes() < 0.9 * hardware.total_bytes() / hardware.sharers and time.monotonic() < deadline_s:
        time.sleep(0.1)


@contextmanager
def memory_share(
    ledger: Path, sharers: int, free_bytes: Callable[[], int], own_bytes: Callable[[], int] | None
) -> Iterator[int]:
    """Give this worker's share of a device; allocate it inside the block.

    Workers start together and restart alone, so free memory by itself would give each a different answer. They take
    turns, and each notes what it took. Adding back what live peers hold gives all of them the same total.
    Host memory is taken page by page, so with no `own_bytes` a worker's resident size stands in for its note.
    """
    ledger.mkdir(parents=True, exist_ok=True)
    with (ledger / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        free = free_bytes()
        peers_bytes = sum(_live_claim_bytes(claim) for claim in ledger.glob("*.claim"))
        yield min(free, (free + peers_bytes) // sharers)
        (ledger / f"{os.getpid()}.claim").write_text(
            f"{psutil.Process().create_time()} {own_bytes() if own_bytes else _RESIDENT}"
        )


def _live_claim_bytes(claim: Path) -> int:
    with suppress(psutil.Error, ValueError):
        started_at, size_bytes = claim.read_text().split()
        holder = psutil.Process(int(claim.stem))
        if abs(holder.create_time() - float(started_at)) < 2 and holder.status() != psutil.STATUS_ZOMBIE:
            return holder.memory_info().rss if size_bytes == _RESIDENT else int(size_bytes)
    claim.unlink()
    return 0
