"""The real NVML bindings, with the driver's answers scripted. None of this has seen a GPU."""

import inspect
from types import SimpleNamespace

import pynvml
import pytest

from stoker_agent.gpus import GpuReader, idle_devices
from stoker_fleet.state import GpuStatus

HEALTHY = {
    "nvmlInit": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "handle",
    "nvmlDeviceGetUUID": "GPU-1",
    "nvmlDeviceGetName": "NVIDIA H100",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=3, total=80),
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=97),
    "nvmlDeviceGetPowerUsage": 412_500,
    "nvmlDeviceGetEnforcedPowerLimit": 700_000,
    "nvmlDeviceGetTemperatureV": 61,
    "nvmlDeviceGetTemperature": 60,
}


@pytest.fixture
def read(monkeypatch):
    def script(name, answer):
        signature = inspect.signature(getattr(pynvml, name))

        def call(*arguments):
            signature.bind(*arguments)
            if isinstance(answer, Exception):
                raise answer
            return answer

        monkeypatch.setattr(pynvml, name, call)

    def read(**errors):
        for name, answer in (HEALTHY | {name: pynvml.NVMLError(code) for name, code in errors.items()}).items():
            script(name, answer)
        return GpuReader(pynvml).read()

    return read


def test_figures_come_in_the_stated_units(read):
    assert read() == ([GpuStatus(0, "GPU-1", "NVIDIA H100", 3, 80, 97, 412.5, 700.0, 61)], None)


def test_an_unsupported_figure_is_unknown_and_the_rest_stay(read):
    (gpu,), _ = read(
        nvmlDeviceGetUtilizationRates=pynvml.NVML_ERROR_NOT_SUPPORTED,
        nvmlDeviceGetTemperatureV=pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    )
    assert (gpu.utilisation_percent, gpu.temperature_c, gpu.power_w, gpu.error) == (None, 60, 412.5, None)


@pytest.mark.parametrize("call", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetPowerUsage"])
def test_a_lost_gpu_is_reported(read, call):
    (gpu,), _ = read(**{call: pynvml.NVML_ERROR_GPU_IS_LOST})
    assert "lost" in gpu.error.lower()


def test_no_driver_says_so(read):
    assert read(nvmlInit=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND) == ([], "no NVIDIA driver")


@pytest.mark.parametrize(
    ("visible", "idle"),
    [(None, ["cuda:1", "cuda:3"]), ("3,0", ["cuda:0"]), ("GPU-0, GPU-1", ["cuda:1"]), ("1,9,3", ["cuda:0"]), ("", [])],
)
def test_idle_gpus_are_named_as_a_worker_would_see_them(visible, idle):
    gpus = [
        GpuStatus(index, f"GPU-{index}abc", memory_used_bytes=used, memory_total_bytes=100, error=error)
        for index, (used, error) in enumerate([(60, None), (1, None), (0, "lost"), (0, None)])
    ]
    assert idle_devices(gpus, visible) == idle
