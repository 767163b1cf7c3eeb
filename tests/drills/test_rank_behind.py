"""One rank of a real worker freezes or leaves out a collective, and the others wait for it for ever."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from stoker_fleet.state import State
from support.fleet import is_running
from support.keyboard import live_console
from support.own_fleet import own_fleet
from support.streams import continuous_streams

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


async def test_the_console_names_the_rank_and_the_whole_group_restarts(tiny_model, tmp_path):
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/faulty_rank"), "STOKER_TEST_FAULTS": str(tmp_path)}
    faults = [
        (2, lambda pid: os.kill(pid, signal.SIGSTOP), "rank 2 is behind", "its process is frozen"),
        (1, lambda pid: (tmp_path / f"skip-{pid}").touch(), "rank 1 is out of step", "it has passed a collective"),
    ]
    with own_fleet(tmp_path, [tiny_model], [[{"tp": 2, "pp": 2}, {}]], env) as fleet:
        fleet.wait_until_routed(2)
        # On leaving, this checks that every stream, moved or not, gave the reference's text.
        with continuous_streams(fleet, tiny_model):
            async with live_console(fleet.file) as operator:

                def worker():
                    return next(each for each in operator.source.view().workers if each.id == "w00")

                for rank, fault, summary, cause in faults:
                    await operator.until(lambda _: worker().state is State.READY and worker().report.running)
                    group = [each.pid for each in worker().report.ranks]
                    fault(group[rank])
                    await operator.sees(f"w00 STALLED: {summary}")
                    assert cause in operator.source.view().open_incidents[0].cause
                    await operator.until(lambda _: not worker().report.running)  # its streams have moved
                    assert (await asyncio.to_thread(fleet.run, "restart", "w00", "--yes")).returncode == 0
                    await operator.until(lambda _, old=group: worker().state is State.READY and worker().pid != old[0])
                    assert not any(map(is_running, group))
                    await operator.until(lambda _: not operator.source.view().open_incidents)
