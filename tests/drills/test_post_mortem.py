"""Drill 8: a real worker hung in the night with no console open, and the fleet was down for a while."""

import asyncio
import re
import time
import zipfile
import zlib
from pathlib import Path

import pytest

from stoker_console.ui.app import ConsoleApp
from stoker_fleet.fleet_file.files import load_fleet, read_token
from stoker_fleet.history.bundle import open_bundle
from stoker_fleet.history.times import iso_time
from support.arrivals import arriving
from support.fleet import eventually, fleet_up
from support.keyboard import Operator, live_console
from support.streams import do

pytestmark = pytest.mark.full

FAULTY = str(Path(__file__).parents[1] / "support/faulty_engine")
PRIVATE = "the patient's name is Zebulon"


def incidents(fleet):
    return fleet.ask_agent("node-0", "/v1/status")["incidents"]


def unpacked(bundle):
    with zipfile.ZipFile(bundle) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    return b"".join(zlib.decompress(part) if name.startswith("frames/") else part for name, part in parts.items())


def the_night(fleet, faults):
    """Returns the incident, and how many requests were answered."""

    def ask(number):
        options = {"max_tokens": 20, "extra_body": {"ignore_eos": True}}
        return fleet.client.completions.create(model="model", prompt=f"{number}: {PRIVATE}", **options)

    with arriving(ask, 2) as answers:
        eventually(lambda: len(answers) > 8)
        (faults / f"stuck-{fleet.workers()['worker-1']['pid']}").touch()
        (opened,) = eventually(lambda: incidents(fleet))
        do(fleet, "incidents", "note", opened["id"], "looking | *now*")
        eventually(lambda: time.time() > opened["opened_at"] + 4)  # two frames
        do(fleet, "restart", "worker-1")
        eventually(lambda: incidents(fleet)[0]["closed_at"])
    ended_at = time.time()
    eventually(lambda: time.time() > ended_at + 4)
    return incidents(fleet)[0], len(answers)


async def test_the_night_is_replayed_and_exported_and_its_bundle_opens_offline(tiny_model, tmp_path):
    state, bundle = tmp_path / "fleet", tmp_path / "night.stoker"
    options = {"env": {"PYTHONPATH": FAULTY, "STOKER_TEST_FAULTS": str(tmp_path)}}
    with fleet_up(state, tiny_model, "--mixed", 2, "--max-wait", 120, "--ttft-ms", 8000, **options) as fleet:
        incident, answered = await asyncio.to_thread(the_night, fleet, tmp_path)
    stopped_at = time.time()
    during = iso_time(incident["opened_at"] + 3)

    with fleet_up(state, tiny_model, "--mixed", 2, "--max-wait", 120, "--ttft-ms", 9000, **options) as fleet:
        token = read_token(load_fleet(fleet.file))
        async with live_console(fleet.file) as operator:
            await operator.sees("2 ready")
            await operator.burst(f":replay {during}\n", sees="worker-1 STALLED")
            assert " REPLAY " in operator.screen()
            await operator.burst("RyAy", sees="worker-1 STALLED")
            assert not operator.app.screen.is_modal and "R restart" not in operator.screen()
            assert "noted by" not in operator.screen()  # a note is no change
            await operator.burst("[", sees="2 ready")
            await operator.burst("]", sees="worker-1 STALLED")
            await operator.burst("p", sees="► playing")
            await operator.until(lambda screen: "1 stalled" not in screen)
            await operator.burst(f":replay {iso_time(stopped_at + 0.2)}\n", sees=" GAP ")
            assert "worker-0" not in operator.screen() and "recorded nothing" in operator.screen()
            await operator.burst(f":export {bundle}\n", sees="Wrote ")
            await operator.burst(":live\n", sees="2 ready")

    timeline = bundle.with_suffix(".md").read_text()
    rows = [row for row in timeline.partition("## Timeline")[2].splitlines() if row.startswith("| ")]
    story = ("**alert**", r"looking \| \*now\*", "restart asked for", "| resolved", "**gap**", "8000 to 9000")
    order = [next(number for number, row in enumerate(rows) if words in row) for words in story]
    assert order == sorted(order)
    assert re.search(rf"\| Whole period \| {answered} \| {answered} \| 0 \| 0 \|", timeline)

    with open_bundle(bundle) as replay:
        async with ConsoleApp(replay).run_test(size=(120, 40), notifications=True) as pilot:
            offline = Operator(pilot, replay)
            await offline.sees(" REPLAY ")
            await offline.burst(f":replay {during}\n", sees="worker-1 STALLED")
            await offline.burst(":audit\n", sees="restart asked for")
    everything = timeline.encode() + unpacked(bundle)
    assert b"worker-1" in everything and b"Zebulon" not in everything and token.encode() not in everything
