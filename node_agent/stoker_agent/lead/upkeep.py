"""Between operations: brings nodes that were away into line with what was decided meanwhile."""

import asyncio
import logging
import time
from collections.abc import Iterator

from stoker_agent.lead.crew import Crew
from stoker_agent.lead.operations import Operations
from stoker_agent.lead.propose_weights import propose_catching_up
from stoker_agent.lead.run import KEY_PREFIX
from stoker_core.errors import StokerError
from stoker_fleet.operation import LEAD, OperationState, Reload
from stoker_fleet.orders import Instruction, Publish, StopFetch
from stoker_fleet.release import Release
from stoker_fleet.state import SERVING_STATES, NodeStatus, State, WorkerStatus

log = logging.getLogger(__name__)

RETRY_AFTER_FAILURE_S = 300.0


async def keep_up(crew: Crew, operations: Operations) -> None:
    nodes = [node.status for node in crew.view().nodes if node.status and not node.stale]
    releases = [release for model in crew.config.models if (release := crew.release(model.name))]
    for release in releases:
        try:
            _catch_up(release, nodes, operations)
        except StokerError as error:
            log.warning("%s", error)
    news = [(node.id, each) for node in nodes for each in _news_for(node, crew.epoch, releases, operations.keys)]
    await asyncio.gather(*(crew.mention(node_id, instruction) for node_id, instruction in news))


def _news_for(node: NodeStatus, epoch: int, releases: list[Release], keys: set[str]) -> Iterator[Instruction | None]:
    if node.epoch < epoch:
        yield None
    yield from (Publish(release) for release in releases if release not in node.releases)
    pulls = (pull.key for pull in node.store.pulls)
    yield from (StopFetch(key) for key in pulls if key.startswith(KEY_PREFIX) and key not in keys)


def _catch_up(release: Release, nodes: list[NodeStatus], operations: Operations) -> None:
    if release.candidate or operations.holder(release.model):
        return
    behind = [
        worker
        for node in nodes
        if release in node.releases
        for worker in node.workers
        if worker.model == release.model and _is_behind(worker, release.current.id)
    ]
    if behind and not _failed_lately(release.model, operations):
        proposal = propose_catching_up(release.model, release.current, behind)
        reason = f"another version runs on {', '.join(worker.id for worker in behind)}"
        operations.begin(Reload(release.model, release.current.source), proposal, LEAD, reason)


def _is_behind(worker: WorkerStatus, version_id: str) -> bool:
    if worker.retiring or worker.version == version_id:
        return False
    if worker.state in SERVING_STATES:
        return True
    # One that is down may only lack its files, so it is tried once. More tries would keep operators from the model.
    tried = worker.replacement is not None and worker.replacement.version == version_id
    return worker.state is State.DOWN and not tried


def _failed_lately(model: str, operations: Operations) -> bool:
    return any(
        (operation.actor, operation.change.model) == (LEAD, model)
        and operation.state is not OperationState.DONE
        and time.time() - (operation.ended_at or 0) < RETRY_AFTER_FAILURE_S
        for operation in operations.recent()
    )
