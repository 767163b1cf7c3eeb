"""The plan shows what the cache takes of a node, and nothing starts that would overcommit its host."""

import os
import shutil

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from stoker_agent.cache import capacity
from stoker_console.cli import build_app
from stoker_core.host import total_memory_bytes
from stoker_core.network import listen
from stoker_fleet.config import ByteCount, ClusterCacheEntry, SimulationEntry
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import stoker

MIB = 2**20


def write_fleet(folder, nodes, workers, node_keys="", worker_keys=""):
    text = 'version = 1\nstate_dir = "."\n[[models]]\nsource = "org/model"\n'
    for node in range(nodes):
        text += f'[[nodes]]\nid = "n{node}"\nurl = "http://127.0.0.1:{node + 1}"\n{node_keys}\n'
        text += "".join(f'[[nodes.workers]]\nid = "w{node}-{each}"\n{worker_keys}\n' for each in range(workers))
    (folder / "token").write_text("0123456789abcdef")
    (folder / "fleet.toml").write_text(text)
    return load_fleet(folder / "fleet.toml")


@pytest.fixture
def ten_mib_free(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=10 * MIB)
    monkeypatch.setattr(capacity.shutil, "disk_usage", lambda _: usage)


def test_the_plan_shows_the_total_of_eight_workers_on_one_volume(tmp_path):
    write_fleet(tmp_path, 1, 8, 'kv_disk = "8MiB"')
    result = CliRunner().invoke(build_app("check"), ["check", str(tmp_path / "fleet.toml")])
    assert result.exit_code == 0 and "warning" not in result.output
    assert "n0: disk tier of 8 MiB in all, 1 MiB for each of 8 workers" in result.output


def test_eight_workers_that_each_would_fit_alone_are_refused_together(tmp_path):
    half = shutil.disk_usage(tmp_path).free // 2
    result = stoker("up", "--mixed", 8, "--kv-disk", half, "--port", 0, "--state-dir", tmp_path, "--model", tmp_path)
    assert result.returncode == 1 and "would overcommit the volume of" in result.stderr
    assert "for node-0's disk tier" in result.stderr and "for 4 more" in result.stderr
    assert not (tmp_path / "nodes").exists()


def test_an_agent_refuses_to_overcommit(tmp_path):
    write_fleet(tmp_path, 1, 8, 'kv_disk = "1000PB"')
    config = (tmp_path / "fleet.toml").read_text()
    with listen("127.0.0.1") as free:
        port = free.getsockname()[1]
    (tmp_path / "fleet.toml").write_text(config.replace(':1"', f':{port}"'))
    result = stoker("agent", "--fleet", tmp_path / "fleet.toml")
    assert result.returncode == 1 and "it needs 888 PiB for n0's disk tier" in result.stderr
    assert not list(tmp_path.glob("nodes/n0/*.log"))


def test_what_the_cache_already_holds_counts_as_room(tmp_path, ten_mib_free):
    fleet = write_fleet(tmp_path, 2, 1, 'kv_disk = "6MiB"\nkv_disk_dirs = ["volume"]')
    assert "it needs 12 MiB in all" in capacity.shortage(fleet, fleet.nodes[0])
    (tmp_path / "volume" / "n1").mkdir(parents=True)
    (tmp_path / "volume" / "not-ours").write_bytes(os.urandom(3 * MIB))
    assert capacity.shortage(fleet, fleet.nodes[0])
    (tmp_path / "volume" / "n1" / "segment").write_bytes(os.urandom(3 * MIB))
    assert capacity.shortage(fleet, fleet.nodes[0]) is None


def test_the_cluster_ssd_counts_and_other_hosts_do_not(tmp_path, ten_mib_free):
    fleet = write_fleet(tmp_path, 2, 1, 'kv_disk = "4MiB"')
    assert capacity.shortage(fleet, fleet.nodes[0]) is None
    fleet = replace(fleet, cluster_cache=ClusterCacheEntry("a.example:1", "", ByteCount(MIB), ByteCount(2 * MIB)))
    assert "2 MiB for n0's cluster SSD" in capacity.shortage(fleet, fleet.nodes[0])
    apart = replace(fleet, nodes=(fleet.nodes[0], replace(fleet.nodes[1], url="http://b.example:1")))
    assert capacity.shortage(apart, apart.nodes[0]) is None


def test_host_tiers_must_fit_the_ram_together_unless_simulated(tmp_path):
    fleet = write_fleet(tmp_path, 2, 4, worker_keys=f"kv_host = {total_memory_bytes() // 7}")
    assert "overcommit this host's RAM" in capacity.shortage(fleet, fleet.nodes[0])
    assert capacity.shortage(replace(fleet, nodes=fleet.nodes[:1]), fleet.nodes[0]) is None
    assert capacity.shortage(replace(fleet, simulation=SimulationEntry()), fleet.nodes[0]) is None


def test_a_file_where_a_folder_should_be_is_named(tmp_path):
    fleet = write_fleet(tmp_path, 1, 1, 'kv_disk = "1MiB"\nkv_disk_dirs = ["token"]')
    assert f"{tmp_path / 'token'} is not a folder" in capacity.shortage(fleet, fleet.nodes[0])
