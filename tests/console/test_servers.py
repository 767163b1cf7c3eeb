"""Other engines' servers in the console and in `stoker status`: what is not reported, and what cannot be done."""

import dataclasses

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from stoker_console.cli.read import status_json
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.details import details_page
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.overview import Overview, screen_layout
from stoker_console.ui.panels.rebalance import Outlook, rebalance_body
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.action import Verb
from stoker_fleet.history.archive import Moment
from stoker_fleet.history.frames import pack_view
from stoker_fleet.history.impact import Impact, impact_of
from stoker_fleet.history.scene import view_of
from stoker_fleet.operation import AutopilotMode, LeadStatus, ModelStatus
from stoker_fleet.planning.splits import NOT_FORECAST
from stoker_fleet.previews.direct import plan_action, preview_role_change
from stoker_fleet.view import Targets
from support import fleet_views as views
from support import server_views as servers
from support.fleet_views import NOW
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)


def several_engines():
    workers = [servers.server(), servers.server("gpu-2-8000", kv_share=0.8, queued=3, preemptions=17), servers.llama()]
    workers += [servers.silent(), servers.down(servers.server("gpu-3-8000"))]
    return servers.watched(*workers, traffic=views.sparse_traffic(NOW - 600), targets=Targets(ttft_ms=1000))


def first_screen(view, width=200, height=47):
    fleet = FleetFigures(view)
    lines = Overview(fleet, Session(), screen_layout(fleet, width, height)).lines(fleet.workers, 0, 0)
    return ["".join(segment.text for segment in line) for line in lines]


async def test_watched_servers():
    async with console(several_engines()) as operator:
        operator.assert_screen_is("watch")
        await operator.burst("5", sees="KV IN USE")
        operator.assert_screen_is("watch_cache")
        await operator.burst("1CDRrPMaA?", sees="only watched")
        assert "cordon" not in operator.screen()
        await operator.burst("\x1b8", sees="That takes a gateway")
        await operator.burst(":try\n", sees="Watching only: no prompt can be sent")
        await operator.burst("1", sees="Workers")
        await operator.pilot.resize_terminal(200, 50)
        await operator.sees("Events")
        operator.assert_screen_is("watch")


async def test_each_worker_of_a_fleet_has_only_its_own_keys():
    def keys():
        return {word for word in ("role", "cordon", "drain", "restart") if word in operator.screen().splitlines()[-1]}

    view = servers.routed(servers.llama(), servers.launched(), views.worker(), traffic=views.sparse_traffic(NOW - 600))
    async with console(view, (200, 50)) as operator:
        operator.assert_screen_is("servers")
        assert keys() == {"cordon", "drain"}
        await operator.burst("Rrj", sees="►own-41002")
        await operator.pilot.pause()
        assert keys() == {"role", "cordon", "drain", "restart"}  # and R has not come back to act on this row
        await operator.burst("D", sees="finish in place")


def test_a_server_that_reports_nothing_shows_no_zero():
    view = servers.watched(servers.silent())
    fleet = FleetFigures(view)
    page = ["".join(segment.text for segment in line) for line in details_page(fleet.workers[0], 30)]
    (row,) = (line for line in first_screen(view) if "►old-8080" in line)
    assert row.split("● ready")[1].split() == [*["n/a"] * 6, "0", "n/a", "│"]  # it has not restarted
    assert not {"0", "0%"} & {word for line in first_screen(view)[:20] for word in line.split()}
    assert [line.split()[0] for line in page if "0" in line.split()] == ["restarts"]


def test_totals_leave_out_what_is_not_reported():
    unsaid = servers.server("gpu-9-8000", known=frozenset(), running=100, kv_share=0.0)
    pool = FleetFigures(servers.routed(servers.server(), servers.llama(), unsaid)).pools[Role.MIXED]
    assert (pool.running, pool.kv.held, pool.tokens_per_s, pool.busy_share) == (14, 0.41, 242, None)


def test_status_has_null_for_what_is_not_reported():
    view = servers.routed(servers.llama(), servers.down(servers.server()), views.worker())
    llama, down, ours = status_json(view)["workers"]
    assert llama.keys() == ours.keys()
    assert (llama["running"], llama["generated_tokens"], llama["external"].engine) == (2, 88_000, "llama.cpp")
    assert [llama[name] for name in ("preemptions", "cached_tokens", "kv", "steps", "busy_s")] == [None] * 5
    assert (down["running"], ours["preemptions"]) == (None, 0)


def test_a_recording_remembers_what_was_not_reported():
    view = servers.watched(servers.llama(), servers.silent())
    assert first_screen(view_of(Moment(at=NOW, frame=pack_view(view)[0]))) == first_screen(view)
    only_tokens = [views.sample(NOW, output_tokens=40)]
    assert impact_of(only_tokens, Targets(ttft_ms=1000), watch_only=True) == Impact(*[None] * 8)


@pytest.mark.parametrize("fleet", [servers.watched, servers.routed])
def test_a_servers_text_stays_text_at_every_size(fleet):
    nasty = "[/x]\x1b[31m模型\n\u202e" * 300
    worker = servers.server(url=nasty, engine_version=nasty, served_name=nasty)
    view = fleet(worker, servers.down(servers.llama(), nasty), servers.silent())
    for width, height in ((50, 8), (80, 21), (120, 37), (161, 30), (200, 47)):
        lines = first_screen(view, width, height)
        assert (len(lines), {cell_len(line) for line in lines}) == (height, {width})
        assert not any(character in line for line in lines for character in "\x1b\n\u202e")


def test_previews_say_what_happens_to_a_server():
    adopted, own = servers.silent(), servers.launched()
    view = servers.routed(adopted, own)
    assert "Running requests (n/a) finish in place" in plan_action(view, Verb.DRAIN, "node-0", adopted)[1].effects
    action, preview = plan_action(view, Verb.RESTART, "node-0", None)
    assert (action.worker, preview.command) == (own.id, "stoker restart own-41002")
    assert "cache may be lost" in preview_role_change(view, own, Role.DECODE).effects[-1]
    with pytest.raises(StokerError, match="adopted server, which Stoker does not restart"):
        plan_action(view, Verb.RESTART, "node-0", adopted)
    with pytest.raises(StokerError, match="role Stoker cannot change"):
        preview_role_change(view, adopted, Role.DECODE)
    with pytest.raises(StokerError, match="only watches"):
        plan_action(servers.watched(adopted), Verb.CORDON, "node-0", adopted)


def test_pools_says_once_why_another_engine_has_no_forecast():
    view = servers.routed(servers.server())
    (node,), model = view.nodes, view.workers[0].model
    lead = LeadStatus(AutopilotMode.ADVISE, [ModelStatus(model, None, autopilot_note=NOT_FORECAST)], [])
    view = dataclasses.replace(view, nodes=(dataclasses.replace(node, status=replace(node.status, lead=lead)),))
    outlook = Outlook(model, replace(views.forecast(), splits=[], best=None, caveat=NOT_FORECAST))
    lines = rebalance_body(FleetFigures(view), outlook, [], 0, (), 200, 20)
    assert "".join(part.text for line in lines for part in line).count("Another engine serves it") == 1
