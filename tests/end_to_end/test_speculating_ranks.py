"""Speculation on workers of several ranks in a real fleet, through the official client, against `transformers`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
from msgspec.structs import replace

from stoker_core.protocol import Sampling, Submit
from support.eagle import HEADS, write_tiny_head, write_tiny_target
from support.families import write_variant
from support.fleet import eventually
from support.generating import generate, speculation_for, start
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


class OneRank:
    """What a worker of one rank answers and drafts. `test_drafters.py` checks its drafts against a reference."""

    name = "noting"

    def __init__(self, model, draft):
        shared = random.Random(0).choices(range(250), k=20)
        prompts = [shared + random.Random(size).choices(range(250), k=size) for size in (3, 12, 25, 70)]
        self.requests = [
            Submit(str(seed), prompt, len(prompt), 16, Sampling(temperature=seed % 2 * 2.0, seed=seed))
            for seed, prompt in enumerate(prompts)
        ]
        self.answers, self.drafts = generate(start(model), self.requests)[0], []
        self._engine = start(model, speculate=str(draft))
        speculation = speculation_for(self._engine, 3, self)
        for each in self.requests:  # as a decode worker gets it: with its first token
            moved = replace(each, token_ids=each.token_ids + self.answers[each.request_id][:1])
            generate(self._engine, [moved], speculation=speculation)
        self.accepted_tokens = speculation.report().accepted_tokens

    def propose(self, asks):
        drafts = self._engine.runner.drafter.propose(asks)
        self.drafts += [[list(ask.token_ids), draft] for ask, draft in zip(asks, drafts, strict=True)]
        return drafts


@pytest.mark.parametrize(
    ("family", "head", "prefill", "decode"),
    [
        pytest.param("deepseek_v3", "kimi", {"ep": 2}, {"tp": 2, "pp": 2}, id="latent head, ep2 to tp2 pp2"),
        pytest.param("llama", "original", {"pp": 3}, {"tp": 2}, id="head, pp3 to tp2"),
        pytest.param("llama", None, {"tp": 2}, {"pp": 2, "spans": ["node-1"]}, id="model, tp2 to pp2 on two hosts"),
    ],
)
def test_several_ranks_draft_as_one_does_until_the_drafter_fails(tmp_path, family, head, prefill, decode):
    """Wrong features or KV change no answer, so every draft is compared."""
    model = write_tiny_target(tmp_path / "model", family)
    draft = write_tiny_head(tmp_path / "draft", model, **HEADS[head]) if head else model
    one, oracle, noted = OneRank(model, draft), oracle_for(model), tmp_path / "drafts"
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/noted_drafts"), "STOKER_TEST_DRAFTS": str(tmp_path)}
    workers = [[{"role": "prefill", "kv_host": "4MiB", **prefill}, {"role": "decode", **decode}]]
    settings = {"speculate": str(draft), "speculate_tokens": 3}

    def ask(request):
        sampling = {"temperature": request.sampling.temperature, "seed": request.sampling.seed}
        answer = fleet.client.completions.create(
            model="model", prompt=request.token_ids, max_tokens=16, extra_body={"ignore_eos": True}, **sampling
        )
        assert answer.choices[0].text == oracle.text(one.answers[request.request_id])

    def drafts_of_all():
        noted.write_text("")
        with ThreadPoolExecutor(len(one.requests)) as pool:
            list(pool.map(ask, one.requests))
        return sorted(map(json.loads, noted.read_text().splitlines()))

    def report(index):
        return fleet.ask_agent("node-0", "/v1/status")["workers"][index]["report"]

    with own_fleet(tmp_path, [model], workers + [[]] * ("spans" in decode), env, settings) as fleet:
        fleet.agents += [fleet.start_agent(1)] if "spans" in decode else []
        fleet.wait_until_routed(2)
        assert drafts_of_all() == sorted(one.drafts)
        eventually(lambda: report(1)["generated_tokens"] == 15 * len(one.requests), "the decode worker's report")
        assert report(1)["speculation"]["accepted_tokens"] == one.accepted_tokens > 0

        do(fleet, "cache", "flush", "--tier", "device")
        assert drafts_of_all() == sorted(one.drafts)
        eventually(lambda: report(0)["kv"]["tiers"]["host"]["hit_tokens"], "hits in the host tier")
        assert not report(1)["prefilled_tokens"]
        guided = fleet.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "How warm?"}],
            seed=2,
            response_format={"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}},
        )
        jsonschema.validate(json.loads(guided.choices[0].message.content), SCHEMA)

        (tmp_path / "fail").touch()
        assert not any(guesses for _, guesses in drafts_of_all())
        eventually(lambda: "out of guesses" in str(report(1).get("warnings")), "the warning")
        assert report(1)["speculation"]["failed"]
        fleet.wait_until_nothing_is_held()


def test_a_worker_whose_hosts_have_different_drafts_is_refused(tmp_path):
    model = write_tiny_target(tmp_path / "model")
    first, second = (str(write_tiny_head(tmp_path / str(seed), model, seed=seed)) for seed in range(2))
    workers, settings = [[{"pp": 2, "spans": ["node-1"]}], []], {"speculate": first}
    with own_fleet(tmp_path, [model], workers, model_settings=settings) as fleet:
        settings["speculate"] = second
        fleet.agents.append(fleet.start_agent(1))
        eventually(lambda: "hosts have different drafts" in fleet.run("status", "--json").stdout, "the refusal")
