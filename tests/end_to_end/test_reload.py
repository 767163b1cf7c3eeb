"""Real weights replaced under continuous streams, with `transformers` saying what each version should answer."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import write_tiny_checkpoint
from support.fleet import DEADLINE_S, eventually, fleet_up
from support.streams import PROMPTS, UNHURRIED, answer, continuous_streams, do, reference_text

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture(scope="module")
def other_family(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", seed=2, num_hidden_layers=3)


def assert_serves(fleet, checkpoint):
    for prompt in PROMPTS[:2]:
        assert answer(fleet, prompt) == reference_text(checkpoint, prompt)


def operations(fleet):
    listing = fleet.run("operations", "--json")
    return json.loads(listing.stdout)["operations"] if listing.returncode == 0 else []


def wait_for_a_stored_copy(fleet):
    version = fleet.workers()["worker-0"]["version"]
    eventually(lambda: version in fleet.run("models", "--json").stdout, "the store's copy")


def test_the_same_path_with_new_files_is_a_new_version_and_bad_files_change_nothing(tmp_path, tiny_model, retrained):
    path = shutil.copytree(tiny_model, tmp_path / "model")
    weights = path / "model.safetensors"
    with fleet_up(tmp_path / "state", path, "--max-wait", 120, env=UNHURRIED) as fleet:
        wait_for_a_stored_copy(fleet)
        with continuous_streams(fleet, tiny_model):
            weights.write_bytes(weights.read_bytes()[:5000])
            refused = fleet.run("reload", path, "--yes")
            assert refused.returncode == 1 and "model.safetensors" in refused.stderr

            tensors = load_file(retrained / weights.name)
            tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = float("nan")
            save_file(tensors, weights)
            failed = fleet.run("reload", path, "--yes")
            assert failed.returncode == 1 and "NaN" in failed.stderr

        weights.write_bytes((retrained / weights.name).read_bytes())
        with continuous_streams(fleet, tiny_model, retrained):
            do(fleet, "reload", path)
        assert_serves(fleet, retrained)  # both pools had these prompts in their caches
        assert "already serves" in do(fleet, "reload", path)

        shutil.rmtree(path)
        do(fleet, "rollback")
        assert_serves(fleet, tiny_model)
        assert [each["state"] for each in operations(fleet)] == ["failed", "done", "done", "done"]
        fleet.wait_until_nothing_is_held()


def test_the_only_worker_swaps_while_requests_wait_and_a_restart_keeps_its_version(tmp_path, tiny_model, other_family):
    path = shutil.copytree(other_family, tmp_path / "model")
    with fleet_up(tmp_path / "state", tiny_model, "--mixed", 1, "--max-wait", 0, env=UNHURRIED) as fleet:
        with continuous_streams(fleet, tiny_model, other_family):
            assert "wait while the only worker swaps" in do(fleet, "reload", path, "--swap")
        shutil.rmtree(path)
        do(fleet, "restart", "worker-0")
        assert_serves(fleet, other_family)


@pytest.mark.timeout(900)  # it takes minutes on a slow host, and each of its waits has a deadline of its own
def test_ten_reloads_are_not_noticed_and_outlast_the_operator_and_the_lead(
    tmp_path, tiny_model, retrained, other_family
):
    checkpoints = [tiny_model, retrained, other_family]
    with fleet_up(tmp_path, tiny_model, env=UNHURRIED) as fleet:
        with continuous_streams(fleet, *checkpoints):
            for number in range(1, 11):
                checkpoint, flags = checkpoints[number % 3], ["--swap"] if number % 2 else []
                if number < 9:
                    do(fleet, "reload", checkpoint, *flags)
                else:
                    reload_while_killing_the_command_and_the_lead(fleet, number, checkpoint, flags)
                assert_serves(fleet, checkpoint)
        fleet.wait_until_nothing_is_held()
        eventually(lambda: len([p for p in fleet.family.members() if "stoker_engine" in p.cmdline()]) == 2)
        assert fleet.metric("stoker_requests_total") == fleet.metric("stoker_requests_total", outcome="completed")


def reload_while_killing_the_command_and_the_lead(fleet, number, checkpoint, flags):
    def under_way():
        assert command.poll() is None
        return fleet.ask_agent("node-0", "/v1/status")["workers"][0]["replacement"]

    status = fleet.status()
    command = fleet.family.start(
        "reload", checkpoint, *flags, "--yes", "--fleet", fleet.file, stdout=subprocess.DEVNULL
    )
    eventually(under_way)
    command.kill()
    command.wait(DEADLINE_S)
    os.kill(status["nodes"][0]["pid"], signal.SIGKILL)
    ended = eventually(lambda: [each for each in operations(fleet) if each["id"] == number and each["ended_at"]])
    assert ended[0]["state"] == "done"
    assert fleet.status()["nodes"][0]["pid"] != status["nodes"][0]["pid"]
