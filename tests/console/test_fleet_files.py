"""The warning about an agent that missed an apply."""

import dataclasses

import pytest
from msgspec.structs import replace

from stoker_console.cli.read import status_json
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.ticker import ticker
from stoker_fleet.file_stamp import FileStamp
from stoker_fleet.operation import AutopilotMode, LeadStatus
from support import fleet_views

OLD, NEW = FileStamp("old", 1.0), FileStamp("new", 2.0)


@pytest.mark.parametrize(
    ("stamps", "words"),
    [
        ([NEW, OLD], "n1 runs an older fleet file than n0: run `stoker apply`"),
        ([OLD] * 7 + [NEW], "n0, n1, n2, n3, n4 and 2 more run an older fleet file than n7"),
        ([NEW, FileStamp("new", 0.0), None], None),
    ],
)
def test_status_and_the_console_name_the_nodes_that_lack_the_file_saved_last(stamps, words):
    view, lead = fleet_views.degraded_fleet(), LeadStatus(AutopilotMode.OFF, [], [])
    statuses = (replace(view.nodes[0].status, id=f"n{n}", fleet_file=each, lead=lead) for n, each in enumerate(stamps))
    nodes = (dataclasses.replace(view.nodes[0], id=each.id, status=each, age_s=0.0, error=None) for each in statuses)
    view = dataclasses.replace(view, nodes=tuple(nodes), lead_id="n0")
    lines = ["".join(part.text for part in line) for line in ticker(view, Session(), 120)]
    for shown in (str(lines), str(status_json(view)["warnings"])):
        assert words in shown if words else "fleet file" not in shown
