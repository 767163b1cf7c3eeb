"""Rules for what has stopped: workers, gateways, nodes and the lead."""

from collections.abc import Iterator

from stoker_core.words import counted, named
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.memory import CRASHES_IN_A_LOOP
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.leadership import Leadership
from stoker_fleet.operation import OperationState, Reload
from stoker_fleet.preview import command
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import NodeView

SILENT_NODE_S = 8.0  # longer than an agent takes to restart
FIRST_HEARING_S = 120.0  # the hosts of a fleet do not all start at once
LEADERLESS_S = 15.0  # longer than an election takes
_CRASH_WINDOW_S = 600.0
_STEADY_S = 60.0  # as long as a supervisor needs to forget its back-off
_GATEWAY_OUT_S = 10.0


def stalled_workers(scene: Scene) -> Iterator[Finding]:
    for worker in scene.workers.values():
        if worker.state is not State.STALLED or worker.retiring or worker.external:
            continue
        report = worker.report
        hangs = report is not None and bool(report.stalled_s)
        cause = "A step hangs, in a kernel or on a lock" if hangs else "Its process is frozen, or starved of the CPU"
        if report and report.culprit:
            cause = report.culprit[0].upper() + report.culprit[1:]
        ranks = f", all {len(report.ranks)} ranks" if report and report.ranks else ""
        evidence = ["It is already unrouted, and gateways move its streams to other workers"]
        evidence += ["Its listener still answers, so probes pass"] if hangs else []
        evidence += [
            f"GPU {gpu.index} reads {gpu.utilisation_percent}% utilisation, which is no proof of progress"
            for gpu in scene.nodes[worker.node].host.gpus
            if worker.id in gpu.workers and gpu.utilisation_percent is not None
        ]
        evidence += [f"Its stacks are saved in {worker.stacks_file} on {worker.node}"] if worker.stacks_file else []
        if worker.restart_at:
            left_s = max(1.0, worker.restart_at - scene.nodes[worker.node].at)
            evidence.append(f"Its agent restarts it by itself in {duration(left_s)}")
        yield Finding(
            kind=IncidentKind.STALLED_WORKER,
            scope=worker.id,
            subject=worker.id,
            severity=Severity.CRITICAL,
            summary=f"{worker.id} STALLED: {worker.error or 'it makes no progress'}",
            cause=cause,
            remedy=remedies.on_process(f"Restart {worker.id}{ranks}; its stacks are saved first", Verb.RESTART, worker),
            evidence=evidence,
            workers=[worker.id],
            opens_after_s=0.0,  # its agent has waited already
        )


def crash_loops(scene: Scene) -> Iterator[Finding]:
    for worker in scene.workers.values():
        past = scene.memory.workers[worker.id]
        if len(past.crashed_at) < CRASHES_IN_A_LOOP or worker.retiring:
            continue
        span_s = past.crashed_at[-1] - past.crashed_at[0]
        if span_s > _CRASH_WINDOW_S or (past.serving_since and scene.now - past.serving_since >= _STEADY_S):
            past.crashed_at.popleft()  # or its next restart, for whatever reason, would bring the loop back
            continue
        cause, remedy = _crash_remedy(scene, worker, past.last_error)
        yield Finding(
            kind=IncidentKind.CRASH_LOOP,
            scope=worker.id,
            subject=worker.id,
            severity=Severity.CRITICAL if scene.is_unserved(worker.model) else Severity.WARNING,
            summary=f"{worker.id} is in a restart loop: {max(worker.crashes, CRASHES_IN_A_LOOP)} crashes",
            cause=cause,
            remedy=remedy,
            evidence=[
                f"It last crashed {duration(max(1.0, scene.now - past.crashed_at[-1]))} ago, and is now {worker.state}",
                f"Its last error: {past.last_error or 'n/a'}",
            ],
            workers=[worker.id],
            opens_after_s=1.0,  # a GPU's own fault is read a moment after its worker dies
        )


def _crash_remedy(scene: Scene, worker: WorkerStatus, error: str | None) -> tuple[str, Remedy]:
    status = scene.model_status(worker.model)
    reloads = [
        operation
        for operation in (scene.lead.operations if scene.lead else ())
        if isinstance(operation.change, Reload) and operation.change.model == worker.model
        if operation.state is OperationState.DONE and scene.now - (operation.ended_at or 0) < _CRASH_WINDOW_S
    ]
    if reloads and status and status.previous and status.current and status.current.id == worker.version:
        cause = f"Version {worker.version}, which operation {reloads[-1].id} has just rolled out"
        text = f"Roll {worker.model} back to version {status.previous.id}"
        return cause, remedies.roll_back(scene, text, worker.model, status.current.id)
    out_of_memory = "memory" in (error or "").lower()
    cause = "It runs out of memory" if out_of_memory else "Each new process meets the same fault; its log has it"
    text = f"Mend what {worker.id}'s log names, then restart it to skip the pause"
    return cause, remedies.on_worker(text, Verb.RESTART, worker)


def lost_nodes(scene: Scene) -> Iterator[Finding]:
    earlier_lead = scene.view.acting_lead.earlier if scene.view.acting_lead else None
    for node in scene.view.nodes:
        tried = node.status is not None or node.error is not None
        if tried and node.stale and node.id not in scene.leaving and node.id != scene.view.lead_id:
            cause, evidence, serves_on = _what_is_left(scene, node)
            yield Finding(
                kind=IncidentKind.LOST_NODE,
                scope=node.id,
                subject=node.id,
                severity=Severity.WARNING if serves_on else Severity.CRITICAL,
                summary=f"{node.id}'s agent is down; its workers serve on"
                if serves_on
                else f"{node.id} is lost, with {counted(len(node.workers), 'worker')}",
                cause=cause,
                remedy=_start_agent(node, serves_on),
                evidence=evidence,
                workers=[worker.id for worker in node.workers],
                opens_after_s=SILENT_NODE_S if node.status or node.id == earlier_lead else FIRST_HEARING_S,
            )


def lead_down(scene: Scene, lead: NodeView, alone: bool) -> Finding:
    """As another agent sees it. `alone`: that agent can reach no other either."""
    cause, evidence, serves_on = _what_is_left(scene, lead)
    evidence.append("Until it is back, operations wait, the autopilot is off, and no other incident is detected")
    evidence += ["No other agent answers either, so the fault may be the reporting node's network"] if alone else []
    return Finding(
        kind=IncidentKind.LEAD_DOWN,
        scope=lead.id,
        subject=lead.id,
        severity=Severity.CRITICAL,
        summary=f"The lead, {lead.id}, is down",
        cause=cause,
        remedy=_start_agent(lead, serves_on),
        evidence=evidence,
        workers=[worker.id for worker in lead.workers],
        opens_after_s=0.0,
    )


def nobody_leads(leadership: Leadership, reporter: str, for_s: float) -> Finding:
    """In a fleet with a `store`, as an agent sees it that can find no lead."""
    lost = leadership.store_error
    return Finding(
        kind=IncidentKind.LEAD_DOWN,
        scope="lease",
        subject=None,
        severity=Severity.CRITICAL,
        summary="Nobody leads: the store cannot be used" if lost else "No lead answers",
        cause="PostgreSQL is down, refuses the agents, or is cut off from them"
        if lost
        else f"{leadership.lead} holds the lease, but is cut off from {reporter}",
        remedy=Remedy("Bring the store back; a lead is then elected by itself" if lost else "Mend the network"),
        evidence=[
            f"{reporter} has found no lead for {duration(for_s)}",
            *([f"{reporter}: {lost}"] if lost else []),
            "Serving goes on. Operations and queued work wait, and no other incident is detected",
        ],
        opens_after_s=0.0,
    )


def _what_is_left(scene: Scene, node: NodeView) -> tuple[str, list[str], bool]:
    """The likely cause of its silence, the evidence, and whether its workers serve on."""
    serving = [worker.id for worker in node.workers if worker.id in scene.routed]
    gone = [worker.id for worker in node.workers if worker.id not in scene.routed]
    evidence = [f"Its agent at {node.url}: {node.error or 'it does not answer'}"]
    evidence += [f"It was last heard {duration(node.age_s)} ago"] if node.age_s else []
    evidence += [f"Gateways are still connected to {named(serving)}"] if serving else []
    evidence += [f"No gateway is connected to {named(gone)}"] if gone and scene.gateways else []
    if serving:
        return "Its agent has died or hangs; the host is up", evidence, True
    return "Its host is down or cut off from the network, or its agent has died", evidence, False


def _start_agent(node: NodeView, serves_on: bool) -> Remedy:
    text = f"Start the agent on {node.id}, which adopts its workers"
    if not serves_on:
        text = f"Check the power and network of {node.id}, then start its agent there"
    return Remedy(text, command("agent", "--node", node.id))


def gateways_down(scene: Scene) -> Iterator[Finding]:
    for node in scene.nodes.values():
        past = scene.memory.nodes[node.id]
        if node.gateway is None or past.gateway_out_since is None:
            continue
        frozen = node.gateway.state is State.STALLED
        others = len(scene.gateways)
        text = f"Mend what the gateway's log on {node.id} names; its agent keeps restarting it"
        yield Finding(
            kind=IncidentKind.GATEWAY_DOWN,
            scope=node.id,
            subject=node.id,
            severity=Severity.CRITICAL,
            summary=f"The gateway on {node.id} is {'frozen' if frozen else 'down'}",
            cause="Its process is frozen, or starved of the CPU" if frozen else "It dies, or cannot start",
            remedy=Remedy(f"End process {node.gateway.pid} on {node.id}; its agent starts a new one")
            if frozen
            else Remedy(text, command("logs", "gateway")),
            evidence=[
                f"{node.gateway.url} has not served for {duration(max(1.0, scene.now - past.gateway_out_since))}",
                f"Its last error: {past.gateway_error or 'n/a'}",
                f"Still serving: {counted(others, 'other gateway')}" if others else "No other gateway serves",
            ],
            opens_after_s=_GATEWAY_OUT_S,
        )
