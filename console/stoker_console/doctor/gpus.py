"""The NVIDIA driver and its GPUs."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType

from stoker_agent.gpus import GpuReader, named_for_workers
from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.formatting import size
from stoker_core.launch import gpu_numbers
from stoker_core.words import counted
from stoker_fleet.config import NodeEntry
from stoker_fleet.gpu import GpuStatus

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_KERNEL_LOG = "`sudo dmesg | grep -i nvrm` has the cause"


def check_gpus(nvml: ModuleType, sysfs: Path, nodes: list[NodeEntry], torch_cuda: str | None) -> Iterator[Finding]:
    """`nodes` are this host's. A sick driver can make this block."""
    wanted = {w.id: max(gpu_numbers(w.device)) for node in nodes for w in node.workers if gpu_numbers(w.device)}
    gpus, why_none = GpuReader(nvml).read()
    cards = _cards_on_the_bus(sysfs)
    if not gpus and not cards and not wanted:
        yield Finding("driver", Verdict.SKIPPED, f"{why_none} and no NVIDIA card: workers run on the CPU")
        return
    if not gpus:
        fix = "install the NVIDIA driver, and reboot if it was just upgraded; in a container, pass `--gpus all`"
        yield Finding("driver", Verdict.FAILED, f"{why_none}, with {cards} NVIDIA cards on the bus", fix)
        return
    yield _driver(nvml, torch_cuda)
    yield from map(_gpu, gpus)
    seen = sum(gpu.device is not None for gpu in named_for_workers(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")))
    hidden = f", of which CUDA_VISIBLE_DEVICES leaves {seen}" if seen < len(gpus) else ""
    for worker, index in wanted.items():
        if index >= seen:
            detail = f"{worker} is placed on cuda:{index}, and the driver sees {counted(len(gpus), 'GPU')}{hidden}"
            yield Finding("GPUs", Verdict.FAILED, detail, f"give it another `device`; if one is missing, {_KERNEL_LOG}")


def cuda_of_torch() -> str | None:
    """Read from its files: importing torch takes seconds."""
    for torch in metadata.distributions(name="torch"):
        source = Path(str(torch.locate_file("torch/version.py"))).read_text()
        if found := re.search(r"^cuda\b.*= ['\"]([0-9.]+)", source, re.MULTILINE):
            return found[1]
    return None


def _cards_on_the_bus(sysfs: Path) -> int:
    return sum(
        vendor.read_text().strip() == _NVIDIA_VENDOR and vendor.with_name("class").read_text()[:4] == _DISPLAY_CLASS
        for vendor in sysfs.glob("bus/pci/devices/*/vendor")
    )


def _driver(nvml: ModuleType, torch_cuda: str | None) -> Finding:
    try:
        version, (major, rest) = nvml.nvmlSystemGetDriverVersion(), divmod(nvml.nvmlSystemGetCudaDriverVersion(), 1000)
    except nvml.NVMLError as error:
        return Finding("driver", Verdict.FAILED, f"it does not give its version: {error}", _KERNEL_LOG)
    driver = f"{version}, for CUDA up to {major}.{rest // 10}"
    if torch_cuda is None:
        fix = "install a CUDA build of torch: see pytorch.org/get-started"
        return Finding("driver", Verdict.FAILED, f"{driver}, but torch is built without CUDA", fix)
    if int(torch_cuda.partition(".")[0]) > major:  # within a major version, a newer runtime works on an older driver
        fix = f"upgrade the driver, or install a torch built for CUDA {major}"
        return Finding("driver", Verdict.FAILED, f"{driver}, but torch is built for {torch_cuda}", fix)
    return Finding("driver", Verdict.OK, f"{driver}; torch is built for {torch_cuda}")


def _gpu(gpu: GpuStatus) -> Finding:
    def found(verdict: Verdict, detail: str, fix: str | None = None) -> Finding:
        return Finding(f"GPU {gpu.index}", verdict, f"{gpu.name or 'unknown model'}: {detail}", fix)

    reset = f"drain its workers, then `sudo nvidia-smi --gpu-reset -i {gpu.index}`"
    if gpu.error:
        return found(Verdict.FAILED, gpu.error, f"drain the node and restart the host; {_KERNEL_LOG}")
    if gpu.remap_failed:
        return found(Verdict.FAILED, "a memory row could not be remapped", "drain its workers and have it replaced")
    if gpu.remap_pending:
        return found(Verdict.FAILED, "a memory row is waiting to be remapped", reset)
    if (asked := gpu.driver_verdict) and asked.needs_a_person:
        return found(Verdict.FAILED, "the driver asks for a recovery", f"drain its workers, then {asked}")
    if gpu.ecc_uncorrected:
        return found(Verdict.WARNING, f"{gpu.ecc_uncorrected} uncorrected ECC errors since the driver loaded", reset)
    if gpu.slowed:
        return found(Verdict.WARNING, f"slowed by {', '.join(gpu.throttled_by or [])}", "check its cooling and power")
    if gpu.nvlinks and gpu.nvlinks_up and gpu.nvlinks_up < gpu.nvlinks:  # with none up, it has no bridge
        fix = "check `nvidia-smi nvlink --status`, and that nvidia-fabricmanager runs"
        return found(Verdict.WARNING, f"only {gpu.nvlinks_up} of {gpu.nvlinks} NVLinks are up", fix)
    return found(Verdict.OK, size(gpu.memory_total_bytes))
