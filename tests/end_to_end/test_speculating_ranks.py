"""Prompt lookup on workers of several ranks in a real fleet, through the official client, against `transformers`."""

import pytest

from support.families import write_variant
from support.fleet import eventually
from support.oracle import oracle_for
from support.own_fleet import own_fleet
from support.streams import do

pytestmark = pytest.mark.full

PROMPT = [5, 6, 5, 5, 6, 6, 6, 5] * 4
SCHEMA = {
    "type": "object",
    "properties": {"temperature_celsius": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["temperature_celsius"],
    "additionalProperties": False,
}


def test_drafts_change_no_answer_under_tensor_and_pipeline_parallelism_or_after_a_hand_off(variants, tmp_path):
    served, reference = write_variant(variants, "qwen3")
    drafts, oracle = {"speculate": "ngram", "speculate_tokens": 4}, oracle_for(reference)
    workers = [{"role": "prefill"}, {"role": "decode", "tp": 2}, {"role": "decode", "pp": 2}]
    with own_fleet(tmp_path, [served], [workers], model_settings=drafts) as fleet:
        fleet.wait_until_routed(3)

        def answers():
            ask = {"model": "model", "max_tokens": 48}
            greedy = fleet.client.completions.create(
                prompt=PROMPT, temperature=0, extra_body={"ignore_eos": True}, **ask
            )
            assert greedy.choices[0].text == oracle.text(oracle.greedy(tuple(PROMPT), 48, stop_at_end=False))
            sampled = fleet.client.completions.create(
                prompt=PROMPT, seed=1, logit_bias={"70": 100, "71": 100}, frequency_penalty=0.2, **ask
            )
            guided = fleet.client.chat.completions.create(
                messages=[{"role": "user", "content": "How warm?"}],
                seed=2,
                response_format={"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}},
                **ask,
            )
            return sampled.choices[0].text, guided.choices[0].message.content

        do(fleet, "cordon", "w02")
        with_tp = answers()
        do(fleet, "uncordon", "w02")
        do(fleet, "cordon", "w01")
        with_pp = answers()
        do(fleet, "speculation", "off")
        eventually(lambda: fleet.workers()["w02"]["speculation"]["order"] == 0, "the order to arrive")
        reports = fleet.workers()
        assert with_tp == with_pp == answers()
        assert (
            fleet.workers()["w02"]["speculation"]["drafted_tokens"] == reports["w02"]["speculation"]["drafted_tokens"]
        )
        for name in ("w01", "w02"):
            figures = reports[name]["speculation"]
            assert 10 < figures["accepted_tokens"] < figures["drafted_tokens"] and not reports[name]["prefilled_tokens"]
        fleet.wait_until_nothing_is_held()
