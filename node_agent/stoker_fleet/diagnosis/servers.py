"""Rules for other engines' servers. None fires on a figure that its server does not report."""

from collections.abc import Container, Iterator

from stoker_core.words import counted, named
from stoker_fleet import known
from stoker_fleet.abilities import refusal
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import RECENT_S, Scene
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.state import SERVING_STATES, State, WorkerStatus

_DOWN_S = 5.0  # one reading may fail by chance
_LASTING_S = 20.0  # a burst is what a queue is for
_BRIMMING_SHARE, _FULL_SHARE, _RELIEVED_SHARE = 0.95, 0.85, 0.7
_LEAST_QUEUE = 4
_MOST_LISTED = 6
_FLEET = "fleet"


def servers_down(scene: Scene) -> Iterator[Finding]:
    for worker in scene.servers:
        if worker.state is not State.DOWN:
            continue
        unfit = bool(worker.report and worker.report.external and worker.report.external.unfit)
        yield Finding(
            kind=IncidentKind.SERVER_DOWN,
            scope=worker.id,
            subject=worker.id,
            severity=Severity.CRITICAL if scene.is_unserved(worker.model) else Severity.WARNING,
            summary=f"{worker.id} is down: {worker.error or 'it does not answer'}",
            cause="Its server answers, but is not the one that Stoker was told of, or wants another key"
            if unfit
            else "Its server has stopped, is cut off, or fails its own health check",
            remedy=_correct(scene) if unfit else _restart(scene, worker),
            evidence=[*_identity(worker), "It is picked up again as soon as it answers"],
            workers=[worker.id],
            opens_after_s=_DOWN_S,
        )


def stalled_servers(scene: Scene) -> Iterator[Finding]:
    for worker in scene.servers:
        if worker.state is not State.STALLED:
            continue
        hangs = worker.report is not None and bool(worker.report.stalled_s)
        yield Finding(
            kind=IncidentKind.STALLED_WORKER,
            scope=worker.id,
            subject=worker.id,
            severity=Severity.CRITICAL,
            summary=f"{worker.id} STALLED: {worker.error or 'it makes no progress'}",
            cause="Its server has requests in hand, and its counters stand still"
            if hangs
            else "Its adapter is frozen, or starved of the CPU",
            remedy=_restart(scene, worker) if hangs else Remedy("Wait for its agent to start a new adapter"),
            evidence=[*_identity(worker), *(["It is already unrouted"] if scene.gateways else [])],
            workers=[worker.id],
            opens_after_s=0.0,  # its adapter has waited already
        )


def full_servers(scene: Scene) -> Iterator[Finding]:
    """Each is judged alone: whatever routes to them may fill one and leave the rest idle."""
    for model, workers in _serving(scene).items():
        preemptions = scene.recent_work(model).preemptions
        is_open = scene.is_open(IncidentKind.KV_PRESSURE, model)
        full = {}
        for worker in workers:
            hurts = preemptions or known.queued(worker.report)
            least = _RELIEVED_SHARE if is_open and hurts else _FULL_SHARE if is_open or hurts else _BRIMMING_SHARE
            if (share := known.kv_share(worker.report) or 0.0) >= least:
                full[worker.id] = share
        if not full:
            continue
        yield Finding(
            kind=IncidentKind.KV_PRESSURE,
            scope=model,
            severity=Severity.WARNING,
            summary=f"The KV cache of {named(list(full))} is {max(full.values()):.0%} full",
            cause="The running requests need about all the KV that the server has",
            remedy=_relieve(len(full) < len(workers), "give it more KV memory"),
            evidence=[
                *_loads(workers, full),
                *([f"{counted(preemptions, 'preemption')} in {RECENT_S:g} s"] if preemptions else []),
            ],
            workers=list(full),
            opens_after_s=_LASTING_S,
        )


def long_queues(scene: Scene) -> Iterator[Finding]:
    """Long is a whole batch: a new request then waits for as long as another takes."""
    for model, workers in _serving(scene).items():
        part = 0.5 if scene.is_open(IncidentKind.LONG_QUEUE, model) else 1.0
        queues = {
            worker.id: queued
            for worker in workers
            if (queued := known.queued(worker.report) or 0)
            >= part * max(_LEAST_QUEUE, known.running(worker.report) or 0)
        }
        if not queues:
            continue
        yield Finding(
            kind=IncidentKind.LONG_QUEUE,
            scope=model,
            severity=Severity.WARNING,
            summary=f"{sum(queues.values()):,} requests are queued on {named(list(queues))}",
            cause="Requests arrive faster than the server finishes them",
            remedy=_relieve(len(queues) < len(workers), "let it run more requests at once"),
            evidence=_loads(workers, queues),
            workers=list(queues),
            opens_after_s=_LASTING_S,
        )


def missed_targets(scene: Scene) -> Iterator[Finding]:
    """Latency is the whole fleet's, so it is laid at the servers' door only where there are no other workers."""
    if not scene.servers or not all(worker.external for worker in scene.workers.values()) or not scene.missed_targets:
        return
    workers = [worker for each in _serving(scene).values() for worker in each]
    yield Finding(
        kind=IncidentKind.MISSED_TARGET,
        scope=_FLEET,
        severity=Severity.WARNING,
        summary=scene.missed_targets[0],
        cause="The servers are slower than the target asks at this load",
        remedy=Remedy("Add a server or send less; if the load is as usual, the target is too tight"),
        evidence=[
            *scene.missed_targets[1:],
            *_loads(workers, {each.id for each in workers if known.queued(each.report)}),
        ],
        workers=[worker.id for worker in workers],
        opens_after_s=_LASTING_S,
    )


def _serving(scene: Scene) -> dict[str, list[WorkerStatus]]:
    """By model."""
    models: dict[str, list[WorkerStatus]] = {}
    for worker in scene.servers:
        if worker.state in SERVING_STATES:
            models.setdefault(worker.model, []).append(worker)
    return models


def _restart(scene: Scene, worker: WorkerStatus) -> Remedy:
    if refusal(scene.view, worker, Verb.RESTART):
        server = known.server_url(worker) or worker.id
        return Remedy(f"Read the log of the server at {server}, and restart it where it runs")
    return remedies.on_process(f"Restart {worker.id}, which launches its server anew", Verb.RESTART, worker)


def _correct(scene: Scene) -> Remedy:
    if scene.view.watch_only:
        return Remedy("Run `stoker watch` again with the right URL or --api-key-file")
    return Remedy("Correct its url, command, api_key_file or engine in the fleet file, and run `stoker apply`")


def _relieve(others_have_room: bool, on_the_server: str) -> Remedy:
    if others_have_room:
        return Remedy(f"Send more of the traffic to the model's other servers, or {on_the_server}")
    return Remedy(f"Add a server, send less, or {on_the_server}")


def _identity(worker: WorkerStatus) -> list[str]:
    url = known.server_url(worker)
    return [f"Its server is {known.engine_words(worker) or 'of no known engine yet'}, at {url}"] if url else []


def _loads(workers: list[WorkerStatus], first_ids: Container[str]) -> list[str]:
    def load(worker: WorkerStatus) -> str:
        running, queued, share = (read(worker.report) for read in (known.running, known.queued, known.kv_share))
        counts = ["n/a" if each is None else f"{each:,}" for each in (running, queued)]
        return f"{worker.id}: {counts[0]} running, {counts[1]} queued, KV {'n/a' if share is None else f'{share:.0%}'}"

    return [load(worker) for worker in sorted(workers, key=lambda each: each.id not in first_ids)[:_MOST_LISTED]]
