"""Drill 1: at a flat request rate, real workers' traffic turns from input-heavy to output-heavy."""

import json
import random
import re
from pathlib import Path

import pytest

from stoker_core.protocol import Role
from support.arrivals import arriving
from support.fleet import fleet_up
from support.keyboard import live_console
from support.oracle import oracle_for
from support.streams import start

pytestmark = pytest.mark.full

PACED = str(Path(__file__).parents[1] / "support/paced_engine")
INPUT_HEAVY, OUTPUT_HEAVY = (240, 12), (25, 50)  # tokens in and out
REQUESTS_PER_S = 2


async def test_a_shift_is_rebalanced_with_no_stream_cut(tiny_model, tmp_path):
    flags = ("--prefill", 3, "--decode", 1, "--ttft-ms", 5000, "--inter-token-ms", 75)
    shape = INPUT_HEAVY

    def ask(number):
        prompt_tokens, max_tokens = shape
        prompt = tuple(random.Random(number).choices(range(250), k=prompt_tokens))
        return prompt, max_tokens, "".join(chunk.choices[0].text for chunk in start(fleet, prompt, max_tokens))

    with fleet_up(tmp_path, tiny_model, *flags, env={"PYTHONPATH": PACED}) as fleet:
        with arriving(ask, REQUESTS_PER_S) as answers:
            async with live_console(fleet.file) as operator:
                view = operator.source.view
                await operator.until(lambda _: len(answers) >= 15 * REQUESTS_PER_S)
                assert not view().incidents
                shape = OUTPUT_HEAVY
                await operator.sees("Traffic shift: input:output fell from")
                await operator.press("enter", sees="the decode pool is too small")
                for fact in (r"Prefill \d+% busy", r"Decode \d+% busy", r"Rebalance 3P1D to [12]P[23]D", "warm-up"):
                    assert re.search(fact, operator.screen())
                await operator.press("A", sees="y confirms")
                for fact in (r"Predicted p90 inter-token latency: ≥?\d.* → ≥?\d", r"\$ stoker rebalance --prefill"):
                    assert re.search(fact, operator.screen())
                await operator.pilot.press("y")
                await operator.until(lambda _: len(view().pool("model", Role.DECODE)) > 1)
                await operator.until(lambda _: not view().open_incidents)
                assert [each.kind for each in view().incidents] == ["traffic_shift"]
        (operation,) = json.loads(fleet.run("operations", "--json").stdout)["operations"]
        assert operation["state"] == "done"

    oracle = oracle_for(tiny_model)
    for prompt, max_tokens, text in answers:
        assert text == oracle.text(oracle.greedy(prompt, max_tokens, False))
