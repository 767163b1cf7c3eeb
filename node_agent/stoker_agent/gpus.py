"""GPU figures from NVML. Each is read on its own, since any one may be unsupported."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from stoker_fleet.state import GpuStatus

_IDLE_MEMORY_SHARE = 0.05  # the driver itself holds a little


def idle_devices(gpus: list[GpuStatus], visible: str | None) -> list[str]:
    """`visible` is CUDA_VISIBLE_DEVICES, which numbers the GPUs anew."""
    return [
        f"cuda:{number}"
        for number, gpu in enumerate(gpus if visible is None else _visible(gpus, visible))
        if not gpu.error
        and gpu.memory_used_bytes is not None
        and gpu.memory_used_bytes < _IDLE_MEMORY_SHARE * (gpu.memory_total_bytes or 0)
    ]


def _visible(gpus: list[GpuStatus], visible: str) -> list[GpuStatus]:
    """As CUDA reads it: indices or the beginnings of UUIDs, up to the first that names no one GPU."""
    chosen = []
    for name in map(str.strip, visible.split(",")):
        named = [gpu for gpu in gpus if name == str(gpu.index) or (name and (gpu.uuid or "").startswith(name))]
        if len(named) != 1:
            break
        chosen += named
    return chosen


class GpuReader:
    def __init__(self, nvml: ModuleType) -> None:
        self._nvml = nvml
        self._started = False

    def read(self) -> tuple[list[GpuStatus], str | None]:
        """The GPUs, or why there are none. A sick driver can make this block."""
        nvml = self._nvml
        try:
            if not self._started:
                nvml.nvmlInit()
                self._started = True
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
            return [], "no NVIDIA driver" if absent else f"NVML failed: {error}"
        return [self._read_one(index) for index in range(count)], None if count else "the driver sees no device"

    def _read_one(self, index: int) -> GpuStatus:
        nvml = self._nvml
        faults = []

        def ask(question: Callable[..., Any], *arguments: object) -> Any:
            try:
                return question(*arguments)
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_GPU_IS_LOST or question is nvml.nvmlDeviceGetHandleByIndex:
                    faults.append(str(error))
                return None

        handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
        if handle is None:
            return GpuStatus(index, error=faults[0])
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        utilisation = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        power_mw = ask(nvml.nvmlDeviceGetPowerUsage, handle)
        power_limit_mw = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
        temperature_c = ask(nvml.nvmlDeviceGetTemperatureV, handle, nvml.NVML_TEMPERATURE_GPU)
        if temperature_c is None:  # older drivers have only the deprecated call
            temperature_c = ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        return GpuStatus(
            index=index,
            uuid=ask(nvml.nvmlDeviceGetUUID, handle),
            name=ask(nvml.nvmlDeviceGetName, handle),
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            utilisation_percent=utilisation.gpu if utilisation else None,
            power_w=None if power_mw is None else power_mw / 1000,
            power_limit_w=None if power_limit_mw is None else power_limit_mw / 1000,
            temperature_c=temperature_c,
            error=faults[0] if faults else None,
        )
