import pytest

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from support import fleet_views as views
from support.keyboard import console

pytestmark = pytest.mark.timeout(120)


async def test_selection_follows_the_worker_among_a_thousand():
    view = views.large_fleet()
    async with console(view) as operator:
        await operator.press("G", "k", sees="►w-998 ")
        operator.serve(views.fleet(*reversed(view.nodes), name="reversed"))
        await operator.until(lambda screen: "reversed" in screen and "►w-998 " in screen)


async def test_a_role_change_defaults_to_no_and_pins_its_worker():
    view = views.busy_fleet()
    async with console(view) as operator:
        await operator.press("r", sees="$ stoker role prefill-0 decode")
        await operator.press("enter", sees="►prefill-0")
        assert operator.source.role_changes == []
        await operator.press("r", sees="The prefill pool will be empty")
        operator.serve(views.fleet(views.node(workers=[views.worker("prefill-0", Role.PREFILL, incarnation=2)])))
        await operator.press("j", "y", sees="prefill-0 is now mixed")
        assert operator.source.role_changes == [(view.workers[0], Role.MIXED)]


async def test_a_refusal_is_shown_as_plain_text():
    async with console(views.busy_fleet()) as operator:
        operator.source.refusal = StokerError("[/x]\x1b[31mgone")
        await operator.press("r", sees="Change role")
        await operator.press("right", "enter", sees="failed: [/x]gone")


async def test_read_only_has_no_role_action():
    async with console(views.busy_fleet(), readonly=True) as operator:
        await operator.press("r", "y", "j", sees="►decode-0")
        assert "READ-ONLY" in operator.screen() and "r role" not in operator.screen()
        assert operator.source.role_changes == []


async def test_freezing_holds_the_view():
    async with console(views.busy_fleet(), (140, 24)) as operator:
        await operator.press("p", sees="FROZEN")
        operator.serve(views.busy_fleet(at=views.NOW + 5))
        await operator.sees("FROZEN 5 s")
        assert "08:00:00 UTC" in operator.screen()
        await operator.press("p", sees="08:00:05 UTC")


async def test_quitting_an_owned_fleet_asks_first():
    async with console(views.busy_fleet(), owns_fleet=True) as operator:
        await operator.sees("q stop the fleet")
        await operator.press("q", sees="Stop the fleet?")
        await operator.press("enter", sees="►prefill-0")
        await operator.press("ctrl+c", sees="Stop the fleet?")
        await operator.pilot.press("y")
    assert operator.app.return_code == 0


async def test_every_dialog_survives_untrusted_text_and_a_tiny_terminal(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with console(views.hostile_fleet("[/x]\x1b[31m模型" * 500)) as operator:
        for key, title in (("?", "Help"), ("d", "esc closes"), ("e", "Warnings and"), ("r", "Yes, change it")):
            await operator.press(key, sees=title)
            assert "\x1b" not in operator.screen()
            await operator.pilot.resize_terminal(8, 3)
            await operator.pilot.resize_terminal(80, 24)
            await operator.press("escape", sees="? help")


@pytest.mark.parametrize(("key", "verb"), [("C", "cordon"), ("D", "drain"), ("R", "restart")])
async def test_an_action_is_previewed_and_defaults_to_no(key, verb):
    view = views.busy_fleet()
    async with console(view) as operator:
        await operator.press(key, sees=f"$ stoker {verb} {view.workers[0].id}")
        await operator.press("enter", sees="? help")
        assert operator.source.actions == []
        await operator.press(key, sees=f"Yes, {verb} it")
        await operator.press("y", sees="Asked")
        (action,) = operator.source.actions
        assert (action.verb, action.worker) == (verb, view.workers[0].id)


async def test_draining_the_last_worker_needs_the_models_name():
    view = views.fleet(views.busy_fleet().nodes[0])
    (worker,) = view.workers
    async with console(view) as operator:
        await operator.press("D", sees="No worker will be left")
        await operator.press("y", "enter", "backspace", sees=f"Type {worker.model} to go ahead")
        assert operator.source.actions == []
        await operator.pilot.press(*worker.model)
        await operator.press("enter", sees="Asked")
        assert [action.verb for action in operator.source.actions] == ["drain"]
