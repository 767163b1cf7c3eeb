"""Has workers take back their leaked KV blocks, and journals what they found."""

import asyncio

import aiohttp

from stoker_agent.host.polling import call
from stoker_agent.node import Node
from stoker_agent.workers.process import WorkerProcess
from stoker_core.cache_report import Reclaimed
from stoker_core.errors import StokerError
from stoker_core.words import counted
from stoker_fleet.action import Action
from stoker_fleet.client.agent_link import LINK_ERRORS, describe_failure
from stoker_fleet.event import by
from stoker_fleet.state import SERVING_STATES


async def reclaim(node: Node, session: aiohttp.ClientSession, action: Action) -> None:
    """A worker that fails keeps no other from it. Raises `StokerError`, naming each that did."""
    subject = action.worker or action.node
    if action.node != node.id:
        raise StokerError(f"{node.id} has no {subject!r}")
    if action.worker:
        node.worker(action.worker).check_incarnation(action.incarnation)
    processes = [
        (worker_id, process)
        for worker_id in ([action.worker] if action.worker else node.workers)
        for process in node.worker(worker_id).generations.processes
        if process.state in SERVING_STATES and not node.worker(worker_id).kind.is_external
    ]
    if not processes:
        raise StokerError(f"nothing is serving on {subject} with Stoker's own engine, so it holds no KV to reclaim")

    async def reclaim_on(worker_id: str, process: WorkerProcess) -> str | None:
        try:
            found = await call(session, "POST", f"{process.url}/v1/cache/reclaim", Reclaimed)
        except LINK_ERRORS as error:
            return f"{worker_id}: {describe_failure(error)}"
        if found.blocks or found.leases:
            node.store.journal(worker_id, _describe(found), action.actor)
        return None

    node.store.journal(subject, f"reclaim asked for{by(action.actor)}", action.actor)
    failures = await asyncio.gather(*(reclaim_on(*pair) for pair in processes))
    node.announce()
    if any(failures):
        raise StokerError("; ".join(filter(None, failures)))


def _describe(found: Reclaimed) -> str:
    blocks = counted(found.blocks, "leaked KV block")
    leases = f" and {counted(found.leases, 'expired lease')}" if found.leases else ""
    return f"reclaimed {blocks}{leases}; a leak is a bug, so please report it"
