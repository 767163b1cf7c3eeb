"""A real node whose volume has too little room."""

import os
import signal

import pytest

from support.fleet import eventually, fleet_up

pytestmark = pytest.mark.full


def test_a_resize_is_refused_but_an_agent_comes_back_to_its_workers(tmp_path, tiny_model):
    with fleet_up(tmp_path, tiny_model, "--mixed", 1, "--kv-device", "1MiB", "--kv-disk", "8MiB") as fleet:
        before = fleet.status()
        refused = fleet.run("cache", "resize", "--tier", "disk", "--size", "1000PB", "--dry-run")
        assert refused.returncode == 1 and "node-0: the cache would overcommit the volume" in refused.stderr

        fleet.file.write_text(fleet.file.read_text().replace(f"kv_disk = {8 * 2**20}", 'kv_disk = "1000PB"'))
        os.kill(before["nodes"][0]["pid"], signal.SIGTERM)
        eventually(lambda: fleet.workers()["worker-0"]["kv"]["budget"]["disk_bytes"] == 10**18, "the new budget")
        assert fleet.workers()["worker-0"]["pid"] == before["workers"][0]["pid"]
        assert "warning: the cache would overcommit the volume" in fleet.log("node-0", "agent")
