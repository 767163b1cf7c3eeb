"""The Queue screen, by key presses."""

from contextlib import asynccontextmanager

import pytest

from stoker_console.ui.drawing.lines import width_of
from stoker_console.ui.panels.queue import queue_body
from stoker_fleet.incident import Remedy
from stoker_fleet.queue import QueueChange, QueueSettings, QueueStatus, QueueVerb
from support import fleet_views as views
from support.keyboard import console
from support.queue_views import BATCH, FakeQueue, backlog, with_queue


@asynccontextmanager
async def on_queue(status, size=(80, 24), **options):
    async with console(with_queue(views.busy_fleet(), status), size, **options) as operator:
        operator.source.queue = FakeQueue()
        await operator.burst(":queue\n", sees="Async queue")
        yield operator


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_the_screen_empty_and_busy(size):
    async with on_queue(QueueStatus(max_bytes=4 * 2**30), size) as operator:
        operator.assert_screen_is("queue_empty")
        operator.serve(with_queue(views.busy_fleet(), backlog()))
        await operator.sees("9,514 waiting")
        operator.assert_screen_is("queue")


async def test_pause_throttle_cancel_and_a_remedy_are_each_previewed():
    async with on_queue(backlog()) as operator:

        async def agree(count):
            assert len(operator.source.queue.changes) == count - 1
            await operator.burst("y", sees="")
            await operator.until(lambda _: len(operator.source.queue.changes) == count)

        await operator.burst("P", sees="stoker queue pause")
        await agree(1)
        await operator.burst("T0\n", sees="neither off nor")
        await operator.burst("\x7f8\n", sees="stoker queue throttle 8")
        await agree(2)
        await operator.burst("X", sees="cannot be undone")
        await agree(3)
        paused = with_queue(views.busy_fleet(), backlog(settings=QueueSettings("ana@ops")))
        remedy = Remedy("Resume the queue", queue_change=QueueChange(QueueVerb.RESUME))
        operator.serve(views.with_incidents(paused, views.incident(remedy=remedy)))
        await operator.sees("PAUSED by ana@ops")
        await operator.burst("A", sees="stoker queue resume")
        await agree(4)
        assert operator.source.queue.changes == [
            QueueChange(QueueVerb.PAUSE),
            QueueChange(QueueVerb.THROTTLE, 8),
            QueueChange(QueueVerb.CANCEL, batch=BATCH),
            QueueChange(QueueVerb.RESUME),
        ]


async def test_read_only_mode_has_none_of_its_keys():
    async with on_queue(backlog(), readonly=True) as operator:
        await operator.burst("PTXyj", sees="►evals")
        assert "throttle" not in operator.screen() and operator.source.queue.changes == []


@pytest.mark.parametrize(("width", "height"), [(80, 9), (80, 20), (131, 40)])
def test_hostile_names_stay_inside_the_frames(width, height):
    nasty = "[/bold]\x1b[2J\x1b]0;x\x07界\u202e\t" * 300
    status = views.with_every_text(backlog(settings=QueueSettings("x"), troubles=["x"]), nasty)
    lines = queue_body(with_queue(views.busy_fleet(), status), status.lanes, 0, [1], width, height)
    assert {width_of(line) for line in lines} == {width} and len(lines) == height
    assert not any("\x1b" in part.text for line in lines for part in line)
