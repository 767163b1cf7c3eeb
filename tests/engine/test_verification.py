"""Drafts are checked by a real model with random weights, and change neither its tokens nor their distribution."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import torch
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.grammar.compiler import Compiler
from stoker_core.protocol import Duty, Finish, Refusal, Role, Sampling, Submit, TextFiles
from stoker_core.scheduling.plan import Sampled
from stoker_core.serving.api import Loaded, WorkerApi
from stoker_core.serving.service import ServiceConfig
from stoker_engine import runner
from stoker_engine.executor import ThreadedExecutor
from stoker_gateway.text.codec import TextCodec
from support.checkpoints import END_OF_TURN, TINY_VOCAB_SIZE
from support.families import write_variant
from support.generating import assert_answers_match, generate, mixed_requests, speculation_for, start
from support.in_process_worker import serving
from support.oracle import oracle_for
from support.proposers import Scripted, spoiling
from support.schemas import assert_valid, grammar_for, varied_schemas
from support.text_models import smollm_files

pytestmark = pytest.mark.usefixtures("own_torch_threads")

STOPS = frozenset({END_OF_TURN})


@pytest.fixture(scope="module")
def codec(tiny_model):
    return TextCodec(open_checkpoint(str(tiny_model)).text_files.files)


@asynccontextmanager
async def worker(folder, tokens=None, proposer=None, blocks=None):
    with ThreadPoolExecutor(1) as thread:
        engine = thread.submit(start, folder, kv_device_bytes=2**23).result()
        config = ServiceConfig(
            "w", "model", "v", engine.kv_format, blocks or engine.kv_blocks, engine.limits, ("127.0.0.1", 0),
            compiler=Compiler(open_checkpoint(str(folder)).text_files.files, TINY_VOCAB_SIZE),
            speculation=speculation_for(engine, tokens, proposer) if tokens else None,
        )  # fmt: skip
        async with serving(config, ThreadedExecutor(engine.runner, thread)) as client:
            yield client


def request(name, grammar="", max_tokens=40, **sampling):
    return Submit(str(name), [7, 8, 9], 3, max_tokens, Sampling(**sampling), STOPS, grammar=grammar)


def test_greedy_tokens_and_logprobs_are_those_of_transformers_with_drafts_preemption_and_hits(tiny_model):
    engine, requests = start(tiny_model), mixed_requests()
    expected, _, plain = generate(engine, requests, blocks=13)
    speculation = speculation_for(engine, 4, spoiling(requests, expected))
    tokens, logprobs, counters = generate(engine, requests, blocks=13, speculation=speculation)
    assert tokens == expected and counters.preemptions and counters.hit_tokens and counters.steps < 0.7 * plain.steps
    assert_answers_match(requests, tokens, logprobs, oracle_for(tiny_model))


@pytest.mark.parametrize("name", ["granite", "kimi-int4", "scout"])
def test_experts_latents_and_chunks_match_transformers_with_drafts(variants, name):
    served, reference = write_variant(variants, name)
    engine, requests = start(served), mixed_requests(max_tokens=24)
    expected, _, _ = generate(engine, requests)
    speculation = speculation_for(engine, 5, spoiling(requests, expected))
    tokens, logprobs, _ = generate(engine, requests, speculation=speculation)
    assert tokens == expected and speculation.report().accepted_tokens > 40
    assert_answers_match(requests, tokens, logprobs, oracle_for(reference))


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 20, "top_p": 0.9},
        {"temperature": 0, "frequency_penalty": 0.3, "logit_bias": ((5, 6.0), (6, 6.0))},
        {"presence_penalty": 1.5, "repetition_penalty": 1.3, "top_k": 4},
        {"min_tokens": 11, "logit_bias": ((END_OF_TURN, 50.0),)},
    ],
)
def test_steered_and_sampled_answers_are_the_same_with_drafts(tiny_model, monkeypatch, settings):
    monkeypatch.setattr(runner, "SAMPLED_ROWS", 7)  # so that a draft's rows lie in two slabs
    engine, requests = (
        start(tiny_model),
        [request(seed, max_tokens=20 + seed, seed=seed, **settings) for seed in range(4)],
    )
    expected, _, _ = generate(engine, requests)
    speculation = speculation_for(engine, 5, spoiling(requests, expected))
    assert generate(engine, requests, speculation=speculation)[0] == expected
    assert speculation.report().accepted_tokens > 15


def misfit(folder):
    """Chi-squared of the second and third tokens, of two choices each, against the odds from `transformers`."""
    choices, prompt, draws = (5, 6), [7, 8, 9], 300
    bias = tuple((each, 100.0) for each in choices)
    engine, oracle = start(folder), oracle_for(folder)
    requests = [request(seed, max_tokens=4, seed=seed, temperature=2, logit_bias=bias) for seed in range(draws)]
    speculation, seen = speculation_for(engine, 2, Scripted(lambda _: [5, 5])), Counter()
    for first in range(0, draws, 10):
        tokens, _, _ = generate(engine, requests[first : first + 10], speculation=speculation)
        seen.update(tuple(each[:3]) for each in tokens.values())
    assert speculation.report().drafted_tokens >= 2 * draws
    total = 0.0
    for output in torch.cartesian_prod(*[torch.tensor(choices)] * 3).tolist():
        odds = (oracle.logits(prompt, output)[:, choices] / 2).softmax(1)
        expected = draws * odds[range(3), [choices.index(each) for each in output]].prod().item()
        total += (seen[tuple(output)] - expected) ** 2 / expected
    return total


def test_sampled_output_keeps_the_targets_distribution_and_a_lenient_rule_does_not(tiny_model, monkeypatch):
    limit = 24.3  # with 7 degrees of freedom, chance passes it once in 1,000
    assert misfit(tiny_model) < limit
    keep_agreed = runner.keep_agreed

    def lenient(work, draws):
        """A first guess also passes if the draw after it equals it."""
        if work.drafted and draws[1].token_ids == work.draft[:1]:
            draws[0] = Sampled(work.draft[:1])
        return keep_agreed(work, draws)

    monkeypatch.setattr(runner, "keep_agreed", lenient)
    assert misfit(tiny_model) > limit


@pytest.mark.parametrize("wrong", ["\x01", " ", "stop"])
async def test_a_drafter_that_breaks_the_grammar_at_each_position_changes_nothing(tiny_model, codec, wrong):
    schemas, bias = varied_schemas(5), tuple((each, 3.0) for each in codec.encode('"]}, '))
    requests = [
        request(seed, grammar_for(schema), 80, seed=seed, logit_bias=bias, min_tokens=9 * (seed % 2))
        for seed, schema in enumerate(schemas)
    ]
    # These two overflow the pool by themselves, whenever the others' grammars finish compiling.
    long = {"max_tokens": 100, "min_tokens": 100}
    requests += [request("free", seed=9, **long), request("greedy", temperature=0, **long)]
    async with worker(tiny_model) as client:
        expected = await client.ask(*requests)
    known = {each.request_id: answer.token_ids for each, answer in zip(requests, expected, strict=True)}
    wrong_token = END_OF_TURN if wrong == "stop" else codec.encode(wrong)[0]
    async with worker(tiny_model, 3, spoiling(requests, known, lambda _: wrong_token), blocks=9) as client:
        answers = await client.ask(*requests)
        report = client.service.report()
        halves = [replace(each, token_ids=[7, 8, 9, *known[each.request_id][:1]]) for each in requests]
        moved = await client.ask(*halves)
    assert [each.token_ids for each in answers] == list(known.values())
    assert [each.token_ids for each in moved] == [each[1:] for each in known.values()]
    assert report.preemptions and report.speculation.accepted_tokens > 30
    finished = [pair for pair in zip(answers, schemas, strict=False) if pair[0].ending is Finish.STOP]
    assert finished
    for answer, schema in finished:
        text = b"".join(map(codec.token_bytes, answer.token_ids[:-1])).decode()
        assert_valid(text, schema)
        assert text == text.rstrip()


async def test_what_a_grammar_forces_is_drafted_with_no_proposal(tiny_model, codec):
    async with worker(tiny_model, 8, Scripted(lambda _: [])) as client:
        (answer,) = await client.ask(request(0, 'start: "0123456789" /[ab]/ "9876543210"'))
        report = client.service.report()
    assert b"".join(map(codec.token_bytes, answer.token_ids[:-1])).endswith(b"9876543210")
    assert report.speculation.accepted_tokens == report.speculation.drafted_tokens and report.steps <= 5


async def test_a_grammar_that_fails_inside_a_draft_ends_as_it_does_without_one(tiny_model):
    rules = [f'r{index}: "b" "{index}"' for index in range(2500)]
    crowded = "\n".join(['start: "a" "a" "a" (' + " | ".join(f"r{index}" for index in range(2500)) + ")", *rules])
    seen = []
    for tokens in (None, 6):
        async with worker(tiny_model, tokens) as client:
            late, free = await client.ask(request("late", crowded), request("free"))
            seen.append((late.ending.reason, late.token_ids, free.token_ids))
    assert seen[0] == seen[1] and seen[0][0] is Refusal.GRAMMAR


def test_only_fixed_text_counts_as_forced_and_it_is_drafted_in_the_longest_tokens():
    files = smollm_files()
    codec, guided = TextCodec(files), request(0, r'start: "{\"name\":" / ?/ "\"" /[a-z]+/')
    draft, masks = Compiler(files, 49_152).guide(guided).fit([], 8)
    assert (draft, len(masks)) == (codec.encode('{"name'), len(draft) + 1)


@pytest.mark.parametrize(("tokens", "status"), [(3, 200), (None, 409)])
async def test_a_worker_takes_a_draft_length_only_in_range_and_with_a_proposer(tiny_model, tokens, status):
    api = WorkerApi(Duty(Role.MIXED), "token")
    async with (
        worker(tiny_model, tokens) as client,
        TestClient(TestServer(api.app), headers={"Authorization": "Bearer token"}) as http,
    ):
        api.start_serving(Loaded(client.service, TextFiles({}), {}, dict))
        for bad in (16, -1, "off", 1.5, None):
            assert (await http.put("/v1/speculation", json={"tokens": bad})).status == 400
        reply = await http.put("/v1/speculation", json={"tokens": 0})
        body = await reply.json()
    assert reply.status == status
    assert "set to 0" in body["speculation"]["off_reason"] if tokens else "no proposer" in body["error"]
