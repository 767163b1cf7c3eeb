"""Figures as incidents word them."""


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def size(count_bytes: float) -> str:
    for unit, unit_bytes in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count_bytes >= unit_bytes:
            return f"{count_bytes / unit_bytes:.1f} {unit}"
    return f"{count_bytes:.0f} B"


def ratio(value: float) -> str:
    def side(times: float) -> str:
        return f"{times:.0f}" if times >= 3 else f"{times:.1f}".removesuffix(".0")

    return f"{side(value)}:1" if value >= 1 else f"1:{side(1 / value)}"
