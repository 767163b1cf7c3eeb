"""GPUs as an operator names them, such as `8xH100`."""

import re
from dataclasses import dataclass

MAX_GPUS = 1024
# What CUDA can use of each, in GiB. The driver keeps the rest of the nominal size.
USABLE_GIB = {"A100": 79.1, "A100-40GB": 39.3, "H100": 79.1, "H200": 140.4, "B200": 178.3, "L40S": 44.3, "L4": 22.0}


@dataclass(frozen=True)
class Gpus:
    count: int
    name: str
    device_bytes: int

    def __str__(self) -> str:
        return f"{self.count}x{self.name}"


def parse_gpus(text: str) -> Gpus:
    """Raises `ValueError`. In place of a name may stand the usable memory of each, as in `4x47.5GiB`."""
    found = re.fullmatch(r"(?:(\d{1,9})\s*[X*\u00d7]\s*)?(\S+)", text.strip().upper(), re.ASCII)
    count, name = (int(found[1] or 1), found[2].removesuffix("-80GB")) if found else (1, "")
    if sized := re.fullmatch(r"(\d{1,4}(?:\.\d{1,3})?)GIB", name, re.ASCII):
        name, gib = f"{sized[1]}GiB", float(sized[1])
    else:
        gib = USABLE_GIB.get(name, 0)
    if gib < 1 or not 1 <= count <= MAX_GPUS:
        raise ValueError(
            f"write COUNTxTYPE, such as 8xH100, with 1 to {MAX_GPUS} GPUs and one of {', '.join(USABLE_GIB)}, "
            "or the usable memory of each, such as 4x47.5GiB"
        )
    return Gpus(count, name, int(gib * 2**30))
