"""Runs a local fleet's node agents, as systemd would on real hosts."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Self

from stoker_agent.host.processes import STOP_GRACE_S
from stoker_agent.host.supervisor import Backoff
from stoker_agent.node import stop_leftovers
from stoker_agent.placement import node_directory, state_root
from stoker_agent.store import open_store
from stoker_console.local.layout import LocalFleet
from stoker_core.errors import StokerError
from stoker_fleet.config import AGENT_ID

_SIMULATION_LOG = "simulation.log"


class LocalAgents:
    """Each agent stops its node when its stdin closes, so not even SIGKILL of this process leaves a fleet behind."""

    def __init__(self, fleet: LocalFleet, stop: asyncio.Event) -> None:
        """`stop` is set once `stoker down` has stopped every agent."""
        self._fleet = fleet
        self._stop = stop
        self._closing = asyncio.Event()
        self.failure: str | None = None  # of the last agent that gave up by itself

    async def __aenter__(self) -> Self:
        config = self._fleet.config
        node_ids = [None] if config.simulation else [node.id for node in config.nodes]
        self._running = asyncio.gather(*map(self._keep_running, node_ids))
        self._running.add_done_callback(lambda _: self._stop.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        await self._running

    async def _keep_running(self, node_id: str | None) -> None:
        """With no `node_id`, the one process that runs all of a simulated fleet's agents."""
        root = state_root(self._fleet.config)
        log_file = node_directory(root, node_id) / f"{AGENT_ID}.log" if node_id else root / _SIMULATION_LOG
        subject = f"the agent of {node_id}" if node_id else "the simulation"
        backoff = Backoff()
        while not self._closing.is_set():
            started_s = time.monotonic()
            try:
                log_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                status = await self._run_once(node_id, log_file)
                if status == 0:
                    return
                if status > 0:
                    last_line = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
                    self.failure = f"{subject} failed: {last_line.removeprefix('stoker: ')}"
            except OSError as error:
                self.failure = f"{subject} cannot start: {error}"
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), backoff.pause_after(time.monotonic() - started_s))
        for each in [node_id] if node_id else [node.id for node in self._fleet.config.nodes]:
            with suppress(StokerError), open_store(node_directory(root, each)) as store:
                await stop_leftovers(store)

    async def _run_once(self, node_id: str | None, log_file: Path) -> int:
        command = [
            "agent",
            "--fleet",
            str(self._fleet.file),
            *(["--node", node_id] if node_id else []),
            "--stop-with-stdin",
        ]
        with log_file.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "stoker_console", *command),
                stdin=PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert process.stdin is not None
        exited, closing = asyncio.create_task(process.wait()), asyncio.create_task(self._closing.wait())
        await asyncio.wait([exited, closing], return_when=asyncio.FIRST_COMPLETED)
        closing.cancel()
        process.stdin.close()
        await asyncio.wait([exited], timeout=STOP_GRACE_S + 3)
        if not exited.done():
            process.kill()
        return await exited
