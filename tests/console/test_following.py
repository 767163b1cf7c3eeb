"""Waiting for an operation, over a scripted series of views."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from stoker_console.cli import following
from stoker_console.cli.output import Output
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet.operation import OperationState, Step, StepState
from support import fleet_views as views

RUNNING = replace(views.operations()[-1], canary=[], steps=[Step("w-0", "load\x1b[2J")])
DOWN = views.led_fleet(history=[RUNNING], lead_error="connection refused")


def loading(done_bytes):
    step = replace(RUNNING.steps[0], state=StepState.RUNNING, progress=Progress("loading", done_bytes, 100))
    return views.led_fleet(history=[replace(RUNNING, steps=[step])])


@pytest.fixture
def follow(monkeypatch):
    def run(*series, on_record=()):
        async def history(count, before_id):
            return list(on_record)

        remaining = iter(series)
        client = SimpleNamespace(
            config=SimpleNamespace(lead="node-0", store=None),
            link=lambda node: SimpleNamespace(follow=lambda on_change: asyncio.Event().wait()),
            view=lambda: next(remaining, series[-1]),
            history=history,
        )
        monkeypatch.setattr(following, "ask", lambda config, question: asyncio.run(question(client)))
        return following.follow(None, RUNNING, Output())

    monkeypatch.setattr(following, "_POLL_S", 0)
    return run


def test_plain_lines_are_few_and_outlast_the_lead(follow, capsys):
    step = replace(RUNNING.steps[0], state=StepState.DONE, phases_s={"loading": 6.4})
    done = replace(RUNNING, state=OperationState.DONE, ended_at=views.NOW, steps=[step])
    forgotten = views.led_fleet(history=[])
    assert follow(loading(0), loading(10), DOWN, DOWN, loading(60), forgotten, on_record=[done]) == done
    assert capsys.readouterr().out.splitlines() == [
        "[1/1] w-0: load: loading 0% of 100 B",
        "The lead (node-0) is down: connection refused. Waiting up to 10 min for it to return.",
        "The lead is back.",
        "[1/1] w-0: load: loading 60% of 100 B",
        "[1/1] w-0: load: done (loading 6.4 s)",
        "Longest of each phase: loading 6.4 s",
    ]


def test_the_wait_for_the_lead_is_bounded(follow, monkeypatch):
    monkeypatch.setattr(following, "LEAD_RETURN_S", 0)
    with pytest.raises(StokerError, match=r"gave up waiting for the lead.*stoker operations 4 --follow"):
        follow(DOWN)
