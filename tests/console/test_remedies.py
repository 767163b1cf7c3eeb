"""Remedies and actions on nodes, by pressing keys."""

import dataclasses

import pytest
from msgspec.structs import replace

from stoker_core.cache_report import TierName
from stoker_fleet.action import Action, Verb
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.incident import Remedy
from stoker_fleet.operation import Rollback
from stoker_fleet.state import GatewayReport, State
from support import fleet_views as views
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)


def troubled(remedy=None, **changes):
    return views.with_incidents(views.busy_fleet(), views.incident(remedy=remedy, **changes))


async def test_an_incident_is_announced_once_and_its_remedy_is_on_one_key_everywhere():
    async with console(views.busy_fleet()) as operator:
        await operator.burst("3", sees="L reload")
        operator.serve(troubled())
        operator.serve(troubled())
        await operator.sees("New incident: decode-0 has stalled")
        first, _, third, *_ = operator.screen().splitlines()
        assert "▲ 1 incident" in first and third.startswith(" ▲ decode-0 has stalled") and third.endswith("A fix")
        assert len(operator.app._notifications) == 1
        operator.app.clear_notifications()
        await operator.burst("A", sees="For i-1: decode-0 has stalled")
        assert "$ stoker restart decode-0" in operator.screen() and "meanwhile: 1 prefill" in operator.screen()
        await operator.press("enter", sees="L reload")
        assert operator.source.actions == []
        await operator.burst("A", sees="y confirms")
        await operator.burst("y", sees="Asked node-1 to restart decode-0")
        assert [(each.verb, each.worker, each.incarnation) for each in operator.source.actions] == [
            ("restart", "decode-0", 1)
        ]


async def test_a_remedy_is_refused_once_its_worker_has_restarted_or_its_incident_has_closed():
    async with console(troubled()) as operator:
        assert "New incident" not in operator.screen()
        await operator.burst("p", sees="FROZEN")
        operator.serve(views.fleet(troubled().nodes[0], views.node("node-1", [views.worker(incarnation=2)])))
        await operator.burst("A", sees="decode-0 has restarted since")
        operator.serve(troubled(closed_at=views.NOW))
        await operator.burst("A", sees="i-1 has closed")
        assert not operator.app.screen.is_modal


async def test_each_kind_of_remedy_gets_its_own_preview():
    trim = CacheChange(CacheVerb.TRIM, None, TierName.DEVICE)
    async with console(troubled(Remedy("reboot [/it]", "sudo reboot"))) as operator:
        await operator.burst("A", sees="This takes a person")
        assert "To do   reboot [/it]" in operator.screen() and "$ sudo reboot" in operator.screen()
        operator.serve(troubled(Remedy("trim", cache_change=trim)))
        await operator.burst("\x1bA", sees="Type local to go ahead")
        assert "For i-1" in operator.screen() and "$ stoker cache trim" in operator.screen()
        await operator.burst("local\n", sees="Done: ")
        operator.app.clear_notifications()
        operator.serve(troubled(Remedy("roll back", change=Rollback("chat"))))
        await operator.burst("A", sees="Type chat to go ahead")
        await operator.burst("chat\n", sees="#9")
        assert (operator.source.cache_changes, operator.source.submitted) == ([trim], [(Rollback("chat"), "chat")])


async def test_a_reclaim_says_how_many_blocks_come_back():
    leaky = views.worker()
    leaky.report.kv.leaked_blocks = 80
    remedy = Remedy("reclaim", action=Action(Verb.RECLAIM, "node-0", "decode-0"))
    view = views.with_incidents(views.fleet(views.node(workers=[leaky])), views.incident(remedy=remedy))
    async with console(view) as operator:
        await operator.burst("A", sees="Leaked blocks (80 of 1,024) return")
        await operator.burst("y", sees="Asked node-0 to reclaim decode-0")


async def test_nodes_are_acted_on_together_and_the_whole_fleet_needs_a_name():
    view = views.large_fleet(24)
    async with console(view) as operator:
        controls = operator.app.desk.controls
        operator.source.unreachable = {"node-2"}
        controls.act(Verb.CORDON, ["node-1", "w-9", "node-2"])
        await operator.sees("$ stoker cordon node-1 node-2")
        assert "and 8 more" in operator.screen() and "left: 2 prefill, 6 decode" in operator.screen()
        await operator.burst("y", sees="only 1 of 2 were")
        assert [(each.node, each.worker) for each in operator.source.actions] == [("node-1", None), ("node-2", None)]
        controls.act(Verb.DRAIN, ["node-1", "node-7"])
        await operator.sees("node-7 has left the fleet")
        operator.app.clear_notifications()
        controls.act(Verb.RESTART, [node.id for node in view.nodes])
        await operator.sees(f"Type {views.MODEL} to go ahead")
        await operator.burst("y\n", sees="to go ahead")
        assert len(operator.source.actions) == 2
        await operator.burst(f"xx\x7f\x7f\x7f{views.MODEL}\n", sees="STOKER")  # a slip, mended in the same burst
        await operator.until(lambda _: len(operator.source.actions) > 2)


async def test_a_cordoned_node_is_uncordoned_and_a_stalled_worker_is_not_waited_for():
    held = views.node("node-1", [views.worker(cordoned=True, state=State.STALLED)])
    held.status.workers[0].report.running = 41
    held = dataclasses.replace(held, status=replace(held.status, cordoned=True))
    async with console(views.fleet(views.busy_fleet().nodes[0], held)) as operator:
        operator.app.desk.controls.act(Verb.CORDON, ["node-1"])
        await operator.sees("$ stoker uncordon node-1")
        await operator.burst("n:fleet decode-0\nR", sees="stacks are saved first")
        assert "Running requests (41)" in operator.screen()
        await operator.burst("y", sees="Asked")
        assert [each.drain_s for each in operator.source.actions] == [0]


@pytest.mark.parametrize("still_routed", [False, True])
async def test_a_lost_nodes_workers_are_not_capacity(still_routed):
    gateway = views.gateway(report=GatewayReport(workers=["near", *["far"] * still_routed]))
    lost = views.node("node-1", [views.worker("far")], age_s=40.0, error="connection refused")
    async with console(views.fleet(views.node("node-0", [views.worker("near")], gateway=gateway), lost)) as operator:
        await operator.burst(":fleet near\nD", sees="$ stoker drain near")
        assert ("No worker will be left" in operator.screen()) != still_routed


async def test_keys_that_follow_a_forms_key_in_one_burst_are_typed_into_it():
    async with console(views.led_fleet()) as operator:
        await operator.burst("3Lqwen/v2-8b", sees="qwen/v2-8b")
        assert operator.app.is_running and operator.app.current_mode == "Models"


async def test_a_key_on_an_incident_touches_no_more_than_its_remedy():
    remedy = Remedy("Drain w-9", action=Action(Verb.DRAIN, "node-1", "w-9"))
    view = views.with_incidents(views.large_fleet(24), views.incident(remedy=remedy, subject="node-1"))
    async with console(view) as operator:
        await operator.burst("6D", sees="$ stoker drain w-9")
