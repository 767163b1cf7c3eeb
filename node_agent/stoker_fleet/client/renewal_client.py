"""Takes a fleet to a new fleet file or to new code, one node at a time. Run again, it goes on where it stopped."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from stoker_core.errors import StokerError
from stoker_fleet import renewal as wire
from stoker_fleet.client.agent_link import AgentLink, UnreachableError
from stoker_fleet.client.agents import each, listed
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.renewal import NodePlan, Progress, Renewal
from stoker_fleet.state import SERVING_STATES, State
from stoker_fleet.view import FleetView

_PLAN_TIMEOUT_S = 20.0
_AGENT_RETURN_S = 120.0  # after its drain
_LOADING_WAIT_S = 1800.0
_POLL_S = 0.2


@dataclass
class FleetPlan:
    steps: list[NodePlan] = field(default_factory=list)  # in the order in which they are taken
    absent: dict[str, str] = field(default_factory=dict)  # why each node that is to stay cannot be asked
    gone: list[str] = field(default_factory=list)  # nodes that are removed, and do not answer
    warnings: list[str] = field(default_factory=list)

    @property
    def changes(self) -> list[str]:
        return list(dict.fromkeys(change for step in self.steps for change in step.changes))


class Renewer:
    def __init__(self, client: FleetClient, renewal: Renewal) -> None:
        """The client is that of the new file."""
        self._client, self._renewal = client, renewal
        self._links = {node.id: client.link(node.id) for node in client.config.nodes}
        self._staying = set(self._links)

    async def plan(self) -> FleetPlan:
        """Each agent checks the file on its own host. Raises `StokerError` if any refuses it."""
        plan, view = FleetPlan(), await self._client.refresh()
        plans = await self._ask_all(list(self._links), plan)
        if not plans:
            raise StokerError(f"no node agent answers; {next(iter(plan.absent.values()))}. Is the fleet running?")
        any_link = self._links[plans[0].node]
        others = {node: url for each in plans for node, url in each.nodes.items() if node not in self._staying}
        if others and self._renewal.text is None:
            raise StokerError(f"the fleet has {', '.join(others)}, and the file does not: run `stoker apply` first")
        self._links |= {node: any_link.to(node, url) for node, url in others.items()}
        plans += await self._ask_all(list(others), plan)
        await asyncio.gather(*(self._links[node].refresh() for node in others))
        # Those that leave go first, while the others' files still name them, so that a second run finds them too.
        plan.steps = sorted((p for p in plans if p.needed), key=lambda p: (not p.leaves, p.node == view.lead_id))
        self._weigh(plan)
        return plan

    async def carry_out(self, plan: FleetPlan, report: Callable[[str], None]) -> None:
        for number, step in enumerate(plan.steps):
            try:
                await self._renew(step)
            except StokerError as error:
                later = ", ".join(each.node for each in plan.steps[number + 1 :])
                raise StokerError(f"{step.node}: {error}" + (f". Not touched: {later}" if later else "")) from error
            report(f"{step.node} {'has left' if step.leaves else 'is done'}.")

    async def _ask_all(self, nodes: list[str], plan: FleetPlan) -> list[NodePlan]:
        async def ask(node: str) -> NodePlan | None:
            try:
                return await self._links[node].ask(wire.PLAN_PATH, self._renewal, NodePlan, _PLAN_TIMEOUT_S)
            except UnreachableError as error:
                if self._links[node].status:
                    why = "its agent answers, but takes no fleet file; restart one of an earlier release by hand"
                    raise StokerError(f"{node}: {why}") from error
                if node in self._staying:
                    plan.absent[node] = str(error)
                else:
                    plan.gone.append(node)
                return None
            except StokerError as error:
                raise StokerError(f"{node}: {error}") from error

        plans, refusals = await each(map(ask, nodes))
        if refusals:
            raise StokerError(f"nothing was changed: {listed(refusals)}")
        return [each for each in plans if each]

    def _weigh(self, plan: FleetPlan) -> None:
        if self._client.config.watch_only:  # no request passes through what restarts
            return
        statuses = [link.status for link in self._links.values() if link.status]
        ready = {w.id: w.model for status in statuses for w in status.workers if w.state is State.READY}
        homes = {worker.id: status.id for status in statuses for worker in status.workers}
        gateways = {status.id for status in statuses if status.gateway and status.gateway.state is State.READY}
        wanted = {worker.model for node in self._client.config.nodes for worker in node.workers}
        for step in plan.steps:
            ending = {*step.restarts, *step.stops}
            # A node that this same change adds is not yet known to the gateways.
            covered = {model for worker, model in ready.items() if worker not in ending and homes[worker] in step.nodes}
            for model in sorted(wanted & {ready[worker] for worker in ending & ready.keys()} - covered):
                if step.leaves:
                    remedy = "start its other workers with one apply, and remove the node with the next"
                    raise StokerError(f"nothing was changed: {step.node} has the last workers of {model}; {remedy}")
                waiting = "streams pause, and requests that wait longer than max_wait_s fail"
                plan.warnings.append(f"{step.node} has the last workers of {model}: until they are back, {waiting}.")
            if step.ends_gateway and gateways == {step.node}:
                plan.warnings.append(f"{step.node} has the only gateway: it refuses connections while it is away.")
            ready = {worker: model for worker, model in ready.items() if worker not in step.stops}
            gateways -= {step.node} if step.leaves else set()

    async def _renew(self, step: NodePlan) -> None:
        link = self._links[step.node]
        routes = _routes(await self._client.refresh())
        broken = {w.id for w in link.status.workers if w.state not in SERVING_STATES} if link.status else set()
        before = await link.ask(wire.START_PATH, self._renewal, Progress, _PLAN_TIMEOUT_S)
        deadline_s = time.monotonic() + self._renewal.settle_s + self._renewal.drain_s + _AGENT_RETURN_S
        while not await self._has_ended(link, before, step):
            if time.monotonic() > deadline_s:
                raise StokerError("its agent has not come back; see its log. Its old file is kept, as FILE.previous")
            await asyncio.sleep(_POLL_S)
        if step.leaves:
            return
        deadline_s = time.monotonic() + _LOADING_WAIT_S
        # A new adapter does not mend a server that is only watched.
        excused = broken if self._client.config.watch_only else broken - {*step.restarts}
        while waiting := _not_back(await self._client.refresh(), step, excused, routes):
            if time.monotonic() > deadline_s:
                raise StokerError(f"{', '.join(waiting)} did not serve within {_LOADING_WAIT_S:g} s")
            await asyncio.sleep(_POLL_S)
        if step.ends_gateway:
            await asyncio.sleep(self._renewal.settle_s)  # the load balancer must take it back before the next goes

    async def _has_ended(self, link: AgentLink, before: Progress, step: NodePlan) -> bool:
        with suppress(UnreachableError):
            now = await link.ask(wire.PROGRESS_PATH, None, Progress)
            if now.error:
                raise StokerError(now.error)
            return now.life != before.life
        return step.leaves


def _routes(view: FleetView) -> dict[str, list[str]]:
    """The workers that each gateway is connected to, by its node."""
    gateways = {node.id: node.status.gateway for node in view.nodes if node.status and not node.error}
    return {node: gateway.report.workers for node, gateway in gateways.items() if gateway and gateway.report}


def _not_back(view: FleetView, step: NodePlan, excused: set[str], routes_before: dict[str, list[str]]) -> list[str]:
    """What the next node must wait for. Raises `StokerError` for a process that did not come up."""
    node = next(node for node in view.nodes if node.id == step.node)
    if node.error or node.status is None:
        return ["its agent"]
    gateway, waiting = node.status.gateway, []
    if gateway and gateway.state is State.DOWN and gateway.error:
        raise StokerError(f"its gateway does not start: {gateway.error}")
    if gateway and gateway.state is not State.READY:
        waiting.append("its gateway")
    lost = {
        worker for each, now in _routes(view).items() for worker in routes_before.get(each, ()) if worker not in now
    }
    for worker in (worker for worker in node.workers if worker.id not in excused and not worker.halted):
        if worker.state is State.DOWN and worker.error:
            raise StokerError(f"{worker.id} does not start: {worker.error}")
        # A gateway that is yet to get the file may refuse a worker's new model or version.
        unrouted = worker.id in lost and not _is_refused(worker.id, view)
        if worker.state not in SERVING_STATES or unrouted or (worker.state is not State.READY and not worker.cordoned):
            waiting.append(worker.id)
    if step.ends_gateway and gateway and gateway.report and not gateway.report.workers:
        elsewhere = any(worker.state is State.READY for each in view.nodes for worker in each.workers)
        waiting += ["its gateway"] if elsewhere and not gateway.report.warnings else []
    return waiting


def _is_refused(worker_id: str, view: FleetView) -> bool:
    reports = (gateway.report for gateway in view.gateways if gateway.report)
    return any(warning.startswith(f"{worker_id} ") for report in reports for warning in report.warnings)
