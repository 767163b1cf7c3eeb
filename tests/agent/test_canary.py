import pytest
from msgspec.structs import replace

from stoker_agent.lead.canary import early_verdict, verdict
from stoker_fleet.operation import CanarySide
from stoker_fleet.view import Targets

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
    ],
)
def test_the_verdict(changes, targets, fault):
    assert verdict(OLD, replace(OLD, **changes), targets) == fault


def test_failures_count_against_a_version_only_beyond_the_old_ones():
    failing = replace(OLD, completed=18, failed=2)
    assert early_verdict(OLD, failing) == "10% of its requests failed, against 0%"
    assert early_verdict(failing, failing) is None
    assert early_verdict(OLD, replace(failing, failed=1)) is None
