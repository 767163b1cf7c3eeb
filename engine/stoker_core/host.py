"""What this process may use of its host: cores and memory, inside a container too, and its home."""

import ctypes
import math
import mmap
import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_WANTED_OPEN_FILES = 65_536


def usable_cores() -> int:
    """Physical cores: a second thread on one adds nothing to a matrix product."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    with suppress(OSError, ValueError):  # no limit reads "max"
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, total_memory_bytes())


def total_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def huge_page_memory(size_bytes: int) -> mmap.mmap:
    """Untouched, and so not yet resident. It has small pages where the kernel gives no others."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def return_freed_memory() -> None:
    """Gives the kernel the holes in the C heap, which glibc keeps resident. Other C libraries have no such call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def allow_open_files() -> None:
    """The usual limit of 1,024 would end a server's connections at about a thousand."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def even_share(total: int, parts: int, index: int) -> int:
    """Part `index` of `total` divided as evenly as whole numbers allow."""
    return total // parts + (index < total % parts)


def expand_home(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it leaves `~nobody` as it is, to fail later as the missing path that it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
