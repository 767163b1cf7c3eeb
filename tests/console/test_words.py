"""Wording that the console and the command line share."""

import re

from msgspec.structs import replace

from stoker_console.cli.read import _print_status, status_json
from stoker_console.request_cancelling import preview_cancel
from stoker_console.route_words import describe_route
from stoker_console.ui.figures.cache_health import TopWriter, writer_words
from stoker_console.ui.figures.warnings import list_warnings
from stoker_console.ui.panels.requests import timeline
from stoker_console.ui.panels.usage import unpriced_note
from stoker_fleet.routes import Bid
from stoker_fleet.usage_report import UsageRow
from support import cache_views, node_views, request_views
from support import fleet_views as views


def words(lines):
    return "\n".join("".join(segment.text for segment in line) for line in lines)


def test_one_of_anything_is_not_a_plural():
    bid = Bid("w-0", 1, 0)
    route = replace(cache_views.route_records()[0], prompt_tokens=1, cached_tokens=0, chosen=bid, runner_up=None)
    request = request_views.request(1, prompt_tokens=1, output_tokens=1)
    one = UsageRow(requests=1, input_tokens=1, unpriced_tokens=1)
    said = [*describe_route(route), *preview_cancel([request]).effects, writer_words(TopWriter("ana", 1))]
    said += [words(timeline.summary(request, 200)), words(unpriced_note(one))]
    found = re.findall(r"\b1 (?:prompt )?(token\w*)", "\n".join(said))
    assert found == ["token"] * 6


def test_status_has_every_warning_of_the_console():
    view = views.fleet(node_views.broken_node(), cache_views.troubled_fleet().nodes[0])
    printed = status_json(view)["warnings"]
    assert {f"{each.subject}: {each.text}" for each in list_warnings(view)} == set(printed)
    for fact in ("GPU 3: ", "w-0: disk tier: /mnt/nvme0 is full", "w-3: down: OOM", "exited with status 1"):
        assert fact in str(printed)


def test_status_notes_how_often_a_worker_has_crashed(capsys):
    workers = [views.worker(f"w-{crashes}", crashes=crashes) for crashes in range(3)]
    _print_status(views.fleet(views.node("node-0", workers)))
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert "crashed" not in rows["w-0"]
    assert rows["w-1"].rstrip().endswith("crashed 1 time")
    assert rows["w-2"].rstrip().endswith("crashed 2 times")
