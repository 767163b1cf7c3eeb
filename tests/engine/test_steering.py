"""Grammars, `logit_bias` and `min_tokens`, through a worker's service and a real model with random weights."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import torch
from msgspec.structs import replace

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.grammar.compiler import Compiler
from stoker_core.protocol import Finish, Move, Refusal, Release, Sampling, Submit
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Overlapped
from stoker_core.serving.service import ServiceConfig
from stoker_engine.executor import OverlappedExecutor, ThreadedExecutor
from stoker_gateway.text.codec import TextCodec
from support.checkpoints import END_OF_TURN, TINY_VOCAB_SIZE
from support.generating import start
from support.in_process_worker import serving
from support.oracle import oracle_for
from support.schemas import assert_valid, grammar_for, varied_schemas

pytestmark = pytest.mark.usefixtures("own_torch_threads")

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
STOPS = frozenset({END_OF_TURN})
LETTERS = "start: /[a-f]{12}/"


@pytest.fixture(scope="module")
def codec(tiny_model):
    return TextCodec(open_checkpoint(str(tiny_model)).text_files.files)


@asynccontextmanager
async def worker(folder, *, overlap=False, blocks=None, **settings):
    with ThreadPoolExecutor(1) as thread:
        engine = thread.submit(start, folder, kv_device_bytes=2**23, **settings).result()
        compiler = Compiler(open_checkpoint(str(folder)).text_files.files, TINY_VOCAB_SIZE)
        config = ServiceConfig(
            "w", "model", "v", engine.kv_format, blocks or engine.kv_blocks, engine.limits, ("127.0.0.1", 0),
            cadence=Overlapped() if overlap else ONE_AT_A_TIME, compiler=compiler,
        )  # fmt: skip
        executor = (OverlappedExecutor if overlap else ThreadedExecutor)(engine.runner, thread)
        async with serving(config, executor) as client:
            yield client


def request(name, grammar="", max_tokens=24, stops=STOPS, **sampling):
    return Submit(str(name), [7, 8, 9], 3, max_tokens, Sampling(**sampling), stops, grammar=grammar)


def schema_requests(codec, schemas, max_tokens):
    """Random weights would never close a string."""
    bias = tuple((token_id, 3.0) for token_id in codec.encode('"]},'))
    settings = [{}, {"top_k": 20, "top_p": 0.95}, {"frequency_penalty": 0.1, "logprobs": 2}, {"min_tokens": 9}]
    return [
        request(seed, grammar_for(schema), max_tokens, seed=seed, logit_bias=bias, **settings[seed % 4])
        for seed, schema in enumerate(schemas)
    ]


def text_of(codec, answer):
    return b"".join(map(codec.token_bytes, answer.token_ids[:-1])).decode()


async def test_for_200_schemas_every_finished_answer_validates(tiny_model, codec):
    schemas = varied_schemas(200)
    async with worker(tiny_model) as client:
        answers = await client.ask(*schema_requests(codec, schemas, 400))
    assert {answer.ending for answer in answers} <= {Finish.STOP, Finish.LENGTH}
    finished = [pair for pair in zip(answers, schemas, strict=True) if pair[0].ending is Finish.STOP]
    assert len(finished) > 180
    for answer, schema in finished:
        assert_valid(text_of(codec, answer), schema)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=ON_GPU)])
async def test_overlap_graphs_preemption_and_moves_change_no_token(tiny_model, codec, device):
    requests = schema_requests(codec, varied_schemas(8), 60)
    requests += [request("free", seed=1), request("held", min_tokens=20, logit_bias=((END_OF_TURN, 50),))]
    # These two overflow the pool by themselves, whenever the others' grammars finish compiling.
    requests += [request(f"long-{seed}", max_tokens=90, seed=seed, min_tokens=90) for seed in (2, 3)]
    requests = [replace(each, background=index % 3 == 0) for index, each in enumerate(requests)]
    async with worker(tiny_model, graphs=False, device=device) as client:
        expected = [(await client.ask(each))[0].token_ids for each in requests]
    async with worker(tiny_model, overlap=True, blocks=8, device=device) as client:
        crowded = await client.ask(*requests)
        assert client.service.report().preemptions
        resumed = [
            replace(each, token_ids=each.token_ids + tokens[: len(tokens) // 2])
            for each, tokens in zip(requests, expected, strict=True)
        ]
        moved = await client.ask(*resumed)
    if device == "cpu":  # in 16 bits, another batch size rounds differently
        assert [answer.token_ids for answer in crowded] == expected
        assert [answer.token_ids for answer in moved] == [tokens[len(tokens) // 2 :] for tokens in expected]
    for answer, schema in zip(crowded, varied_schemas(8), strict=False):
        if answer.ending is not Finish.LENGTH:
            assert_valid(text_of(codec, answer), schema)
    assert len(crowded[-3].token_ids) == 21  # "held"


async def test_steered_greedy_tokens_and_their_logprobs_are_those_of_transformers(tiny_model, codec):
    letters = codec.encode("abcdef")
    bias = {letters[0]: 0.5, letters[1]: -100.0, 0: 100.0}
    async with worker(tiny_model) as client:
        (answer,) = await client.ask(request(0, LETTERS, temperature=0, logprobs=0, logit_bias=tuple(bias.items())))
    logits = oracle_for(tiny_model).logits([7, 8, 9], answer.token_ids)
    best = [max(letters, key=lambda each, row=row: row[each] + bias.get(each, 0)) for row in logits[:12]]
    assert answer.token_ids == [*best, END_OF_TURN]
    own = logits.log_softmax(1)[range(13), answer.token_ids].tolist()
    assert [each.chosen for each in answer.logprobs] == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_grammar_that_fails_ends_only_its_own_request(tiny_model, codec, overlap):
    others = [request("free", max_tokens=40, stops=frozenset()), request("guided", LETTERS)]
    # After the third letter, there are more ways to go on than llguidance keeps.
    rules = [f'r{index}: "b" "{index}"' for index in range(2500)]
    crowded = "\n".join(['start: "a" "a" "a" (' + " | ".join(f"r{index}" for index in range(2500)) + ")", *rules])
    async with worker(tiny_model, overlap=overlap) as client:
        alone = await client.ask(*others)
        broken, late, *beside = await client.ask(request("broken", "start: ("), request("late", crowded), *others)
        assert (broken.ending.reason, broken.token_ids) == (Refusal.GRAMMAR, [])
        assert late.ending.reason is Refusal.GRAMMAR and "mid-answer" in late.ending.message
        assert late.token_ids and set(late.token_ids) == set(codec.encode("a"))
        assert [each.token_ids for each in beside] == [each.token_ids for each in alone]
        while client.service.report().kv.held_blocks:  # until the step too many has ended
            await asyncio.sleep(0.01)


async def test_steps_go_on_while_a_grammar_compiles_and_its_request_can_be_released_or_moved(tiny_model, monkeypatch):
    may_compile, guide = threading.Event(), Compiler.guide
    monkeypatch.setattr(Compiler, "guide", lambda *given: may_compile.wait(60) and guide(*given))
    async with worker(tiny_model) as client:
        for message in (request("gone", LETTERS), request("moved", LETTERS), Release("gone"), Move("moved")):
            client.send(message)
        (free,) = await client.ask(request("free", stops=frozenset()))
        assert (free.ending, client.service.report().queued) == (Finish.LENGTH, 1)
        may_compile.set()
        moved = await client.answer("moved")
        await asyncio.sleep(0)
        assert (moved.ending, len(moved.token_ids), dict(client.answers)) == (Finish.HANDED_OFF, 1, {})


async def test_steering_that_is_out_of_range_or_leaves_no_token_is_refused(tiny_model):
    requests = [
        request(0, logit_bias=((TINY_VOCAB_SIZE, 1),)),
        request(1, logit_bias=((-1, 1),)),
        request(2, logit_bias=((1, float("nan")),)),
        request(3, logit_bias=((1, 1),) * 1025),
        request(4, min_tokens=-1),
        request(5, min_tokens=1, stops=frozenset(range(TINY_VOCAB_SIZE))),
    ]
    async with worker(tiny_model) as client:
        assert [answer.ending.reason for answer in await client.ask(*requests)] == [Refusal.INVALID] * 6
