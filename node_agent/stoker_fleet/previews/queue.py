"""What a change to the async queue would do."""

from stoker_core.words import counted
from stoker_fleet.preview import Preview, command
from stoker_fleet.queue import QueueChange, QueueStatus, QueueVerb


def queue_command(change: QueueChange) -> str:
    arguments = {QueueVerb.THROTTLE: [str(change.throttle or "off")], QueueVerb.CANCEL: [change.batch]}
    return command("queue", change.verb, *arguments.get(change.verb, []))


def preview_queue_change(status: QueueStatus, change: QueueChange) -> Preview:
    total, warning = status.total, None
    if change.verb is QueueVerb.PAUSE:
        summary = "Pause the queue"
        effects = [f"Running items finish ({total.running:,}), and no other starts", "New batches are still accepted"]
    elif change.verb is QueueVerb.RESUME:
        summary = "Resume the queue"
        effects = [f"Waiting items start as workers have room ({total.waiting:,})"]
    elif change.verb is QueueVerb.CANCEL:
        summary = f"Cancel batch {change.batch}"
        effects = ["Its unfinished items stop, and are not billed", "Its finished items keep their results"]
        warning = "This cannot be undone: its client would have to send the rest again."
    elif change.throttle:
        summary = f"Let at most {counted(change.throttle, 'queued item')} run at once"
        effects = [f"Running items finish ({total.running:,})"]
    else:
        summary = "Lift the queue's throttle"
        effects = ["Items start whenever workers have room"]
    return Preview(summary, effects, warning, queue_command(change))
