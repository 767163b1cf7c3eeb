"""The console's side of fleet operations, by pressing keys."""

import dataclasses

import pytest
from msgspec.structs import replace
from textual.events import Key

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import (
    AutopilotMode,
    Move,
    OperationState,
    Probe,
    Rebalance,
    Reload,
    Rollback,
    Scale,
    StepState,
)
from support import fleet_views as views
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)

ASKED = "y confirms"
SCREENS = {"2": "on target", "3": "L reload", "4": "X cancel", "1": "Workers"}


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_every_screen(size):
    async with console(views.led_fleet(reloading=True, simulated=True), size) as operator:
        for (key, phrase), name in zip(SCREENS.items(), ("pools", "models", "operations", None), strict=True):
            await operator.press(key, sees=phrase)
            await operator.sees("? help")
            if name:
                operator.assert_screen_is(name)
            assert "SIMULATED" in operator.screen()
        await operator.press("?", sees="Help · SIMULATED")


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_every_screen_before_anything_has_happened(size):
    async with console(views.led_fleet(history=[]), size) as operator:
        operator.source.refusal = StokerError("a forecast needs 8 requests, and there have been 0")
        for name, phrase in (("pools", "needs 8 requests"), ("models", "L reload"), ("operations", "Operations")):
            await operator.burst(f":{name}\n", sees=phrase)
            operator.assert_screen_is(f"{name}_empty")


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_a_bad_canary_is_beside_the_old_version(size):
    view = views.led_fleet(reloading=True)
    reload = view.lead.operations[-1]
    old, new = reload.canary
    reload.steps[2].state, reload.steps[3] = StepState.RUNNING, replace(reload.steps[4], subject="w-1")
    reload.canary_fault = "91% of its answers ran into their length limit, against 2%"
    reload.canary = [
        replace(old, probe=Probe("Paris.", True)),
        replace(new, cut_short_share=0.91, probe=Probe("Paris. Paris. Paris. Paris. Paris. Paris. Paris.", False)),
    ]
    async with console(view, size) as operator:
        await operator.burst(":rollout\n", sees="length cut-offs ×")
        operator.assert_screen_is("canary")


async def test_a_rebalance_is_chosen_previewed_and_watched():
    async with console(views.led_fleet()) as operator:
        await operator.press("2", sees="on target")
        assert "►2P + 4D" in operator.screen() and "1:2 input:output" in operator.screen()
        await operator.press("k", "enter", sees=ASKED)
        await operator.press("enter", sees="►1P + 5D")
        assert operator.source.submitted == []
        await operator.press("enter", sees=ASKED)
        await operator.press("y", sees="#9 Doing a rebalance")
        assert operator.source.submitted == [(Rebalance("chat", 1, 5), None)]


@pytest.mark.parametrize(
    ("keys", "ttft", "inter_token", "keeps_up"),
    [("k", "310 ms → 620 ms", "71 ms → 34 ms", True), ("jj", "310 ms → ≥220 ms", "71 ms → ≥300 ms", False)],
)
async def test_a_rebalance_is_previewed_with_its_predicted_latencies(keys, ttft, inter_token, keeps_up):
    async with console(views.led_fleet()) as operator:
        await operator.press("2", sees="on target")
        await operator.press(*keys, "enter", sees=ASKED)
        shown = operator.screen()
        assert f"Predicted p90 TTFT: {ttft}" in shown and f"Predicted p90 inter-token latency: {inter_token}" in shown
        assert ("would not keep up" not in shown) == keeps_up


async def test_with_too_little_data_it_says_so_and_still_offers_each_split():
    async with console(views.led_fleet()) as operator:
        operator.source.outlook = Forecast(caveat="only 3 requests so far")
        await operator.press("2", sees="only 3 requests so far")
        assert "5P + 1D" in operator.screen() and "best" not in operator.screen()
        await operator.press("k", "enter", sees="No prediction: only 3 requests so far")
        await operator.press("escape", "m", sees="►1M")


async def test_advice_is_applied_from_the_first_screen_once_its_preview_is_there():
    async with console(views.led_fleet()) as operator:
        assert "ADVICE  2P + 4D → 1P + 5D for chat" in operator.screen()
        operator.source.open.clear()
        await operator.press("A", "y", sees="Asking the lead")
        operator.source.open.set()
        await operator.sees(ASKED)
        assert operator.source.submitted == [] and "Advised because: input:output fell" in operator.screen()
        await operator.press("y", sees="#9")
        assert operator.source.submitted == [(views.ADVICE.change, None)]


async def test_the_reload_form_names_a_bad_field_and_outlives_a_refusal():
    async with console(views.led_fleet()) as operator:
        await operator.press("3", sees="L reload")
        await operator.press("L", sees="New weights for chat")
        await operator.press("enter", sees="Source: give a")
        await operator.press(*"a/q1", "down", "5", "enter", sees="Canary share: '5' is not a share")
        operator.source.refusal = StokerError("no [/such] model")
        await operator.press("%", "enter", sees="no [/such] model")
        operator.source.refusal = None
        await operator.press("y", "enter", sees="a/q1")
        await operator.press("enter", sees="Type chat to go ahead")
        await operator.burst("chat\n", sees="#9")
        assert operator.source.submitted == [(Reload("chat", "a/q1", 0.05), "chat")]


async def test_keys_that_arrive_in_one_burst_each_reach_their_own_field():
    async with console(views.led_fleet()) as operator:
        await operator.press("3", sees="L reload")
        await operator.press("S", sees="6 now")
        for key in ["7", "down", *"mixed", "enter"]:
            operator.app.post_message(Key(key, key if len(key) == 1 else None))
        await operator.until(lambda screen: ASKED in screen or "× Workers:" in screen)
        assert "Would scale chat" in operator.screen()


async def test_rollback_scale_and_move_reach_the_lead():
    async with console(views.led_fleet()) as operator:
        await operator.press("3", "B", sees="Type chat to go ahead")
        await operator.burst("chat\n", sees="X cancel")
        for key, opens, typed in (
            ("S", "6 now", ["7", "down", *"mixed", "enter"]),
            ("M", "w-6", ["enter"]),
        ):
            await operator.press("3", sees="L reload")
            await operator.press(key, sees=opens)
            await operator.press(*typed, sees=ASKED)
            await operator.press("y", sees="X cancel")
        operator.source.name_to_type = "chat"
        await operator.press("1", sees="►w-0")
        await operator.press("M", sees="Which model should w-0 serve?")
        await operator.press("enter", sees="to go ahead")
        await operator.press("enter", *"chat", "enter", sees="X cancel")
        assert operator.source.submitted == [
            (Rollback("chat"), "chat"),
            (Scale("chat", 7, Role.MIXED), None),
            (Move("chat", "w-6"), None),
            (Move("code", "w-0"), "chat"),
        ]


async def test_history_cancel_and_the_news_of_a_failure():
    first, *rest = views.operations()
    async with console(views.led_fleet(history=rest)) as operator:
        operator.source.older = [first]
        await operator.press("4", sees="1 of 4")
        await operator.press("X", sees="$ stoker cancel 4")
        await operator.press("y", sees="Cancelling #4")
        await operator.press("G", sees="was 64 ms against 50 ms")
        await operator.press("X", sees="#1 has already ended")
        assert operator.source.cancelled == [4] and "#3 failed" not in operator.screen()
        failed = replace(rest[-1], state=OperationState.FAILED, ended_at=views.NOW, cause="out of memory")
        operator.serve(views.led_fleet(history=[*rest[:-1], failed]))
        await operator.sees("#4 failed: out of memory")


async def test_the_autopilot_is_switched_and_a_pin_is_lifted():
    async with console(views.led_fleet()) as operator:
        await operator.press("a", sees="$ stoker autopilot act")
        await operator.press("j", "y", sees="The autopilot is set to off")
        await operator.press("j", "j", "j", "P", sees="$ stoker unpin w-3")
        await operator.press("y", sees="unpin w-3")
        assert operator.source.modes == [AutopilotMode.OFF]
        await operator.until(
            lambda _: [(each.verb, each.worker) for each in operator.source.actions] == [("unpin", "w-3")]
        )


async def test_read_only_has_no_changing_key_on_any_screen():
    async with console(views.led_fleet(reloading=True), (120, 40), readonly=True) as operator:
        for number in "12345":
            await operator.pilot.press(number)
            for key in [*"rCDRPMLBSXAaTF", *(["enter"] if number in "2" else [])]:
                await operator.pilot.press(key)
                assert not operator.app.screen.is_modal, (number, key)
        await operator.press("?", sees="Actions are off.")
        assert not any(
            word in operator.screen().split("Help")[1] for word in ("cancel it", "roll it", "drain it", "flush")
        )


async def test_a_lead_that_is_down_is_said_on_every_screen():
    async with console(views.led_fleet(reloading=True, lead_error="connection refused")) as operator:
        operator.source.refusal = StokerError("cannot reach node-0")
        for key, phrase in (
            ("2", "No forecast: cannot reach"),
            ("3", "Versions"),
            ("4", "waits for the lead"),
            ("1", "Workers"),
        ):
            await operator.press(key, sees=phrase)
            assert "The lead (node-0) is down: connection refused" in operator.screen()


async def test_the_selection_survives_workers_coming_and_going():
    workers = views.led_fleet().workers
    async with console(views.led_fleet()) as operator:
        await operator.press("G", sees="►w-6")
        operator.serve(views.fleet(views.node(workers=[views.worker("added"), *workers[4:]])))
        await operator.until(lambda screen: "4 of 4" in screen and "►w-6" in screen)
        await operator.press("p", sees="FROZEN")
        operator.serve(views.fleet(views.node(workers=[])))
        await operator.press("P", sees="w-6 has left the fleet")
        await operator.press("p", sees="no workers")
        for key, phrase in (("2", "Splits"), ("3", "no models"), ("4", "n/a")):
            await operator.press(key, "j", "enter", "L", "X", sees=phrase)


async def test_untrusted_text_and_a_tiny_terminal_harm_no_screen():
    nasty = "[/x]\x1b[31m模型\n" * 300
    view = views.led_fleet(reloading=True)
    status = views.with_every_text(view.nodes[0].status, nasty)
    node = dataclasses.replace(view.nodes[0], status=status, workers=tuple(status.workers))
    async with console(dataclasses.replace(view, nodes=(node,))) as operator:
        operator.source.outlook = replace(views.forecast(), caveat=nasty)
        for key, phrase in SCREENS.items():
            await operator.press(key, sees=phrase)
            assert "\x1b" not in operator.screen() and "[/x]" in operator.screen()
            await operator.pilot.resize_terminal(8, 3)
            await operator.pilot.resize_terminal(80, 24)


async def test_a_yes_typed_before_its_question_is_no_answer():
    async with console(views.led_fleet()) as operator:
        await operator.burst("yyyyR", sees=ASKED)
        await operator.press("escape", sees="? help")
        assert operator.source.actions == []
