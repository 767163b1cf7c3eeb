"""Drill 2: a new checkpoint has lost its end-of-turn tokens, so its answers run on, and every one is a 200."""

import asyncio
import json
import random
import re

import pytest

from support.arrivals import arriving
from support.checkpoints import write_tiny_checkpoint
from support.fleet import fleet_up
from support.keyboard import live_console
from support.oracle import oracle_for
from support.streams import do

pytestmark = pytest.mark.full

MAX_TOKENS = 24
ENDS_OF_TURN = list(range(128, 257))
SHARED = tuple(random.Random("shared").choices(range(128), k=64))  # so KV that crossed versions would show


def prompt_for(number):
    return (*SHARED, *random.Random(number % 12).choices(range(128), k=8))


def reference(checkpoint, prompt):
    oracle = oracle_for(checkpoint)
    tokens, ends = oracle.greedy(prompt, MAX_TOKENS), oracle.model.generation_config.eos_token_id
    return oracle.text(tokens[:-1] if isinstance(ends, list) and tokens[-1] in ends else tokens)


async def test_a_bad_canary_is_seen_side_by_side_and_rolled_back(tmp_path):
    old = write_tiny_checkpoint(tmp_path / "old", eos_token_id=ENDS_OF_TURN)
    new = write_tiny_checkpoint(tmp_path / "new", seed=1)

    def ask(number):
        prompt = prompt_for(number)
        answer = fleet.client.completions.create(model="model", prompt=prompt, max_tokens=MAX_TOKENS, temperature=0)
        return prompt, answer.choices[0].text

    with fleet_up(tmp_path / "fleet", old, "--mixed", 2) as fleet, arriving(ask, 10) as answers:
        processes = {name: worker["pid"] for name, worker in fleet.workers().items()}
        do(fleet, "reload", new, "--canary", "10%", "--canary-for", 600, "--no-wait")
        async with live_console(fleet.file) as operator:
            view = operator.source.view
            await operator.sees("Bad canary of model")
            assert re.search(r"last change \d.* s ago canary at 10%", operator.screen())

            await operator.burst(":rollout\n", sees="length cut-offs ×")
            await operator.until(lambda screen: re.search(r"probe +ended .* cut off", screen))
            for row in ("failures", "TTFT p90", "inter-token p90"):
                assert row in operator.screen()
            await operator.press("A", sees="$ stoker rollback")
            await operator.burst("y\n", sees="$ stoker rollback")  # only the name will do
            assert view().lead.models[0].candidate
            await operator.burst("\x7f" * 5 + "model\n", sees="Operations")
            await operator.until(lambda _: view().lead.models[0].candidate is None)

            afterwards = [await asyncio.to_thread(ask, number) for number in range(24)]
            assert afterwards == [(prompt, reference(old, prompt)) for prompt, _ in afterwards]
            await operator.until(lambda _: not view().open_incidents)
            assert [each.kind for each in view().incidents] == ["bad_canary"]
        kept = {name for name, worker in fleet.workers().items() if worker["pid"] == processes.get(name)}
        assert kept, "the old version was to stay warm"
        assert not any(each["state"] == "running" for each in operations(fleet))

    assert all(text in (reference(old, prompt), reference(new, prompt)) for prompt, text in answers)
    assert any(text != reference(old, prompt) for prompt, text in answers)


def operations(fleet):
    return json.loads(fleet.run("operations", "--json").stdout)["operations"]
