"""Drill 7: a real worker's disk tier fills a volume that is smaller than its cap."""

import asyncio
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.faulty_cache.small_volume import used_bytes
from support.fleet import eventually, fleet_up
from support.keyboard import live_console

pytestmark = pytest.mark.full

BLOCK_BYTES = 8192
VOLUME_BYTES, CAP_BYTES = 3 * 2**20, 4 * 2**20
PROMPT_TOKENS, REUSABLE_TOKENS = 330, 320
FAULTY = str(Path(__file__).parents[1] / "support/faulty_cache")


def ask(fleet, seed):
    prompt = random.Random(seed).choices(range(256), k=PROMPT_TOKENS)
    answer = fleet.client.completions.create(
        model="model", prompt=prompt, max_tokens=2, temperature=0, extra_body={"ignore_eos": True}
    )
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens


def disk(fleet):
    return fleet.ask_agent("node-0", "/v1/status")["workers"][0]["report"]["kv"]["tiers"]["disk"]


def keep_asking(fleet, stop):
    """One hot prompt, which the three new ones between its turns push out of memory. Returns its answers."""
    answers = [ask(fleet, "hot")]
    while not stop.wait(0.1):  # so that the console gets some of the cores
        for number in range(3):
            ask(fleet, f"{len(answers)}-{number}")
        answers.append(ask(fleet, "hot"))
    return answers


async def test_a_full_disk_is_bypassed_trimmed_and_rejoins_while_serving_goes_on(tmp_path, tiny_model):
    volume, stop = tmp_path / "nodes/node-0/kv", threading.Event()
    flags = ("--mixed", 1, "--kv-device", 32 * BLOCK_BYTES, "--kv-host", 48 * BLOCK_BYTES, "--kv-disk", CAP_BYTES)
    env = {"PYTHONPATH": FAULTY, "STOKER_TEST_VOLUME": str(volume), "STOKER_TEST_VOLUME_BYTES": str(VOLUME_BYTES)}
    with fleet_up(tmp_path, tiny_model, *flags, env=env) as fleet, ThreadPoolExecutor(1) as clients:
        traffic = clients.submit(keep_asking, fleet, stop)
        try:
            async with live_console(fleet.file, (80, 24)) as operator:
                await operator.burst(":cache\n", sees="FULL  bypassed")
                for fact in ("iB free · 1 write error · 0 checksum failures", "tenant anonymous writes most", "A fix"):
                    await operator.sees(fact)
                full = disk(fleet)
                assert max(full["volume_free_bytes"], VOLUME_BYTES - used_bytes(volume)) < VOLUME_BYTES / 8
                assert json.loads((await asyncio.to_thread(fleet.run, "cache", "--json")).stdout)["disks"][0]["full"]
                await operator.press("enter", sees="full, bypassed")
                await operator.press("A", sees="$ stoker cache trim node-0 --tier disk")
                assert "Expected loss of hits: about" in operator.screen()
                await operator.press("y", sees="rejoining")
                trimmed = disk(fleet)
                assert used_bytes(volume) < VOLUME_BYTES * 0.85 and trimmed["dropped_blocks"]
                await operator.until(lambda _: not operator.source.view().open_incidents)
                (incident,) = operator.source.view().incidents
            eventually(lambda: disk(fleet)["written_bytes"] > trimmed["written_bytes"], "the tier to be written again")
        finally:
            stop.set()
        (text, _), *later = traffic.result()
        after = disk(fleet)
        assert incident.kind == "full_disk"
        assert {each for each, _ in later} == {text}
        assert later[-1][1] == REUSABLE_TOKENS and after["hit_tokens"] > trimmed["hit_tokens"]
        assert (after["full"], after["write_errors"]) == (False, full["write_errors"])
