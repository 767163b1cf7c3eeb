"""Finds the RDMA NICs that are nearest to a GPU, from Linux's sysfs."""

from contextlib import suppress
from pathlib import Path

SYSFS = Path("/sys")


def active_nics(sysfs: Path) -> list[str]:
    """Those with a port that is up."""
    states = sysfs.glob("class/infiniband/*/ports/*/state")
    return sorted({state.parents[2].name for state in states if _text(state) == "4: ACTIVE"})


def nearest_nics(sysfs: Path, gpu_address: str) -> list[str]:
    """The active NICs that share most of the GPU's PCI path, then its NUMA node. All of them, if nothing tells.

    `gpu_address` is like `0000:1b:00.0`.
    """
    gpu = (sysfs / "bus/pci/devices" / gpu_address).resolve()
    gpu_node = _text(gpu / "numa_node")

    def nearness(name: str) -> tuple[int, bool]:
        nic = (sysfs / "class/infiniband" / name / "device").resolve()
        same_node = gpu_node not in ("", "-1") and _text(nic / "numa_node") == gpu_node
        return len(_bridges(gpu) & _bridges(nic)), same_node

    ranks = {name: nearness(name) for name in active_nics(sysfs)}
    return [name for name, rank in ranks.items() if rank == max(ranks.values())]


def _bridges(device: Path) -> set[Path]:
    """The root complex and the switches above a device, which sysfs names by their PCI addresses."""
    return {parent for parent in device.parents if ":" in parent.name}


def _text(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text().strip()
    return ""
