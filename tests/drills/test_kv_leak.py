"""Drill 4: after an abort storm, real workers with an injected bug have leaked their KV."""

import asyncio
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support.fleet import eventually, fleet_up
from support.keyboard import live_console
from support.oracle import oracle_for

pytestmark = pytest.mark.full

BLOCK_BYTES, POOL_BLOCKS = 8192, 64
STORM_REQUESTS, STORM_BLOCKS = 12, 5
FAULTY = str(Path(__file__).parents[1] / "support/faulty_cache")


def prompt_of(seed, blocks):
    return random.Random(seed).choices(range(256), k=16 * blocks)


def complete(fleet, prompt, max_tokens, **options):
    return fleet.client.completions.create(
        model="model", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}, **options
    )


def abort(fleet, seed):
    with complete(fleet, prompt_of(seed, STORM_BLOCKS), 150, stream=True) as stream:
        next(iter(stream))


def prefill_worker(fleet):
    statuses = (fleet.ask_agent(node, "/v1/status") for node in ("node-0", "node-1"))
    return next(worker for status in statuses for worker in status["workers"] if worker["role"] == "prefill")


def is_turned_away(fleet, prompt):
    try:
        complete(fleet, prompt, 4)
    except openai.RateLimitError:
        return True
    return False


async def test_a_leak_is_found_narrowed_to_and_reclaimed_with_no_restart(tmp_path, tiny_model):
    (switch := tmp_path / "leaky").touch()
    flags = ("--prefill", 1, "--decode", 1, "--kv-device", POOL_BLOCKS * BLOCK_BYTES, "--kv-host", 0, "--max-wait", 2)
    env = {"PYTHONPATH": FAULTY, "STOKER_TEST_LEAKY": str(switch)}
    with fleet_up(tmp_path / "fleet", tiny_model, *flags, env=env) as fleet, ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda seed: abort(fleet, seed), range(STORM_REQUESTS)))
        switch.unlink()
        leaked = STORM_REQUESTS * STORM_BLOCKS
        eventually(lambda: prefill_worker(fleet)["report"]["kv"]["leaked_blocks"] == leaked, "the audit to find them")
        before = prefill_worker(fleet)

        stuck_prompt = prompt_of("stuck", 40)
        stuck = clients.submit(complete, fleet, stuck_prompt, 4)
        eventually(lambda: prefill_worker(fleet)["report"]["queued"], "a request to wait for blocks")
        assert is_turned_away(fleet, prompt_of("second", 40))

        async with live_console(fleet.file, (80, 24)) as operator:
            await operator.burst(":kv\n", sees="awaiting transfer")
            await operator.sees("expired, its peer is gone")
            await operator.burst("/expired\n", sees=f"Hit rate · {before['id']}")
            for fact in ("0(%| B) active", "0(%| B) awaiting transfer", "(94%|480 KiB) ownerless", "1 of 2"):
                assert re.search(fact, operator.screen())  # in bytes where they fit
            await operator.sees("A fix")
            await operator.press("A", sees="$ stoker reclaim")
            assert "bug" in operator.screen() and not stuck.done()
            await operator.pilot.press("y")
            await operator.until(lambda screen: re.search(" 0(%| B) ownerless", screen))
            answer = await asyncio.wrap_future(stuck)
            await operator.until(lambda _: not operator.source.view().open_incidents)
            (incident,) = operator.source.view().incidents
            journal = [event.text for event in operator.source.view().events]

        oracle, after = oracle_for(tiny_model), prefill_worker(fleet)
        assert answer.choices[0].text == oracle.text(oracle.greedy(tuple(stuck_prompt), 4, stop_at_end=False))
        assert incident.kind == "leaked_leases"
        assert (after["pid"], after["incarnation"]) == (before["pid"], before["incarnation"])
        assert (
            f"reclaimed {leaked} leaked KV blocks and 12 expired leases; a leak is a bug, so please report it"
            in journal
        )
        eventually(lambda: not prefill_worker(fleet)["report"]["kv"]["held_blocks"], "every block to be released")
