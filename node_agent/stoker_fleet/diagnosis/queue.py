"""The rule for queued work that has waited too long."""

from collections.abc import Iterator

from stoker_core.words import counted
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.operation import Scale
from stoker_fleet.preview import command
from stoker_fleet.previews.queue import queue_command
from stoker_fleet.queue import LATE_AFTER_S, Backlog, QueueChange, QueueStatus, QueueVerb

_MOST_LANES = 4
_AT_THROTTLE = 0.75  # of it; items end between a pull and a status


def queue_backlogs(scene: Scene) -> Iterator[Finding]:
    status = scene.view.queue or QueueStatus()
    for model, backlog in status.models.items():
        if backlog.oldest_wait_s is None or backlog.oldest_wait_s <= LATE_AFTER_S:
            continue
        cause, remedy = _diagnose(scene, status, model)
        of_model = f" for {model}" if scene.has_several_models else ""
        lanes = [
            f"{lane.tenant}: {lane.backlog.waiting:,} waiting; its oldest batch is {lane.oldest_batch}"
            for lane in status.lanes
            if lane.model == model
        ]
        yield Finding(
            kind=IncidentKind.QUEUE_BACKLOG,
            scope=model,
            severity=Severity.WARNING,
            summary=f"Queued work{of_model} has waited {duration(backlog.oldest_wait_s)}",
            cause=cause,
            remedy=remedy,
            evidence=[_pace(backlog), *lanes[:_MOST_LANES], *(f"The queue {each}" for each in status.troubles)],
            opens_after_s=0.0,
        )


def _pace(backlog: Backlog) -> str:
    counts = f"{counted(backlog.waiting, 'item')} waiting and {backlog.running:,} running"
    if not backlog.done_per_s:
        return f"{counts}; none has ended lately"
    return (
        f"{counts}; at {backlog.done_per_s:.1f} a second, that takes {duration(backlog.waiting / backlog.done_per_s)}"
    )


def _diagnose(scene: Scene, status: QueueStatus, model: str) -> tuple[str, Remedy]:
    settings = status.settings
    if settings.paused_by is not None:
        return f"{settings.paused_by} paused the queue", _changing("Resume the queue", QueueVerb.RESUME)
    longest = next((lane.tenant for lane in status.lanes if lane.model == model), None)
    if status.full or longest in status.full_tenants:
        place = "The queue's store" if status.full else f"The share of tenant {longest}"
        text = "Have clients fetch their results, or change the queue's max_size or keep_hours"
        return f"{place} is full of results that nobody has fetched", Remedy(text, command("queue", "batches"))
    if scene.is_unserved(model):
        return f"No worker serves {model}", Remedy(
            "Give it a worker, or cancel its batches", command("queue", "batches")
        )
    if error := next((gateway.queue.error for gateway in scene.gateways if gateway.queue.error), None):
        return f"A gateway cannot take work: {error}", Remedy("Mend the lead, or the way to it", command("doctor"))
    if settings.throttle and status.total.running >= int(settings.throttle * _AT_THROTTLE):
        cause = f"The queue is throttled to {settings.throttle:,} at once"
        return cause, _changing("Lift the queue's throttle", QueueVerb.THROTTLE)
    cause = "More is queued than the workers' headroom has got through"
    if any(node.spare_devices and not node.cordoned for node in scene.nodes.values()):
        size = sum(worker.model == model and not worker.retiring for worker in scene.view.workers)
        return cause, remedies.resize_pools(scene, "Add a worker on a spare GPU", Scale(model, size + 1))
    return cause, Remedy("No GPU is spare: let it wait, or cancel a batch", command("queue", "batches"))


def _changing(text: str, verb: QueueVerb) -> Remedy:
    return Remedy(text, queue_command(QueueChange(verb)), queue_change=QueueChange(verb))
