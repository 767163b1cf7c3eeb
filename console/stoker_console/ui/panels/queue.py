"""The async queue: its depth, age and rate, and each tenant's share."""

from collections.abc import Container, Sequence

from stoker_console.formatting import UNKNOWN, count, duration, size
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.chart import AXIS_COLUMNS, Bar, axis, chart, round_ceiling
from stoker_console.ui.drawing.lines import Line, beside, figure, joined, split_width, text
from stoker_console.ui.drawing.palette import BAD, BADGE, GOOD, MUTED, STRONG, TEAL, TEXT, VIOLET, WARNING, Gradient
from stoker_console.ui.drawing.table import table
from stoker_core.words import noun_for
from stoker_fleet.queue import LATE_AFTER_S, QUEUE_TREND_SAMPLES, QUEUE_TREND_STEP_S, Backlog, Lane, QueueStatus
from stoker_fleet.view import FleetView

_HEADINGS = ("TENANT", "MODEL", "BATCHES", "WAITING", "RUNNING", "OLDEST", "DONE/S")
_WIDE_COLUMNS = 130
_SHARE_COLUMNS = 24
_FEWEST_CHART_ROWS, _MOST_CHART_ROWS = 4, 14
_FEWEST_LIST_ROWS = 5
_MOST_TROUBLES = 3


def queue_body(
    view: FleetView, lanes: Sequence[Lane], selected: int, marked: Container[int], width: int, height: int
) -> list[Line]:
    title, inner = text("Async queue", STRONG), width - FRAME_COLUMNS
    if (status := view.queue) is None:
        return box([text("The lead has not told of its queue.", MUTED)], width, height, (title, []))
    summary = summary_lines(view, status, inner)
    lines = box(summary, width, FRAME_ROWS + len(summary), (title, state_mark(view, status)))
    chart_rows = min(_MOST_CHART_ROWS, (height - len(lines)) // 2, height - len(lines) - _FEWEST_LIST_ROWS)
    if chart_rows >= _FEWEST_CHART_ROWS:
        left, right = split_width(width, (1, 1))
        lines += beside(
            _trend("Waiting items", status.waiting_trend, VIOLET, left, chart_rows),
            _trend("Items done a second", status.rate_trend, TEAL, right, chart_rows),
        )
    top = text("Tenants", STRONG), text("each gets an equal share of a model", MUTED)
    if not lanes:
        empty = (
            "No tenant matches the filter." if status.lanes else "Nothing is queued. Clients add ?queueRequest=true."
        )
        return lines + box([text(empty, MUTED)], width, height - len(lines), top)
    caption = text(f"oldest batch {lanes[selected].oldest_batch}", MUTED)
    return lines + list_box(lane_table(lanes, inner), selected, width, height - len(lines), top, caption, marked)


def state_mark(view: FleetView, status: QueueStatus) -> Line:
    settings = status.settings
    if any(node.stale for node in view.nodes if node.id == view.lead_id):
        return text("the lead is away: as last heard", BAD)
    if settings.paused_by is not None:
        return text("PAUSED", WARNING + BADGE) + text(f" by {settings.paused_by}", WARNING)
    if status.full:
        return text("FULL", BAD + BADGE) + text(" of unfetched results", BAD)
    if settings.throttle:
        return text(f"throttled to {settings.throttle:,} at once", WARNING)
    if status.total.waiting and not status.total.running and not _room(view):
        return text("waiting for headroom", WARNING)
    return text("working", GOOD) if status.total.batches else text("idle", MUTED)


def summary_lines(view: FleetView, status: QueueStatus, width: int) -> list[Line]:
    total, room = status.total, _room(view)
    moving = total.done_per_s and status.settings.paused_by is None
    left_s = (total.waiting + total.running) / total.done_per_s if moving else None
    now = [
        figure(f"{total.waiting:,}", "waiting", STRONG),
        figure(f"{total.running:,}", "running", STRONG),
        text("oldest ", MUTED) + _age(total) if total.waiting else [],
        figure(count(total.done_per_s), "done/s", STRONG),
        text("empty in ", MUTED) + text(duration(left_s)) if left_s else [],
        text("room for ", MUTED) + text(UNKNOWN if room is None else f"{room:,}") if total.batches else [],
    ]
    ever = [
        figure(f"{status.succeeded:,}", "succeeded"),
        figure(f"{status.failed:,}", "failed", WARNING if status.failed else TEXT),
        figure(size(status.used_bytes), f"of {size(status.max_bytes)} stored", BAD if status.full else TEXT),
        figure(f"{status.unsent_events:,}", f"{noun_for(status.unsent_events, 'event')} unsent")
        if status.unsent_events
        else [],
    ]
    troubles = [f"The queue {trouble}" for trouble in status.troubles]
    troubles += [f"{tenant} waits: its share is full of unfetched results" for tenant in status.full_tenants]
    errors = {gateway.report.queue.error for gateway in view.gateways if gateway.report}
    troubles += sorted(f"A gateway takes no work: {error}" for error in errors if error)
    return [joined(now, width), joined(ever, width), *(text(f"× {each}", BAD) for each in troubles[:_MOST_TROUBLES])]


def lane_table(lanes: Sequence[Lane], width: int) -> list[Line]:
    wide, deepest = width >= _WIDE_COLUMNS, max(1, *(lane.backlog.waiting for lane in lanes))

    def row(lane: Lane) -> list[Line]:
        backlog = lane.backlog
        counts = (text(f"{number:,}") for number in (backlog.batches, backlog.waiting, backlog.running))
        more = [text(lane.oldest_batch, MUTED), meter(backlog.waiting / deepest, _SHARE_COLUMNS, VIOLET[2])]
        cells = [text(lane.tenant), text(lane.model), *counts, _age(backlog), text(count(backlog.done_per_s))]
        return cells + more if wide else cells

    headings = (*_HEADINGS, "OLDEST BATCH", "DEPTH") if wide else _HEADINGS
    return table(headings, [row(lane) for lane in lanes], width, right=range(2, len(_HEADINGS)))


def _age(backlog: Backlog) -> Line:
    if (waited_s := backlog.oldest_wait_s) is None:
        return text("-", MUTED)
    return text(f"▲ {duration(waited_s)}", WARNING + STRONG) if waited_s > LATE_AFTER_S else text(duration(waited_s))


def _room(view: FleetView) -> int | None:
    reports = [gateway.report.queue for gateway in view.gateways if gateway.report]
    return sum(sum(report.room.values()) for report in reports) if reports else None


def _trend(title: str, samples: Sequence[float], gradient: Gradient, width: int, height: int) -> list[Line]:
    """The whole span is stretched over the chart's columns."""
    rows, columns = height - FRAME_ROWS, width - FRAME_COLUMNS - AXIS_COLUMNS
    padded = [*[None] * QUEUE_TREND_SAMPLES, *samples][-QUEUE_TREND_SAMPLES:]
    bars = [Bar(padded[((column + 1) * len(padded) - 1) // columns]) for column in range(columns)]
    ceiling = round_ceiling(max(samples, default=0))
    body = beside(
        axis(rows, ceiling, count if any(samples) else lambda _: ""), chart(bars, rows, ceiling, gradient, None)
    )
    span = text(duration(QUEUE_TREND_SAMPLES * QUEUE_TREND_STEP_S), MUTED)
    return box(body, width, height, (text(title, STRONG), span))
