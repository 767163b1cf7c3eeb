"""The demo's captions on the console."""

import contextvars
from contextlib import asynccontextmanager
from dataclasses import replace

from stoker_console.demo.captions import Caption
from stoker_console.ui.demo_app import HANDS_OFF_S, DemoApp
from support import fleet_views as views
from support.keyboard import Operator

FIX = Caption(3, "An incident names the fix", "The decode pool is too small.", (("A", "previews it"),), "Incidents")
SPILL = Caption(5, "The KV cache spills to disk", "Memory is full.", screen="Cache")


@asynccontextmanager
async def watching():
    source = views.FakeSource(views.busy_fleet())
    async with DemoApp(source).run_test(size=(80, 24)) as pilot:
        operator = Operator(pilot, source)
        await operator.sees("? help")
        yield operator


async def test_it_turns_to_a_captions_screen_only_until_a_key_is_pressed():
    async with watching() as operator:
        contextvars.Context().run(operator.app.tell, FIX)  # the story runs beside the app, not in it
        await operator.until(lambda screen: "DEMO 3/5" in screen and operator.app.current_mode == "Incidents")
        for words in (FIX.headline, FIX.detail, "A  previews it"):
            assert words in operator.screen()
        await operator.pilot.press("2")
        operator.app.tell(SPILL)
        await operator.sees(SPILL.headline)
        assert operator.app.current_mode == "Pools"


async def test_the_fix_is_left_to_a_person_who_is_at_the_keys():
    async with watching() as operator:
        app = operator.app
        assert app.time_to_act_s(1.0) == HANDS_OFF_S - 1
        assert app.time_to_act_s(1000.0) < 0
        await operator.pilot.press("down")
        assert app.time_to_act_s(1000.0) > 0


async def test_the_incident_of_a_caption_is_selected_though_another_was():
    earlier, new = views.incident("old", closed_at=views.NOW - 60), views.incident("new")
    async with watching() as operator:
        operator.serve(views.with_incidents(views.busy_fleet(), earlier))
        await operator.press("6", sees="►old")
        operator.source.current = views.with_incidents(views.busy_fleet(), earlier, new)
        operator.app.tell(replace(FIX, subject="new"))
        await operator.sees("►new")
