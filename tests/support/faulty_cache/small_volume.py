"""Makes a directory act as a volume of a given size, at the system calls, so that deleting files really frees room."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

PAGE_BYTES = 4096


def _pages(size_bytes):
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


def used_bytes(root):
    total = 0
    for parent, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):
                total += _pages(Path(parent, name).stat().st_size)
    return total


def limit(root, size_bytes, patch=setattr):
    """`size_bytes` is called each time, so a test can change it. The disk tier writes only through `pwritev`."""
    pwritev, disk_usage = os.pwritev, shutil.disk_usage

    def free_bytes():
        return max(0, size_bytes() - used_bytes(root))

    def write(descriptor, pieces, offset):
        if _pages(offset + sum(map(len, pieces))) - _pages(os.fstat(descriptor).st_size) > free_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwritev(descriptor, pieces, offset)

    def usage(path):
        real = disk_usage(path)
        return real._replace(free=free_bytes()) if Path(path).is_relative_to(root) else real

    patch(os, "pwritev", write)
    patch(shutil, "disk_usage", usage)
