"""The room and the speed of the volumes that hold models, history and the disk tier."""

import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from stoker_agent.cache.capacity import shortage
from stoker_agent.placement import disk_directories, state_root
from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.formatting import byte_rate, size
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.fleet_file.files import default_state_dir

_CHUNK_BYTES = 8 * 2**20
_TRIAL_BYTES = 256 * 2**20
_TRIAL_S = 2.0  # of writing, at most
_LEAST_FREE_BYTES = 2**30
_SLOWEST_READ_BYTES_PER_S = 400e6  # below a SATA SSD


def check_disks(fleet: FleetConfig | None, nodes: list[NodeEntry], timed: bool) -> Iterator[Finding]:
    folders = [state_root(fleet) if fleet else default_state_dir()]
    if fleet:
        folders += [folder for node in nodes if node.kv_disk for folder in disk_directories(fleet, node)]
        if nodes and (problem := shortage(fleet, nodes[0])):
            yield Finding("disk", Verdict.FAILED, problem, "make the tiers smaller in the fleet file, or free room")
    volumes: dict[int, Path] = {}
    for folder in folders:
        existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        if existing.is_dir() and os.access(existing, os.W_OK):
            volumes.setdefault(existing.stat().st_dev, existing)
        else:
            fix = "make it a folder that the agent's user owns, or name another in the fleet file"
            yield Finding("disk", Verdict.FAILED, f"{existing} is not a folder that can be written to", fix)
    for folder in volumes.values():
        yield _volume(folder, timed)


def _volume(folder: Path, timed: bool) -> Finding:
    free_bytes = shutil.disk_usage(folder).free
    room = f"{folder}: {size(free_bytes)} free"
    if free_bytes < _LEAST_FREE_BYTES:
        return Finding("disk", Verdict.FAILED, room, "free some: `stoker models` lists stored versions to remove")
    if not timed:
        return Finding("disk", Verdict.OK, room)
    written_per_s, read_per_s = _bytes_per_s(folder)
    detail = f"{room}, writes {byte_rate(written_per_s)}, reads {byte_rate(read_per_s)}"
    if read_per_s is not None and read_per_s < _SLOWEST_READ_BYTES_PER_S:
        fix = "put state_dir and kv_disk_dirs on a local NVMe drive: reloads and disk hits go at this rate"
        return Finding("disk", Verdict.WARNING, detail, fix)
    return Finding("disk", Verdict.OK, detail)


def _bytes_per_s(folder: Path) -> tuple[float, float | None]:
    """Of writing and of reading; the latter is unknown where the page cache cannot be emptied."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file, mmap.mmap(-1, _CHUNK_BYTES) as chunk:
        chunk.write(os.urandom(_CHUNK_BYTES))  # some drives compress
        total_bytes, began_s = 0, time.perf_counter()
        while total_bytes < _TRIAL_BYTES and time.perf_counter() - began_s < _TRIAL_S:
            total_bytes += file.write(chunk)
            os.fsync(file.fileno())
        written_per_s = total_bytes / (time.perf_counter() - began_s)
        if not hasattr(os, "posix_fadvise"):
            return written_per_s, None
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        began_s = time.perf_counter()
        while file.readinto(chunk):
            pass
        return written_per_s, total_bytes / (time.perf_counter() - began_s)
