"""Which NIC a GPU gets, and what a worker says about the wire that it really has."""

import os

import msgspec
import pytest

from stoker_engine.transfer import transport
from stoker_engine.transfer.medium import Gpu, Medium, needs_dma_buf, shortfall, switched, switches_for
from stoker_engine.transfer.nics import active_nics, nearest_nics
from stoker_engine.transfer.transport import Transport

SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0"


def add_device(sysfs, path, numa_node, nic=None, ports=("4: ACTIVE",)):
    device = sysfs / "devices" / path
    device.mkdir(parents=True)
    (device / "numa_node").write_text(f"{numa_node}\n")
    links = {sysfs / "bus/pci/devices" / device.name: device}
    if nic:
        folder = device / "infiniband" / nic
        for number, state in enumerate(ports, 1):
            (folder / f"ports/{number}").mkdir(parents=True)
            (folder / f"ports/{number}/state").write_text(f"{state}\n")
        links |= {folder / "device": device, sysfs / "class/infiniband" / nic: folder}
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))


@pytest.fixture
def sysfs(tmp_path):
    add_device(tmp_path, f"{SWITCH}/0000:12:00.0/0000:13:00.0", 0)
    add_device(tmp_path, f"{SWITCH}/0000:12:01.0/0000:14:00.0", 0, "mlx5_0", ["1: DOWN", "4: ACTIVE"])
    add_device(tmp_path, "pci0000:10/0000:10:02.0/0000:18:00.0", 0, "mlx5_1")
    add_device(tmp_path, "pci0000:90/0000:90:01.0/0000:91:00.0", 1)
    add_device(tmp_path, "pci0000:90/0000:90:02.0/0000:92:00.0", 1, "mlx5_2", ["2: INIT"])
    add_device(tmp_path, "pci0000:a0/0000:a0:01.0/0000:a1:00.0", 1, "mlx5_3")
    add_device(tmp_path, "pci0000:a0/0000:a0:01.0/0000:a1:00.1", 1, "mlx5_4")
    add_device(tmp_path, "pci0000:c0/0000:c0:01.0/0000:c1:00.0", -1)
    return tmp_path


@pytest.mark.parametrize(
    ("gpu", "numbers"),
    [
        pytest.param("0000:13:00.0", [0], id="its own switch before its own root complex"),
        pytest.param("0000:91:00.0", [3, 4], id="its NUMA node, when the nearest is down"),
        pytest.param("0000:c1:00.0", [0, 1, 3, 4], id="no NUMA node"),
        pytest.param("0000:ff:00.0", [0, 1, 3, 4], id="not in sysfs"),
    ],
)
def test_a_gpu_gets_its_nearest_active_nics(sysfs, gpu, numbers):
    assert nearest_nics(sysfs, gpu) == [f"mlx5_{number}" for number in numbers]


def test_a_host_without_rdma_has_no_nics(tmp_path):
    assert active_nics(tmp_path) == nearest_nics(tmp_path / "absent", "0000:13:00.0") == []


def test_the_peermem_module_is_used_where_it_is_loaded(tmp_path):
    (tmp_path / "module/nvidia_peermem").mkdir(parents=True)
    assert not needs_dma_buf(tmp_path, Gpu(0, "0000:13:00.0"))


@pytest.mark.parametrize(
    ("asked", "protocol", "nics", "warning"),
    [
        ("auto", "tcp", [], None),
        ("auto", "rdma", ["mlx5_0"], None),
        ("tcp", "tcp", ["mlx5_0"], None),
        ("nvlink", "nvlink_intra", [], None),
        ("auto", "tcp", ["mlx5_0"], "over tcp, not rdma: it did not take mlx5_0"),
        ("rdma", "tcp", [], "over tcp, not rdma: this host has no RDMA NIC"),
        ("nvlink", "rdma", ["mlx5_0"], "over rdma, not nvlink: NVLink needs a GPU"),
        ("rdma", "nvlink_intra", ["mlx5_0"], "over nvlink, not rdma"),
    ],
)
def test_only_a_wire_that_was_not_asked_for_is_a_warning(asked, protocol, nics, warning):
    said = shortfall(asked, Medium(protocol), nics, can_nvlink=protocol == "nvlink_intra")
    assert warning in said if warning else said is None


def test_a_wire_is_named_with_its_nics():
    description = b'{"protocol": "rdma", "devices": [{"name": "mlx5_2", "lid": 0, "gid": "00"}], "buffers": null}'
    assert msgspec.json.decode(description, type=Medium).describe(on_device=True) == "rdma mlx5_2, GPU-direct"


def test_an_engines_switches_neither_reach_nor_come_from_the_stores_client(monkeypatch):
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    switches = switches_for("nvlink", can_nvlink=True)
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with switched(switches):
        assert ("MC_FORCE_TCP" in os.environ, "MC_INTRANODE_NVLINK" in os.environ) == (False, True)
    assert ("MC_FORCE_TCP" in os.environ, "MC_INTRANODE_NVLINK" in os.environ) == (True, False)


def test_the_built_in_transport_says_that_it_cannot_give_a_fast_wire():
    asked, plain = Transport("auto", "127.0.0.1", "token", "rdma"), Transport("auto", "127.0.0.1", "token")
    assert (asked.wire, plain.wire, plain.warning) == ("tcp", "tcp", None)
    assert "not rdma: set transport to mooncake" in asked.warning


@pytest.mark.full
@pytest.mark.parametrize("asked", ["auto", "rdma", "tcp"])
def test_mooncakes_silent_fall_back_is_found_out(asked, sysfs, monkeypatch):
    (sysfs / "class/infiniband/mlx5_0").rename(sysfs / "class/infiniband/made_up")
    monkeypatch.setattr(transport, "SYSFS", sysfs)
    mooncake = Transport("mooncake", "127.0.0.1", "token", asked, Gpu(0, "0000:13:00.0"))
    assert (mooncake.name, mooncake.wire, mooncake.reaches_gpu) == ("mooncake", "tcp", False)
    assert mooncake.warning is None if asked == "tcp" else "over tcp, not rdma" in mooncake.warning
