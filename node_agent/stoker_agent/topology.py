"""Puts a host's GPUs in an order in which any aligned run is as well connected as the host allows."""

import logging
import os
import threading
from collections.abc import Callable
from itertools import combinations
from types import ModuleType

from stoker_agent.gpu_figures import Probe
from stoker_agent.gpus import named_for_workers
from stoker_core.launch import gpu_numbers
from stoker_fleet.gpu import GpuStatus

log = logging.getLogger(__name__)

_PATIENCE_S = 10.0  # a sick driver may never answer

Distance = tuple[bool, int]  # no NVLink, then how far up the PCIe tree the two meet


def nearest_together(count: int, distance: Callable[[int, int], Distance]) -> tuple[int, ...]:
    """Joins the two nearest runs until one is left."""
    run_of = {gpu: [gpu] for gpu in range(count)}
    for first, second in sorted(combinations(range(count), 2), key=lambda pair: distance(*pair)):
        if run_of[first] is not run_of[second]:
            earlier, later = sorted([run_of[first], run_of[second]])
            run_of |= dict.fromkeys(joined := earlier + later, joined)
    return tuple(run_of.get(0, ()))


def read_gpu_order(nvml: ModuleType) -> tuple[int, ...]:
    """Empty if the driver cannot say, or does not in time."""
    found: list[tuple[int, ...]] = []

    def read() -> None:
        try:
            nvml.nvmlInit()
            found.append(_order(nvml))
        except nvml.NVMLError as error:
            log.info("GPUs will be taken by number, since NVML gives no topology: %s", error)

    reader = threading.Thread(target=read, name="topology", daemon=True)
    reader.start()
    reader.join(_PATIENCE_S)
    return found[0] if found else ()


def _order(nvml: ModuleType) -> tuple[int, ...]:
    probes = [Probe(nvml) for _ in range(nvml.nvmlDeviceGetCount())]
    gpus = [GpuStatus(index, probe.open(index)) for index, probe in enumerate(probes)]
    named = named_for_workers(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
    handles = {number: probes[gpu.index].handle for gpu in named for number in gpu_numbers(gpu.device)}

    def distance(first: int, second: int) -> Distance:
        pair, ask = (handles[first], handles[second]), Probe(nvml).ask
        linked = ask(nvml.nvmlDeviceGetP2PStatus, *pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK
        ancestor = ask(nvml.nvmlDeviceGetTopologyCommonAncestor, *pair)
        return not linked, nvml.NVML_TOPOLOGY_SYSTEM if ancestor is None else ancestor

    return nearest_together(len(handles), distance)
