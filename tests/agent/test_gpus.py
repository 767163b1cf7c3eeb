"""The real NVML bindings, with the driver's answers scripted. None of this has seen a GPU."""

import ctypes
import inspect
import random
import time

import pynvml
import pytest
from msgspec.structs import replace

from stoker_agent import gpu_figures
from stoker_agent.gpu_verdict import UNKNOWN_XID_STANDS_S, Verdict, judge
from stoker_agent.gpus import GpuReader, idle_devices, named_for_workers
from stoker_agent.kernel_log import KernelLog
from stoker_agent.xids import MAX_XIDS, driver_action, merged, parse_kernel_message, xid_of
from stoker_fleet.gpu import GpuProcess, GpuStatus, Recovery

NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
NO_FUNCTION = pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
FELL_OFF = "NVRM: Xid (PCI:0000:{bus:02x}:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


def handle(card):
    return ctypes.cast(card + 1, pynvml.c_nvmlDevice_t)


def card_of(device):
    return ctypes.cast(device, ctypes.c_void_p).value - 1


def refuse(error):
    raise error


def memory(_, version=None):
    if version == pynvml.nvmlMemory_v2:
        return pynvml.c_nvmlMemory_v2_t(version, total=80, reserved=1, free=77, used=2)
    return pynvml.c_nvmlMemory_t(total=80, free=77, used=3)


class Driver:
    """Answers in the bindings' own structures, to calls that must fit the bindings' own signatures."""

    def __init__(self, monkeypatch, kernel_log):
        self.cards, self.events, self.kernel_log = [0], [], kernel_log
        self.fields = {pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: 0, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC: 2}
        self.answers = {
            "nvmlInit": None,
            "nvmlEventSetCreate": "events",
            "nvmlEventSetWait_v2": self._next_event,
            "nvmlDeviceRegisterEvents": None,
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: handle(self.cards[index]),
            "nvmlDeviceGetUUID": lambda device: f"GPU-{card_of(device)}",
            "nvmlDeviceGetName": "NVIDIA H100",
            "nvmlDeviceGetPciInfo": lambda device: pynvml.nvmlPciInfo_t(bus=0xA0 + card_of(device)),
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetUtilizationRates": pynvml.c_nvmlUtilization_t(gpu=97),
            "nvmlDeviceGetPowerUsage": 412_500,
            "nvmlDeviceGetEnforcedPowerLimit": 700_000,
            "nvmlDeviceGetTotalEnergyConsumption": 9_000,
            "nvmlDeviceGetTemperatureV": 61,
            "nvmlDeviceGetTemperature": 60,
            "nvmlDeviceGetCurrentClocksEventReasons": pynvml.nvmlClocksEventReasonSwPowerCap,
            "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksEventReasonGpuIdle,
            "nvmlDeviceGetTotalEccErrors": lambda _, kind, counter: [[5, 0], [50, 9]][counter][kind],
            "nvmlDeviceGetRemappedRows": (3, 1, 0, 0),
            "nvmlDeviceGetNvLinkState": lambda _, link: int(link != 2) if link < 4 else refuse(NOT_SUPPORTED),
            "nvmlDeviceGetNvLinkErrorCounter": 1,
            "nvmlDeviceGetFieldValues": self._field_values,
            "nvmlDeviceGetComputeRunningProcesses": [pynvml.c_nvmlProcessInfo_v3_t(pid=7, usedGpuMemory=2)],
        }
        for name in self.answers:
            monkeypatch.setattr(pynvml, name, self._scripted(name))
        kernel_log.touch()
        self.reader = GpuReader(pynvml, lambda: KernelLog(kernel_log))

    def read(self, **answers):
        self.answers |= answers
        return self.reader.read()[0]

    def log(self, message, age_s=0.0, priority=4):
        with self.kernel_log.open("a") as file:
            file.write(f"{priority},812,{round((time.monotonic() - age_s) * 1e6)},-;{message}\n SUBSYSTEM=pci\n")

    def _scripted(self, name):
        signature = inspect.signature(getattr(pynvml, name))

        def call(*arguments):
            signature.bind(*arguments)
            if isinstance(answer := self.answers[name], Exception):
                raise answer
            return answer(*arguments) if callable(answer) else answer

        return call

    def _next_event(self, *_):
        card, code = self.events.pop(0) if self.events else refuse(pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT))
        return pynvml.c_nvmlEventData_t(handle(card), pynvml.nvmlEventTypeXidCriticalError, code)

    def _field_values(self, _, ids):
        values = (pynvml.c_nvmlFieldValue_t * len(ids))()
        for value, asked in zip(values, ids, strict=True):
            field = asked[0] if isinstance(asked, tuple) else asked
            value.nvmlReturn = pynvml.NVML_SUCCESS if field in self.fields else pynvml.NVML_ERROR_NOT_SUPPORTED
            value.value.ullVal = 2**64 - 1  # the rest of the union means nothing
            value.valueType, value.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, self.fields.get(field, 99)
        return values


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return Driver(monkeypatch, tmp_path / "kmsg")


def codes(gpus):
    return {gpu.key: [xid.code for xid in gpu.xids] for gpu in gpus}


def test_figures_come_in_the_stated_units(driver):
    load = GpuStatus(0, "GPU-0", "NVIDIA H100", 3, 80, 97, 412.5, 700.0, 61, throttled_by=["power cap"], energy_j=9.0)
    wear = {"ecc_corrected": 5, "ecc_uncorrected": 0, "remap_pending": False, "remap_failed": False}
    links = {"nvlinks": 4, "nvlinks_up": 3, "nvlink_errors": 8}
    rest = {"pci_address": "0000:a0:00", "memory_reserved_bytes": 1, "processes": [GpuProcess(7, 2)]}
    assert driver.read() == [replace(load, **wear, **links, **rest, driver_verdict=Recovery.NONE)]


def test_an_old_driver_is_asked_in_the_old_way(driver):
    (gpu,) = driver.read(
        nvmlDeviceGetMemoryInfo=lambda device, version=None: refuse(NO_FUNCTION) if version else memory(device),
        nvmlDeviceGetTemperatureV=NO_FUNCTION,
        nvmlDeviceGetCurrentClocksEventReasons=NO_FUNCTION,
        nvmlDeviceGetFieldValues=NOT_SUPPORTED,
    )
    assert (gpu.memory_used_bytes, gpu.memory_reserved_bytes, gpu.temperature_c) == (3, None, 60)
    assert (gpu.throttled_by, gpu.nvlink_errors, gpu.driver_verdict, gpu.error) == (["idle"], 20, None, None)


def test_with_nothing_supported_every_figure_is_unknown(driver):
    needed = ("nvmlInit", "nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex")
    assert driver.read(**{name: NOT_SUPPORTED for name in driver.answers if name not in needed}) == [GpuStatus(0)]


def test_a_card_with_no_bridge_has_no_links_to_lose(driver):
    (gpu,) = driver.read(nvmlDeviceGetNvLinkState=0)
    assert (gpu.nvlinks, gpu.nvlinks_up) == (0, 0)


def test_the_numbers_in_our_tables_are_the_bindings(driver):
    harmful = ("HwSlowdown", "SwThermalSlowdown", "HwThermalSlowdown", "HwPowerBrakeSlowdown")
    for name in (*harmful, "GpuIdle", "SwPowerCap", "SyncBoost"):
        assert gpu_figures.clock_reasons(getattr(pynvml, f"nvmlClocksEventReason{name}"))["slowed"] == (name in harmful)
    assert gpu_figures.clock_reasons(0x1020)["throttled_by"] == ["thermal", "0x1000"]
    assert driver_action(pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT) is Recovery.RESTART_HOST
    assert driver_action(pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET) is Recovery.RESET_GPU
    driver.fields[pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION] = pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET
    assert driver.read()[0].driver_verdict is Recovery.RESET_GPU


@pytest.mark.parametrize("call", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID", "nvmlDeviceGetPowerUsage"])
def test_a_lost_gpu_keeps_its_name_and_gets_its_xid(driver, call):
    driver.read()
    driver.log(FELL_OFF.format(bus=0xA0))
    (gpu,) = driver.read(**{call: LOST})
    assert (gpu.lost, gpu.error, gpu.name, codes([gpu])) == (True, "GPU is lost", "NVIDIA H100", {"GPU-0": [79]})


def test_xids_follow_their_gpu_when_the_indices_shift(driver):
    driver.cards = [0, 1, 2]
    driver.read()
    driver.events = [(2, 31), (2, 9999)]
    driver.log(FELL_OFF.format(bus=0xA0))
    driver.cards = [1, 2]
    gpus = driver.read()
    assert codes(gpus) == {"GPU-0": [79], "GPU-1": [], "GPU-2": [31, 9999]}
    assert [gpu.lost for gpu in gpus] == [True, False, False]


def test_the_kernel_log_has_what_came_before_the_agent(driver):
    driver.cards = [0, 1]
    driver.log(FELL_OFF.format(bus=0xA1), age_s=1)
    driver.log(FELL_OFF.format(bus=0xA0), priority=12)  # written by a program
    unknown = pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    gpus = driver.read(nvmlDeviceGetHandleByIndex=lambda index: refuse(unknown) if index else handle(0))
    assert codes(gpus) == {"GPU-0": [], "#1": [79]}


def test_another_containers_gpu_is_not_ours(driver):
    driver.log(FELL_OFF.format(bus=0x17))
    assert codes(driver.read()) == {"GPU-0": []}


def test_an_unreadable_kernel_log_is_said_and_events_still_come(driver):
    driver.kernel_log.unlink()
    driver.events = [(0, 48)]
    assert codes(driver.read()) == {"GPU-0": [48]}
    assert driver.reader.xid_gap.startswith("Xids from before the agent started are not seen: cannot read")


def test_no_driver_says_so(driver):
    driver.answers["nvmlInit"] = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert driver.reader.read() == ([], "no NVIDIA driver")


def test_a_154_says_what_to_do():
    message = "NVRM: Xid (PCI:0018:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot)"
    address, xid = parse_kernel_message(message, 1.0)
    assert (address, xid.code, xid.recovery) == ("0018:01:00", 154, Recovery.RESTART_HOST)


@pytest.mark.parametrize("where", ["0000:3b:00", "PCI:0000:3B:00.0", "PCI:0000:3b:00 GPU-I:05 GPU-CI:00"])
def test_each_way_in_which_the_driver_names_a_gpu_is_read(where):
    assert parse_kernel_message(f"NVRM: Xid ({where}): 94, pid=7", 1.0) == ("0000:3b:00", xid_of(94, 1.0))


def test_no_damage_to_the_kernel_log_breaks_its_reader(tmp_path):
    chance, record = random.Random(0), f"4,1,1000,-;{FELL_OFF.format(bus=1)}\n".encode()
    damaged = []
    for _ in range(500):
        start = chance.randrange(len(record))
        filler = chance.choice([chance.randbytes(3), b"9" * 400, b"", b",;"])
        damaged.append(record[:start] + filler + record[start + chance.randrange(4) :])
    (tmp_path / "kmsg").write_bytes(b"".join(damaged))
    found = KernelLog(tmp_path / "kmsg").read()
    assert 0 < len(found) < len(damaged)
    assert all(0 <= xid.code < 10**6 for _, xid in found)


def test_a_storm_of_xids_does_not_push_out_the_gravest():
    kept = merged([xid_of(79, 0), *(xid_of(45, at) for at in range(500)), *(xid_of(900 + n, n) for n in range(20))])
    assert (len(kept), kept[0].code) == (MAX_XIDS, 79)


NOW = 10_000.0


@pytest.mark.parametrize(
    ("xids", "signs", "recovery", "fault"),
    [
        ([79, 45], {"lost": True, "error": "GPU is lost"}, Recovery.RESTART_HOST, "Xid 79, fallen off the bus"),
        ([], {"lost": True, "error": "GPU is lost"}, Recovery.RESTART_HOST, "GPU is lost"),
        ([48, 63], {}, Recovery.RESET_GPU, "Xid 48, double-bit ECC error"),
        ([48, 154], {"driver_verdict": Recovery.NONE}, Recovery.NONE, None),
        ([119], {"driver_verdict": Recovery.RESTART_HOST}, Recovery.RESTART_HOST, "Xid 119, firmware time-out"),
        ([63], {"remap_pending": True}, Recovery.RESET_GPU, "a row remap is pending"),
        ([43, 92], {"error": "NVML does not answer"}, Recovery.NONE, None),
        ([31], {}, Recovery.RESTART_WORKER, "Xid 31, memory page fault"),
        ([146], {}, Recovery.CHECK_NVLINK, "Xid 146, NVLink error"),
        ([999], {}, Recovery.UNKNOWN, "Xid 999, not a code that Stoker knows"),
    ],
)
def test_what_a_gpu_needs(xids, signs, recovery, fault):
    gpu = GpuStatus(0, xids=[xid_of(code, NOW - 1) for code in xids], **signs)
    assert judge(gpu, NOW, cleared_at=0, oldest_worker_at=0) == Verdict(recovery, fault)


def test_an_xid_stands_until_it_is_dealt_with():
    def verdict(code, now=NOW, cleared_at=0, oldest_worker_at=0):
        return judge(GpuStatus(0, xids=[xid_of(code, NOW - 1)]), now, cleared_at, oldest_worker_at)

    assert verdict(31, oldest_worker_at=NOW) == verdict(95, cleared_at=NOW) == Verdict()
    assert verdict(999, now=NOW + UNKNOWN_XID_STANDS_S) == Verdict()
    assert verdict(95, now=100 * NOW, oldest_worker_at=NOW).recovery is Recovery.RESET_GPU


@pytest.mark.parametrize(
    ("visible", "idle"),
    [(None, ["cuda:1", "cuda:3"]), ("3,0", ["cuda:0"]), ("GPU-0, GPU-1", ["cuda:1"]), ("1,9,3", ["cuda:0"]), ("", [])],
)
def test_idle_gpus_are_named_as_a_worker_would_see_them(visible, idle):
    gpus = [
        GpuStatus(index, f"GPU-{index}abc", memory_used_bytes=used, memory_total_bytes=100, error=error)
        for index, (used, error) in enumerate([(60, None), (1, None), (0, "lost"), (0, None)])
    ]
    assert idle_devices(named_for_workers(gpus, visible)) == idle


def test_what_the_driver_reserves_does_not_make_a_gpu_busy():
    card = GpuStatus(0, memory_used_bytes=8, memory_total_bytes=100, memory_reserved_bytes=7, device="cuda:0")
    assert (idle_devices([card]), idle_devices([replace(card, memory_used_bytes=13)])) == (["cuda:0"], [])
