from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from stoker_console.ui.panels.canary import canary_box
from stoker_core.protocol import Sampling
from stoker_fleet.canary import early_verdict, side, suspicion, verdict
from stoker_fleet.operation import CanarySide, Operation, Reload
from stoker_fleet.view import Targets
from stoker_gateway.backend import Delta, Placement, Usage
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.dispatch.tally import Tally

OLD = CanarySide(
    "old", 100, 0, ttft_p90_s=0.4, inter_token_p90_s=0.03, mean_output_tokens=90, cut_short_share=0.1, answered=110
)


@pytest.mark.parametrize(
    ("changes", "targets", "fault"),
    [
        ({}, Targets(), None),
        ({"completed": 0, "cut_short_share": None}, Targets(), None),
        ({"answered": 0}, Targets(), "it answered no request, so nothing speaks for it"),
        ({"inter_token_p90_s": 0.059}, Targets(), None),
        ({"inter_token_p90_s": 0.07}, Targets(), "its p90 inter-token latency is 70 ms, against 30 ms"),
        ({"inter_token_p90_s": 0.07}, Targets(inter_token_ms=80), None),
        ({"inter_token_p90_s": 0.07, "answered": 4}, Targets(), None),
        ({"ttft_p90_s": 1.3}, Targets(inter_token_ms=80), "its p90 TTFT is 1,300 ms, against 400 ms"),
        ({"cut_short_share": 0.9}, Targets(), "90% of its answers ran into their length limit, against 10%"),
        ({"malformed_calls": 2}, Targets(), None),
        ({"malformed_calls": 6}, Targets(), "6% of its answers had a tool call that did not parse, against 0%"),
    ],
)
def test_the_verdict(changes, targets, fault):
    assert verdict(OLD, replace(OLD, **changes), targets) == fault


def test_failures_count_against_a_version_only_beyond_the_old_ones():
    failing = replace(OLD, completed=18, failed=2)
    assert early_verdict(OLD, failing) == "10% of its requests failed, against 0%"
    assert early_verdict(failing, failing) is None
    assert early_verdict(OLD, replace(failing, failed=1)) is None


def test_tool_calls_that_do_not_parse_reach_the_verdict_and_the_screen_and_queued_work_does_not():
    tally = Tally(SimpleNamespace(releases={"chat": SimpleNamespace(model="chat", serial=1, canary_share=0.5)}))
    for version, background, malformed in (("old", False, 1), ("new", False, 15), ("old", True, 40)):
        for number in range(40):
            job = Job("id", "chat", version, [1], 8, Sampling(), background=background)
            with tally.attempt(job, tally.arrival(job), in_canary=True) as progress:
                ending = {"finish_reason": "stop", "malformed_call": number < malformed}
                progress.note(Delta("", Usage(1, 0, 1), Placement("w", "w"), **ending))
    old, new = (side(version, tally.canary_sides()) for version in ("old", "new"))
    assert (old.completed, len(tally.shapes("chat", 0))) == (40, 80)
    fault = suspicion(old, new, Targets())
    assert fault == "38% of its answers had a tool call that did not parse, against 2%"
    assert suspicion(old, replace(new, malformed_calls=4), Targets()) is None  # chance explains it
    reload = Operation(
        1, Reload("chat", "v2", 0.5), ["chat"], "ana", "Reload", 0, canary=[old, new], canary_fault=fault
    )
    assert "bad tool calls ×" in "".join(part.text for line in canary_box(reload, 1, 80) for part in line)
