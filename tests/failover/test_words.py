"""What an operator is told about who leads."""

import dataclasses

import pytest
import tomli_w
from msgspec.structs import replace

from stoker_console.cli.read import status_json
from stoker_console.ui.figures.lead import lead_problem
from stoker_core.errors import StokerError
from stoker_fleet.leadership import Leadership, latest_lead
from stoker_fleet.operation import AutopilotMode, LeadStatus
from stoker_fleet.previews.promotion import preview_promotion
from support import fleet_views
from support.fleet import stoker

LOST = "the store does not answer"


def view_of(**leaderships):
    """A node with none is down."""
    view, nodes = fleet_views.degraded_fleet(), []
    for node_id, each in leaderships.items():
        lead = LeadStatus(AutopilotMode.OFF, [], []) if each and each.acting else None
        status = each and replace(view.nodes[0].status, id=node_id, leadership=each, lead=lead, epoch=each.epoch)
        error = None if each else "connection refused"
        nodes.append(dataclasses.replace(view.nodes[0], id=node_id, status=status, age_s=0.0, error=error))
    return dataclasses.replace(view, nodes=tuple(nodes), lead_id=latest_lead(leaderships.values(), "a"))


@pytest.mark.parametrize(
    ("a", "b", "lead", "problem"),
    [
        (Leadership("a", 1, store_error=LOST), Leadership("b", 2, True), "b", None),
        (None, Leadership("a", 1), "a", "The lead (a) is down: connection refused"),
        (Leadership("a", 1), Leadership("a", 1), "a", "Nobody leads: an election is under way"),
        (None, Leadership("a", 1, store_error=LOST), "a", f"Nobody leads: {LOST}"),
        (Leadership("a", 1, True, store_error=LOST), Leadership("a", 1, store_error=LOST), "a", None),
    ],
)
def test_the_latest_epoch_names_the_lead_and_its_absence_has_a_cause(a, b, lead, problem):
    view = view_of(a=a, b=b)
    shown = status_json(view)
    assert (shown["lead"]["node"], shown["lead"]["problem"], lead_problem(view)) == (lead, problem, problem)
    assert any(LOST in line for line in shown["warnings"]) == any(each and each.store_error for each in (a, b))


def test_only_a_node_that_could_lead_is_promoted():
    follower = Leadership("a", 1)
    view = view_of(a=replace(follower, acting=True), b=follower, c=replace(follower, store_error=LOST), d=None)
    assert preview_promotion(view, "b").summary == "Hand the lead from a to b"
    for node, reason in (("c", LOST), ("d", "its agent is down"), ("e", "has no node")):
        with pytest.raises(StokerError, match=reason):
            preview_promotion(view, node)


def test_with_no_store_promote_gives_the_steps(tmp_path):
    nodes = [{"id": name, "url": f"http://127.6.9.{host}:7"} for host, name in enumerate("ab", 1)]
    settings = {"version": 1, "models": [{"name": "model", "source": "org/model"}], "nodes": nodes}
    (tmp_path / "fleet.toml").write_text(tomli_w.dumps(settings))
    refusal = stoker("promote", "b", "--yes", "--fleet", tmp_path / "fleet.toml")
    assert refusal.returncode == 1 and 'set lead = "b"' in refusal.stderr and "stoker restore" in refusal.stderr
