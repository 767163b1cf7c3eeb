"""What Mooncake is asked to carry KV over, what it really chose, and the warning when they differ."""

import ctypes
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from stoker_core.launch import WireChoice

_NVLINK = "nvlink_intra"
_DMA_BUF_SUPPORTED = 124  # a CUdevice_attribute
_FORCE_TCP = "MC_FORCE_TCP"
_FORCE_NVLINK = "MC_INTRANODE_NVLINK"
_switching = threading.Lock()

Switches = dict[str, str | None]  # environment variables; Mooncake looks only at whether they are set


@dataclass(frozen=True)
class Gpu:
    index: int
    pci_address: str


class Nic(Struct, frozen=True):
    name: str


class Medium(Struct, frozen=True):
    """The part of an engine's description of itself that says how it moves bytes."""

    protocol: str
    nics: tuple[Nic, ...] | None = field(default=None, name="devices")

    @property
    def name(self) -> str:
        return "nvlink" if self.protocol == _NVLINK else self.protocol

    @property
    def reach(self) -> str:
        """Two engines can read from each other only if they agree on this."""
        return f"{self.protocol} on {socket.gethostname()}" if self.protocol == _NVLINK else self.protocol

    @property
    def takes_host_memory(self) -> bool:
        return self.protocol in ("tcp", "rdma")

    @property
    def takes_gpu_memory(self) -> bool:
        """Directly, that is. Over TCP, Mooncake would copy it to the host itself, a small slice at a time."""
        return self.protocol in ("rdma", _NVLINK)

    def describe(self, on_device: bool) -> str:
        nics = ",".join(nic.name for nic in self.nics or ())
        return f"{self.name} {nics}".strip() + (", GPU-direct" if on_device else "")


def switches_for(asked: WireChoice, can_nvlink: bool) -> Switches:
    """What asks Mooncake for it, on top of what the operator has set."""
    switches = {name: os.environ.get(name) for name in (_FORCE_TCP, _FORCE_NVLINK)}
    if asked == "tcp":
        switches[_FORCE_TCP] = "1"
    elif asked == "nvlink" and can_nvlink:
        switches[_FORCE_NVLINK] = "1"
    return switches


@contextmanager
def switched(switches: Switches) -> Iterator[None]:
    """Only while an engine starts: a client of Mooncake Store in this process has an engine, and wishes, of its own."""

    def apply(values: Switches) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    with _switching:
        before = {name: os.environ.get(name) for name, value in switches.items() if os.environ.get(name) != value}
        apply({name: switches[name] for name in before})
        try:
            yield
        finally:
            apply(before)


def needs_dma_buf(sysfs: Path, gpu: Gpu) -> bool:
    """Mooncake assumes the nvidia-peermem module. Told to use DMA-BUF on a GPU without it, it gives up RDMA."""
    if (sysfs / "module/nvidia_peermem").exists():
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    device, supported = ctypes.c_int(), ctypes.c_int()
    if not driver.cuDeviceGet(ctypes.byref(device), gpu.index):
        driver.cuDeviceGetAttribute(ctypes.byref(supported), _DMA_BUF_SUPPORTED, device)
    return bool(supported.value)


def shortfall(asked: WireChoice, chosen: Medium, active_nics: list[str], can_nvlink: bool) -> str | None:
    """A warning, unless Mooncake chose what was asked for. `auto` asks for RDMA wherever a NIC is up."""
    wanted = "rdma" if asked == "auto" and active_nics and chosen.name == "tcp" else asked
    if wanted in ("auto", chosen.name):
        return None
    if wanted == "nvlink" and not can_nvlink:
        cause = "NVLink needs a GPU, and Stoker's cuda12 or cuda13 extra"
    elif wanted == "rdma" and not active_nics:
        cause = "this host has no RDMA NIC with an active port"
    elif wanted == "rdma":
        cause = f"it did not take {', '.join(active_nics)}. Check /dev/infiniband, ibverbs-providers and MC_* variables"
    else:
        cause = "check the MC_* variables in the agent's environment"
    return f"Mooncake moves KV over {chosen.name}, not {wanted}: {cause}"
