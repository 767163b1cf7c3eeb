"""A simulated worker's made-up text obeys grammars, `logit_bias` and `min_tokens` too."""

from contextlib import nullcontext
from types import SimpleNamespace

from stoker_agent.simulation import costs, language
from stoker_agent.simulation.executor import SimulatedExecutor, kv_format
from stoker_core.protocol import Finish, Sampling, Submit
from stoker_core.serving.service import ServiceConfig
from stoker_core.speculation.control import Speculation
from stoker_core.speculation.ngram import NgramLookup
from stoker_gateway.text.codec import TextCodec
from support.in_process_worker import serving
from support.schemas import assert_valid, grammar_for, varied_schemas

CODEC = TextCodec(language.text_files().files)
(END,) = CODEC.eos_token_ids


async def answers_to(*requests, speculation=None):
    kv, limits = kv_format("ab", "bfloat16", 16), costs.limits(len(language.vocabulary()), None)
    config = ServiceConfig(
        "w", "model", "ab", kv, 2048, limits, ("sim", 0), compiler=language.compiler(), speculation=speculation
    )
    executor = SimulatedExecutor(kv, 2048, SimpleNamespace(working=nullcontext), lambda _: 1e-6, lambda: False)
    async with serving(config, executor) as client:
        return await client.ask(*requests)


def request(seed, grammar="", **sampling):
    return Submit(str(seed), [9], 1, 300, Sampling(seed=seed, **sampling), CODEC.eos_token_ids, grammar=grammar)


async def test_answers_follow_their_schemas():
    schemas = varied_schemas(40)
    answers = await answers_to(*(request(seed, grammar_for(schema)) for seed, schema in enumerate(schemas)))
    finished = [pair for pair in zip(answers, schemas, strict=True) if pair[0].ending is Finish.STOP]
    assert len(finished) > 35
    for answer, schema in finished:
        assert_valid(b"".join(map(CODEC.token_bytes, answer.token_ids[:-1])).decode(), schema)


async def test_a_bias_forces_or_bans_a_token_and_min_tokens_holds_back_the_end():
    (full_stop,) = CODEC.encode(".")
    (answer,) = await answers_to(request(0, logit_bias=((END, 100), (full_stop, -100)), min_tokens=40))
    assert answer.token_ids.index(END) == 40 and full_stop not in answer.token_ids


async def test_drafts_change_no_answer():
    def requests():
        guided = [request(seed, grammar_for(schema)) for seed, schema in enumerate(varied_schemas(6))]
        return [*guided, request(100), request(101, temperature=1.0, logprobs=2)]

    speculation = Speculation(NgramLookup(), 4, len(language.vocabulary()))
    drafted, plain = await answers_to(*requests(), speculation=speculation), await answers_to(*requests())
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert 0 < speculation.report().accepted_tokens < speculation.report().drafted_tokens
