"""The two things that every change of weights is made of: a node fetches a version, and a worker goes over to it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from stoker_agent.lead.crew import OutOfReachError, worker_of
from stoker_agent.lead.run import Run, together
from stoker_core.errors import StokerError
from stoker_core.report import WAITING_PHASE
from stoker_fleet.operation import Step
from stoker_fleet.orders import Assign, Fetch, Publish, StopFetch
from stoker_fleet.state import NodeStatus, State, WorkerStatus
from stoker_fleet.stored import Pull, Version

FETCH = "fetch"
_GATEWAYS_REJOIN_S = 3.0


class Target(Struct, frozen=True):
    worker: str
    node: str
    beside: bool
    broken: bool = False  # already, so its failure says nothing of the new version

    @property
    def text(self) -> str:
        return "load beside" if self.beside else "drain and swap"


class Wanted(Struct):
    """A source, and the version that it must give. The first node to fetch it settles that if it is not known."""

    source: str
    version_id: str | None = None
    weight_bytes: int = 0

    @classmethod
    def of(cls, version: Version) -> "Wanted":
        return cls(version.source, version.id, version.weight_bytes)

    @property
    def external(self) -> Version | None:
        """Its version, if that is for another engine, which fetches for itself."""
        version = Version(self.version_id or "", self.source)
        return version if version.is_external else None


def fetch_steps(nodes: Iterable[str], wanted: Wanted) -> list[Step]:
    return [] if wanted.external else [Step(node_id, FETCH) for node_id in dict.fromkeys(nodes)]


def lacks_folder(source: str, error: str) -> bool:
    return f"the model folder {source} does not exist" in error


async def fetch(run: Run, nodes: Iterable[str], wanted: Wanted) -> Version:
    """A node that lacks the folder waits for another to settle the version, and then takes that from its peers."""
    if external := wanted.external:
        return external
    node_ids, settled = list(dict.fromkeys(nodes)), asyncio.Event()
    trying = set(node_ids)

    def has_tried(node_id: str, *, fetched: bool) -> None:
        trying.discard(node_id)
        if fetched or not trying:
            settled.set()

    async def pull(step: Step) -> Pull:
        def ended(status: NodeStatus) -> list[Pull] | None:
            pulls = [pull for pull in status.store.pulls if pull.key == run.key]
            if pulls and not (pulls[0].version or pulls[0].error):
                run.show(step, pulls[0].progress)
                return None
            return pulls

        pulls: list[Pull] = []
        while not pulls:  # an agent that restarts forgets its pulls
            await run.order(step.subject, Fetch(run.key, wanted.source, wanted.version_id))
            pulls = await run.crew.until(step.subject, ended)
        return pulls[0]

    async def on_node(step: Step) -> None:
        ended = await pull(step)
        if ended.error and lacks_folder(wanted.source, ended.error):
            has_tried(step.subject, fetched=False)
            await settled.wait()
            if wanted.version_id:
                await run.order(step.subject, StopFetch(run.key))
                ended = await pull(step)
        if (version := ended.version) is None:
            raise StokerError(ended.error)
        if wanted.version_id not in (None, version.id):
            raise StokerError(
                f"{wanted.source} holds version {version.id} here, and {wanted.version_id} on another node"
            )
        wanted.version_id, wanted.weight_bytes = version.id, version.weight_bytes

    async def fetch_on(node_id: str) -> bool:
        done = await run.step(node_id, FETCH, on_node)
        has_tried(node_id, fetched=done)
        return done

    fetched = await together(map(fetch_on, node_ids))
    if not any(fetched) or wanted.version_id is None:
        raise StokerError("none of the nodes that it concerns can be reached")
    return Version(wanted.version_id, wanted.source, wanted.weight_bytes)


@dataclass(frozen=True)
class Placing:
    run: Run
    model: str
    version: Version
    drain_s: float
    back: bool = False  # it undoes another

    async def roll(self, targets: Sequence[Target], swaps_at_once: int) -> bool:
        """Loading beside costs no capacity, so those go all at once. False if no worker could be reached."""
        turns = asyncio.Semaphore(swaps_at_once)

        async def in_turn(target: Target) -> bool:
            if target.beside:
                return await self.place(target)
            async with turns:
                return await self.place(target)

        return any(await together(map(in_turn, targets)))

    async def place(self, target: Target) -> bool:
        text = f"go back to {self.version.id}" if self.back else target.text
        return await self.run.step(target.worker, text, partial(self._place, target))

    async def _place(self, target: Target, step: Step) -> None:
        run, key = self.run, self.run.key + ("-back" if self.back else "")
        if release := run.crew.release(self.model):  # or gateways that hear only this node would refuse the worker
            await run.order(target.node, Publish(release))
        await run.order(target.node, Assign(key, target.worker, self.model, self.version, target.beside, self.drain_s))

        def arrived(status: NodeStatus) -> bool | None:
            worker = worker_of(status, target.worker)
            if worker is None:
                raise StokerError("it has left the fleet")
            if worker.replacement and worker.replacement.error:
                raise (OutOfReachError if target.broken else StokerError)(worker.replacement.error)
            if worker.replacement:
                run.show(step, worker.replacement.progress)
                return None
            if (worker.model, worker.version) != (self.model, self.version.id):
                raise StokerError(f"it runs version {worker.version} of {worker.model}")
            if not self.back and worker.report:
                run.show(step, None)
                phases_s = worker.report.start_phases_s.items()  # its own clock is finer than these polls
                step.phases_s = {"draining" if phase == WAITING_PHASE else phase: s for phase, s in phases_s}
            return True

        await run.crew.until(target.node, arrived)
        if self.back and not target.broken:
            await self._wait_until_serving(target)

    async def _wait_until_serving(self, target: Target) -> None:
        """After a swap that failed, the old version must load again, and gateways hold requests only until the end."""

        async def until(holds: Callable[[WorkerStatus], object]) -> None:
            def probe(status: NodeStatus) -> bool | None:
                worker = worker_of(status, target.worker)
                return True if worker is None or holds(worker) else None

            await self.run.crew.until(target.node, probe)

        await until(lambda worker: worker.state is not State.LOADING or worker.crashes)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GATEWAYS_REJOIN_S):
                await until(
                    lambda worker: worker.state is not State.DRAINING and worker.report and worker.report.gateways
                )
