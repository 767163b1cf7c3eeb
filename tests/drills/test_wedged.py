"""Healthy but wedged: a real worker's step hangs while its listener answers."""

import asyncio
import json
from pathlib import Path

import psutil
import pytest

from stoker_fleet.state import State
from support.fleet import fleet_up, is_running
from support.keyboard import live_console
from support.streams import continuous_streams

pytestmark = pytest.mark.full


async def test_a_wedged_worker_is_found_read_and_restarted(tiny_model, tmp_path):
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty_engine"), "STOKER_TEST_FAULTS": str(tmp_path)}
    with fleet_up(tmp_path / "fleet", tiny_model, "--mixed", 2, "--max-wait", 120, env=env) as fleet:
        before = fleet.workers()["worker-1"]
        group = [before["pid"], *(child.pid for child in psutil.Process(before["pid"]).children(recursive=True))]
        # On leaving, this checks that every stream, moved or not, gave the reference's text.
        with continuous_streams(fleet, tiny_model):
            async with live_console(fleet.file) as operator:

                def worker():
                    return next(each for each in operator.source.view().workers if each.id == "worker-1")

                (tmp_path / f"stuck-{before['pid']}").touch()
                await operator.sees("worker-1 STALLED: ")
                assert worker().state is State.STALLED and not worker().error.startswith("0 running")
                await asyncio.to_thread(fleet.wait_until_routed, 1)

                await operator.press("enter", sees="running, and no progress for")
                assert "worker-1" in operator.screen()
                await operator.press("l", sees="Thread 0x")
                stacks = Path(worker().stacks_file).read_text()
                assert 'sitecustomize.py", line' in stacks  # where the step hangs

                await operator.press("R", sees="stoker restart worker-1")
                await operator.pilot.press("y")
                await operator.until(lambda _: worker().state is State.READY and worker().pid != before["pid"])
                await operator.until(lambda _: not operator.source.view().open_incidents)
                journal = "\n".join(each.text for each in operator.source.view().events if each.subject == "worker-1")

        steps = ("stalled: ", "saved its stacks", "restart asked for", "restarting as asked", "their memory is free")
        assert sorted(steps, key=journal.index) == list(steps)
        assert not any(map(is_running, group))
        incidents = json.loads(fleet.run("incidents", "--json").stdout)["incidents"]
        assert [(each["kind"], each["subject"]) for each in incidents] == [("stalled_worker", "worker-1")]
        fleet.wait_until_routed(2)
