"""The NVML calls for one GPU, and the fields of `GpuStatus` that they fill."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from stoker_agent.xids import driver_action, pci_address
from stoker_fleet.gpu import GpuProcess, GpuStatus

_CLOCK_REASONS = {
    0x1: "idle",
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
    0x100: "display clock",
}
_HARMFUL_REASONS = 0x8 | 0x20 | 0x40 | 0x80
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by NVML_VALUE_TYPE_*
_MOST_PROCESSES = 16


def clock_reasons(mask: int | None) -> dict[str, Any]:
    if mask is None:
        return {}
    bits = [1 << place for place in range(mask.bit_length()) if mask >> place & 1]
    return {
        "throttled_by": [_CLOCK_REASONS.get(bit, hex(bit)) for bit in bits],
        "slowed": bool(mask & _HARMFUL_REASONS),
    }


class Probe:
    """One reading of one GPU."""

    def __init__(self, nvml: ModuleType) -> None:
        self._nvml = nvml
        self.handle: Any = None
        self.error: str | None = None
        self.lost = False

    def ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        """None if it cannot say."""
        nvml = self._nvml
        try:
            return question(*arguments)
        except nvml.NVMLError as error:
            lost = error.value == nvml.NVML_ERROR_GPU_IS_LOST
            if lost or question is nvml.nvmlDeviceGetHandleByIndex:
                self.error, self.lost = self.error or str(error), self.lost or lost
            return None

    def open(self, index: int) -> str | None:
        """Returns its UUID."""
        self.handle = self.ask(self._nvml.nvmlDeviceGetHandleByIndex, index)
        uuid: str | None = self._get(self._nvml.nvmlDeviceGetUUID)
        return uuid

    def identity(self, index: int, uuid: str | None) -> GpuStatus:
        pci = self._get(self._nvml.nvmlDeviceGetPciInfo)
        address = pci_address(pci.domain, pci.bus, pci.device) if pci else None
        return GpuStatus(index, uuid, self._get(self._nvml.nvmlDeviceGetName), pci_address=address)

    def send_xids_to(self, events: Any) -> bool:
        """Xids alone, since one unsupported type would void the whole registration."""
        nvml = self._nvml
        if not (events and self.handle):
            return False
        try:
            nvml.nvmlDeviceRegisterEvents(self.handle, nvml.nvmlEventTypeXidCriticalError, events)
        except nvml.NVMLError:
            return False
        return True

    def load(self) -> dict[str, Any]:
        """What changes from second to second. Where two calls are tried, older drivers have only the second."""
        nvml, get = self._nvml, self._get
        memory = get(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or get(nvml.nvmlDeviceGetMemoryInfo)
        utilisation = get(nvml.nvmlDeviceGetUtilizationRates)
        temperature_c = get(nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU)
        if temperature_c is None:
            temperature_c = get(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        reasons = get(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = get(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        actions = self._fields([nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        return clock_reasons(reasons) | {
            "memory_used_bytes": memory.total - memory.free if memory else None,  # `used` differs between versions
            "memory_total_bytes": memory.total if memory else None,
            "memory_reserved_bytes": getattr(memory, "reserved", None),
            "utilisation_percent": utilisation.gpu if utilisation else None,
            "power_w": _thousandths(get(nvml.nvmlDeviceGetPowerUsage)),
            "temperature_c": temperature_c,
            "driver_verdict": driver_action(actions[0]) if actions else None,
        }

    def wear(self, had_nvlinks: bool) -> dict[str, Any]:
        """What changes seldom, or takes many calls."""
        nvml, get = self._nvml, self._get
        corrected, uncorrected = (
            get(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
            for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        rows = get(nvml.nvmlDeviceGetRemappedRows)
        processes = get(nvml.nvmlDeviceGetComputeRunningProcesses) or []
        return self._nvlinks(had_nvlinks) | {
            "power_limit_w": _thousandths(get(nvml.nvmlDeviceGetEnforcedPowerLimit)),
            "energy_j": _thousandths(get(nvml.nvmlDeviceGetTotalEnergyConsumption)),
            "ecc_corrected": corrected,
            "ecc_uncorrected": uncorrected,
            "remap_pending": bool(rows[2]) if rows else None,
            "remap_failed": bool(rows[3]) if rows else None,
            "processes": [GpuProcess(each.pid, each.usedGpuMemory) for each in processes[:_MOST_PROCESSES]],
        }

    def _nvlinks(self, had_nvlinks: bool) -> dict[str, Any]:
        nvml = self._nvml
        states = {link: self._get(nvml.nvmlDeviceGetNvLinkState, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS)}
        links, up = [link for link, state in states.items() if state is not None], sum(map(bool, states.values()))
        if not links:
            return {}
        if not up and not had_nvlinks:  # a PCIe card without a bridge
            return {"nvlinks": 0, "nvlinks_up": 0}
        fields = (
            nvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
            nvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
            nvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
        )
        counts = self._fields([(field, link) for link in links for field in fields]) or [
            count
            for link in links
            for counter in range(nvml.NVML_NVLINK_ERROR_COUNT)
            if (count := self._get(nvml.nvmlDeviceGetNvLinkErrorCounter, link, counter)) is not None
        ]
        return {"nvlinks": len(links), "nvlinks_up": up, "nvlink_errors": sum(counts) if counts else None}

    def _fields(self, ids: Sequence[int | tuple[int, int]]) -> list[int]:
        """Of those that are supported: each has a status of its own."""
        return [
            int(getattr(each.value, _VALUE_MEMBERS[each.valueType]))
            for each in self._get(self._nvml.nvmlDeviceGetFieldValues, ids) or ()
            if each.nvmlReturn == self._nvml.NVML_SUCCESS and each.valueType < len(_VALUE_MEMBERS)
        ]

    def _get(self, question: Callable[..., Any], *arguments: object) -> Any:
        return self.ask(question, self.handle, *arguments) if self.handle else None


def _thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000
