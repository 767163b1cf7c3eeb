"""Hardware is scripted here: a folder stands for sysfs, and no driver is asked."""

import resource
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from stoker_console.doctor import agents, gpus, rounds
from stoker_console.doctor.disks import check_disks
from stoker_console.doctor.network import check_rdma
from stoker_console.doctor.software import check_compiler, check_mooncake, check_webhooks
from stoker_fleet.checkup import About
from stoker_fleet.config import ByteCount, FleetConfig, NodeEntry, WebhookEntry, WorkerEntry
from stoker_fleet.gpu import GpuStatus, Recovery
from support.compiler import needs_compiler

NODE = NodeEntry("a", "http://127.0.0.1:1")
FLEET = FleetConfig(version=1, models=(), nodes=(NODE,))
H100 = GpuStatus(0, "GPU-1", "H100", memory_total_bytes=80 * 2**30)
NVML = SimpleNamespace(nvmlSystemGetDriverVersion=lambda: "570.86", nvmlSystemGetCudaDriverVersion=lambda: 12080)


def told(findings):
    return "\n".join(f"{each.verdict} {each.check}: {each.detail} | {each.fix}" for each in findings)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")


@pytest.fixture
def with_gpus(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def check(found, torch_cuda="12.9", nodes=()):
        answer = (found, None if found else "no NVIDIA driver")
        monkeypatch.setattr(gpus, "GpuReader", lambda _: SimpleNamespace(read=lambda: answer))
        return told(gpus.check_gpus(NVML, tmp_path, nodes, torch_cuda))

    return check


def test_no_driver_is_a_failure_only_where_there_is_a_card(with_gpus, tmp_path):
    write(tmp_path / "bus/pci/devices", {"audio/vendor": "0x10de", "audio/class": "0x040300"})
    assert with_gpus([]).startswith("skipped driver")
    write(tmp_path / "bus/pci/devices", {"gpu/vendor": "0x10de", "gpu/class": "0x030200"})
    assert "failed driver: no NVIDIA driver, with 1 NVIDIA" in with_gpus([])


@pytest.mark.parametrize(
    ("torch_cuda", "expected"),
    [("12.9", "ok driver: 570.86, for CUDA up to 12.8"), ("13.0", "built for CUDA 12"), (None, "without CUDA")],
)
def test_torch_must_suit_the_driver(with_gpus, torch_cuda, expected):
    assert expected in with_gpus([H100], torch_cuda)


@pytest.mark.parametrize(
    ("fault", "verdict", "fix"),
    [
        ({}, "ok", "None"),
        ({"nvlinks": 12, "nvlinks_up": 0}, "ok", "None"),
        ({"error": "GPU is lost"}, "failed", "restart the host"),
        ({"remap_pending": True}, "failed", "--gpu-reset -i 0"),
        ({"remap_failed": True}, "failed", "replaced"),
        ({"driver_verdict": Recovery.NONE}, "ok", "None"),
        ({"driver_verdict": Recovery.RESTART_HOST}, "failed", "then restart the host"),
        ({"ecc_uncorrected": 2}, "warning", "--gpu-reset -i 0"),
        ({"slowed": True, "throttled_by": ["heat"]}, "warning", "cooling"),
        ({"nvlinks": 18, "nvlinks_up": 17}, "warning", "fabricmanager"),
    ],
)
def test_each_gpu_fault_has_its_fix(with_gpus, fault, verdict, fix):
    line = with_gpus([replace(H100, **fault)]).splitlines()[1]
    assert line.startswith(f"{verdict} GPU 0") and fix in line.partition("|")[2]


def test_a_worker_on_a_gpu_that_is_not_there(with_gpus, monkeypatch):
    node = replace(NODE, workers=(WorkerEntry("w0", device="cuda:0"), WorkerEntry("w1", device="cuda:1")))
    findings = with_gpus([H100], nodes=[node])
    assert "w1 is placed on cuda:1" in findings and "w0" not in findings
    two = [H100, replace(H100, index=1, uuid="GPU-2")]
    assert "w1" not in with_gpus(two, nodes=[node])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "sees 2 GPUs, of which CUDA_VISIBLE_DEVICES leaves 1" in with_gpus(two, nodes=[node])


def test_the_cuda_of_torch_is_what_torch_says():
    import torch

    assert gpus.cuda_of_torch() == torch.version.cuda


def test_rdma_from_no_device_to_a_working_one(tmp_path):
    def check(fleet=FLEET, lockable_bytes=resource.RLIM_INFINITY):
        return told(check_rdma(tmp_path, fleet, lockable_bytes))

    port = tmp_path / "class/infiniband/mlx5_0/ports/1"
    assert check().startswith("skipped")
    assert check(replace(FLEET, wire="rdma")).startswith("failed RDMA: no RDMA device")
    write(port, {"state": "1: DOWN", "rate": "400 Gb/sec (4X NDR)"})
    assert check().startswith("warning RDMA: no port is up, of mlx5_0/1")
    write(port, {"state": "4: ACTIVE"})
    assert "LimitMEMLOCK" in check(lockable_bytes=65536)
    assert check().startswith("ok RDMA: mlx5_0/1 at 400 Gb/sec")


def test_a_mooncake_that_cannot_load_fails_only_a_fleet_that_needs_it(tmp_path, monkeypatch):
    write(tmp_path, {"mooncake/__init__.py": "raise ImportError('libibverbs.so.1: no such file')"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert told(check_mooncake(FLEET)).startswith("skipped")
    needed = told(check_mooncake(replace(FLEET, transport="mooncake")))
    assert needed.startswith("failed") and "| sudo apt-get install libibverbs1" in needed


def test_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -O2")
    assert told(check_compiler()).startswith("warning compiler: there is no no-such-cc")


@needs_compiler
def test_a_compiler_is_judged_by_building_the_kernels(monkeypatch):
    assert " builds the cpu-" in told(check_compiler())
    monkeypatch.setenv("CC", "cc -nostdinc")
    broken = told(check_compiler())
    assert broken.startswith("warning compiler: `cc` could not build") and "fall back to slow PyTorch" in broken


def test_a_webhook_whose_secret_is_not_on_this_host(tmp_path):
    fleet = replace(FLEET, webhooks=(WebhookEntry("slack", url_file=str(tmp_path / "slack")),))
    assert told(check_webhooks(fleet)).startswith("failed webhooks: cannot read")


def test_disks_are_timed_and_left_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker_console.doctor.disks._TRIAL_BYTES", 1)
    fleet = replace(FLEET, state_dir=str(tmp_path / "not yet made"))
    assert "/s, reads " in told(check_disks(fleet, [NODE], timed=True)) and not any(tmp_path.iterdir())
    huge = replace(NODE, kv_disk=ByteCount(2**58))
    assert "failed disk: the cache would overcommit" in told(check_disks(replace(fleet, nodes=(huge,)), [huge], False))
    (tmp_path / "not yet made").touch()
    assert "is not a folder" in told(check_disks(fleet, [NODE], timed=False))


def reply(node, at=100.0, answered_at=100.01, **versions):
    return agents.Reply(About(node, at, {"stoker": "1.0", "torch": "2.11"} | versions), 100.0, answered_at)


def test_a_slow_answer_is_not_taken_for_a_wrong_clock():
    assert told(agents.check_clocks([reply("a", at=103, answered_at=104)])).startswith("ok")
    skewed = told(agents.check_clocks([reply("a"), reply("b", at=107.01), reply("c", at=97)]))
    assert "failed clocks: against this host, b is 7 s ahead, c is 3 s behind" in skewed


def test_version_skew_names_the_nodes():
    here = {"stoker": "1.0", "torch": "2.13"}
    assert told(agents.check_versions([reply("a"), reply("b")], here)).startswith("ok")
    skewed = told(agents.check_versions([reply("a"), reply("b", stoker="0.9", torch="2.12")], here))
    assert "failed versions: stoker is 1.0 here; 1.0 on a; 0.9 on b" in skewed and "warning versions: torch" in skewed


async def test_a_check_that_hangs_or_breaks_is_a_finding(monkeypatch, tmp_path):
    assert "could not be checked" in told(await rounds.guarded("RDMA", (tmp_path / "gone").read_text))
    monkeypatch.setattr(rounds, "CHECK_DEADLINE_S", 0.01)
    released = threading.Event()
    assert "failed driver: no answer" in told(await rounds.guarded("driver", lambda: [released.wait()]))
    released.set()
