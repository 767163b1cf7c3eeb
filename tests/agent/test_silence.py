"""When an agent calls a process stalled that has never answered."""

from types import SimpleNamespace

import aiohttp
import pytest

from stoker_agent.host.supervisor import NodeContext, Program
from stoker_agent.store import open_store
from stoker_agent.workers.process import WorkerProcess
from stoker_fleet.state import State


class NoAnswers:
    def request(self, *_, **__):
        raise aiohttp.ServerTimeoutError


@pytest.mark.parametrize(
    ("started_s_ago", "is_asked", "state"),
    [(30, True, State.LOADING), (61, True, State.STALLED), (61, False, State.LOADING)],
    ids=["a slow import", "a minute of silence", "the agent was held up itself"],
)
async def test_a_starting_worker_may_be_silent_for_a_minute(tmp_path, started_s_ago, is_asked, state):
    with open_store(tmp_path) as store:
        program = Program("worker", "unused", None, "settings", "127.0.0.1")
        worker = WorkerProcess(program, None, NodeContext(tmp_path, store, "token", lambda: None, None), NoAnswers())
        worker.supervisor.process = SimpleNamespace(pid=7, alive=True)
        worker.supervisor.started_s -= started_s_ago
        if is_asked:
            await worker.poll()
        assert worker.state is state
        assert state is State.LOADING or worker.stall_reason.startswith("it has not answered for ")
