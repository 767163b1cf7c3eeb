"""Which GPUs and cores each worker's ranks get."""

from types import SimpleNamespace

import msgspec
import pynvml
import pytest

from stoker_agent.placement import guest_specs, worker_specs
from stoker_agent.topology import read_gpu_order
from stoker_fleet.config import FleetConfig, ModelEntry, NodeEntry, WorkerEntry
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet

# Two sockets with two PCIe switches each, numbered across the sockets. Bridges join 0 with 4 and 2 with 6.
SWITCH_OF, BRIDGES = [0, 2, 0, 2, 1, 3, 1, 3], [{0, 4}, {2, 6}]


def fake_nvml():
    def ancestor(first, second):
        switches = SWITCH_OF[first - 1], SWITCH_OF[second - 1]
        if switches[0] == switches[1]:
            return pynvml.NVML_TOPOLOGY_SINGLE
        return pynvml.NVML_TOPOLOGY_NODE if switches[0] // 2 == switches[1] // 2 else pynvml.NVML_TOPOLOGY_SYSTEM

    def p2p_status(first, second, _):
        bridged = {first - 1, second - 1} in BRIDGES
        return pynvml.NVML_P2P_STATUS_OK if bridged else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 8,
        "nvmlDeviceGetHandleByIndex": lambda index: index + 1,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
        "nvmlDeviceGetP2PStatus": p2p_status,
        "nvmlDeviceGetTopologyCommonAncestor": ancestor,
    }
    assert calls.keys() <= vars(pynvml).keys()
    return SimpleNamespace(**vars(pynvml) | calls)


def fleet_of(*workers_by_node):
    nodes = tuple(
        NodeEntry(f"node-{index}", f"http://10.0.0.{index + 1}:1", workers=tuple(workers))
        for index, workers in enumerate(workers_by_node)
    )
    return FleetConfig(version=1, state_dir="/state", models=(ModelEntry("source", ""),), nodes=nodes)


def test_groups_get_gpus_that_are_near_each_other_and_none_twice(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fleet = fleet_of([WorkerEntry("a"), WorkerEntry("b", tp=2), WorkerEntry("c", ep=2, pp=2), WorkerEntry("d")])
    specs = worker_specs(fleet, fleet.nodes[0], 16, read_gpu_order(fake_nvml()))
    assert {spec.id: spec.gpus_among(8) for spec in specs} == {"a": [0], "b": [2, 6], "c": [1, 3, 5, 7], "d": [4]}
    assert [spec.threads for spec in specs] == [2, 4, 8, 2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert read_gpu_order(fake_nvml()) == (0, 2, 1, 3)


@pytest.mark.parametrize(("gpu_count", "expected"), [(8, [4, 5, 6, 7]), (6, [2, 3, 4, 5])])
def test_an_appended_group_moves_no_worker_and_shares_with_none(gpu_count, expected):
    fleet = fleet_of([WorkerEntry("a"), WorkerEntry("b"), WorkerEntry("c", tp=4)])
    specs = worker_specs(fleet, fleet.nodes[0], 8, tuple(range(gpu_count)))
    assert [spec.gpus_among(gpu_count) for spec in specs] == [[0], [1], expected]


@pytest.mark.parametrize(
    ("gpu_count", "expected"), [(8, [[4], [6, 7], [5]]), (5, [[3], [4, 3], [4]]), (3, [[0], [1, 2], [0]])]
)
def test_auto_passes_over_the_gpus_that_others_name_unless_too_few_are_left(gpu_count, expected):
    server = WorkerEntry("server", url="http://127.0.0.1:2", device="cuda:0,1")
    autos = [WorkerEntry("a"), WorkerEntry("b", tp=2), WorkerEntry("c")]
    fleet = fleet_of([server, *autos, WorkerEntry("named", device="cuda:2")], [WorkerEntry("far", device="cuda:3")])
    *specs, named = worker_specs(fleet, fleet.nodes[0], 8, tuple(range(gpu_count)))
    assert [spec.gpus_among(gpu_count) for spec in specs] == expected
    assert named.gpus_among(gpu_count) == [2]


def test_a_spanning_worker_takes_its_share_of_the_second_host():
    fleet = fleet_of([WorkerEntry("wide", tp=4, pp=2, spans=("node-1",))], [WorkerEntry("own")])
    (guest,), (own,) = guest_specs(fleet, fleet.nodes[1], 8, ()), worker_specs(fleet, fleet.nodes[1], 8)
    assert (guest.host, guest.gpus_among(8), own.gpus_among(8)) == ("10.0.0.2", [1, 2, 3, 4], [0])


def test_a_worker_of_one_rank_is_described_as_earlier_agents_did_so_that_it_is_adopted():
    fleet = fleet_of([WorkerEntry("a")])
    (spec,) = worker_specs(fleet, fleet.nodes[0], 2)
    assert list(msgspec.to_builtins(spec))[-1] == "kernels"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("tp = 4\nep = 3", "ep 3 does not divide tp 4"),
        ("tp = 16\npp = 8", "128 ranks, and the most is 64"),
        ("tp = 0", "tp"),
        ('tp = 2\ndevice = "cuda:0"', "device must name 2 different GPUs"),
        ('tp = 2\ndevice = "cuda:1, 1"', "device must name 2 different GPUs"),
        ('device = "cuda:0,1"', "device must name one GPU.* set tp or pp"),
        (
            'device = "cuda:1"\n[[nodes.workers]]\nid = "x"\ntp = 2\ndevice = "cuda:0,1"',
            "shares some of its GPUs with x",
        ),
        ('tp = 2\nspans = ["a"]', "spans must name other nodes, each once; there are: b, c"),
        ('tp = 3\nspans = ["b"]', "TP3 cannot be divided evenly among 2 nodes"),
        ('tp = 2\nspans = ["c"]', "on loopback"),
        ("pp = 2\noverlap = true", "overlap = true is only for a worker with one rank, and PP2 has 2"),
    ],
)
def test_a_fleet_file_with_an_impossible_layout_is_refused(tmp_path, keys, message):
    hosts = {"c": "127.0.0.1", "b": "10.0.0.2", "a": "10.0.0.1"}
    nodes = "".join(f'[[nodes]]\nid = "{name}"\nurl = "http://{hosts[name]}:1"\n' for name in "bca")
    text = f'version = 1\n[[models]]\nsource = "a/b"\n{nodes}[[nodes.workers]]\nid = "w"\n{keys}\n'
    (tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(FleetFileError, match=message):
        load_fleet(tmp_path / "fleet.toml")
