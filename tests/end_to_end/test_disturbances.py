"""A real fleet under continuous streams while its workers are moved, drained, restarted, frozen and killed."""

import os
import random
import signal
import time
from pathlib import Path

import openai
import pytest

from stoker_core.protocol import Role
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import eventually, fleet_up, on_its_own_loop
from support.streams import PROMPTS, continuous_streams, do, start

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def running_fleet(tiny_model, tmp_path_factory):
    faults = tmp_path_factory.mktemp("faults")
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty_engine"), "STOKER_TEST_FAULTS": str(faults)}
    flags = ("--prefill", 1, "--decode", 2, "--max-wait", 120)
    with fleet_up(tmp_path_factory.mktemp("fleet"), tiny_model, *flags, env=env) as fleet:
        fleet.checkpoint, fleet.faults = tiny_model, faults
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    running_fleet.wait_until_routed(3)
    yield running_fleet
    running_fleet.wait_until_nothing_is_held()


def states(fleet):
    return [worker["state"] for worker in fleet.workers().values()]


async def set_role(fleet, worker_id, role):
    async with connect(load_fleet(fleet.file)) as client:
        view = await client.refresh()
        await client.set_role(next(each for each in view.workers if each.id == worker_id), Role(role))


def test_a_drain_moves_a_stream_with_its_kv(fleet):
    stream = start(fleet, PROMPTS[0], max_tokens=4000)
    source = stream.response.headers["x-stoker-decode"]
    (target,) = {"worker-1", "worker-2"} - {source}
    before = fleet.workers()
    do(fleet, "drain", source)
    after = fleet.workers()
    assert (after[source]["state"], after[source]["kv"]["held_blocks"], after[target]["running"]) == ("cordoned", 0, 1)
    assert after[target]["kv"]["received_bytes"] > before[target]["kv"]["received_bytes"]
    assert [w["prefilled_tokens"] for w in after.values()] == [w["prefilled_tokens"] for w in before.values()]
    stream.close()
    do(fleet, "uncordon", source)
    assert states(fleet) == ["ready"] * 3


def test_drains_and_restarts_are_not_noticed(fleet):
    before = fleet.workers()
    with continuous_streams(fleet, fleet.checkpoint):
        for worker in before:
            do(fleet, "drain", worker)
            do(fleet, "uncordon", worker)
        do(fleet, "restart", "worker-1")
        do(fleet, "restart", "node-0")
    after = fleet.workers()
    assert [after[worker]["pid"] != before[worker]["pid"] for worker in before] == [True, True, False]
    assert states(fleet) == ["ready"] * 3


def test_a_cordon_survives_the_loss_of_agent_and_worker_and_the_last_worker_needs_the_name(fleet):
    do(fleet, "cordon", "node-1")
    before = fleet.status()
    os.kill(before["nodes"][1]["pid"], signal.SIGKILL)
    os.kill(before["workers"][1]["pid"], signal.SIGKILL)
    eventually(lambda: (worker := fleet.workers()["worker-1"])["state"] == "cordoned" and worker["pid"])
    assert fleet.workers()["worker-1"]["pid"] != before["workers"][1]["pid"]
    assert fleet.status()["nodes"][1]["state"] == "cordoned"
    assert "stoker uncordon node-1" in fleet.run("uncordon", "worker-1", "--yes").stderr

    assert "decode pool will be empty" in do(fleet, "cordon", "worker-2")
    with start(fleet, PROMPTS[0]) as stream:
        assert stream.response.headers["x-stoker-decode"] == "worker-0"
    for flags in (["--yes"], ["--confirm", "another"]):
        refused = fleet.run("drain", "worker-0", *flags)
        assert (refused.returncode, "--confirm model" in refused.stderr) == (1, True)
    assert fleet.run("drain", "worker-0", "--confirm", "model").returncode == 0
    assert states(fleet) == ["cordoned"] * 3
    for node in ("node-0", "node-1", "node-2"):
        do(fleet, "uncordon", node)


def test_a_stuck_step_shows_as_stalled_while_its_listener_answers(fleet):
    stuck = fleet.faults / f"stuck-{fleet.workers()['worker-0']['pid']}"
    with continuous_streams(fleet, fleet.checkpoint):
        stuck.touch()
        worker = eventually(lambda: (worker := fleet.workers()["worker-0"])["state"] == "stalled" and worker)
        assert "no progress for" in worker["error"]
        fleet.wait_until_routed(2)
        do(fleet, "restart", "worker-0")


@pytest.mark.timeout(900)  # it takes minutes on a slow host, and each of its waits has a deadline of its own
def test_fifty_role_changes_and_a_kill_and_a_freeze_of_each_role_are_not_noticed(fleet):
    chance = random.Random(0)
    with continuous_streams(fleet, fleet.checkpoint):
        roles = {worker_id: worker["role"] for worker_id, worker in fleet.workers().items()}
        for _ in range(50):
            worker = chance.choice(list(roles))
            roles[worker] = chance.choice([role for role in ("prefill", "decode", "mixed") if role != roles[worker]])
            on_its_own_loop(set_role(fleet, worker, roles[worker]))
            eventually(lambda: {name: each["role"] for name, each in fleet.workers().items()} == roles)
            time.sleep(0.5)  # for requests to arrive under the new roles
        for worker, role in zip(roles, ("prefill", "decode", "mixed"), strict=True):
            do(fleet, "role", worker, role)
        for worker in roles:
            for number in (signal.SIGKILL, signal.SIGSTOP):
                os.kill(pid := fleet.workers()[worker]["pid"], number)
                fleet.wait_until_routed(2)
                if number is signal.SIGSTOP and worker != "worker-2":  # the last is left for its agent to restart
                    os.kill(pid, signal.SIGCONT)
                fleet.wait_until_routed(3)
    assert "restarting after 30 s of stall" in fleet.log("node-2", "agent")
    do(fleet, "role", "worker-2", "decode")


def test_a_request_that_kills_workers_fails_and_no_other_does(fleet):
    with (
        continuous_streams(fleet, fleet.checkpoint),
        pytest.raises(openai.UnprocessableEntityError, match="running alone"),
    ):
        start(fleet, [255] * 20)
    fleet.wait_until_routed(3)
