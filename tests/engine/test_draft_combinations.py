"""Each real proposer with FP8 KV, a move in mid-stream, and a grammar.

Wrong draft KV never changes an answer, so the guesses themselves must be those of an undisturbed run.
"""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.grammar.compiler import Compiler
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Finish, Role, Sampling, Submit, Ticket
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.serving.service import ServiceConfig
from stoker_core.speculation.ngram import NgramLookup
from stoker_engine import worker
from stoker_engine.executor import ThreadedExecutor
from support.attentive_head import write_attentive_head
from support.checkpoints import END_OF_TURN, TINY_VOCAB_SIZE
from support.eagle import HEADS, write_tiny_target
from support.generating import GREEDY, generate, speculation_for, start
from support.in_process_worker import serving

pytestmark = pytest.mark.usefixtures("own_torch_threads")

PROMPT = random.Random(0).choices(range(256), k=27)
LENGTH = 3


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(params=["ngram", "draft model", "original", "kimi"])
def source(request, target, tmp_path):
    if request.param in HEADS:
        return str(write_attentive_head(tmp_path, target, request.param))
    return "ngram" if request.param == "ngram" else str(target)


class Noting:
    """Notes the real proposer's guesses by position, and hands on the first `right` tokens of the known answer."""

    name = "noting"

    def __init__(self, engine, whole, right):
        self.guesses, self._inner = {}, engine.runner.drafter or NgramLookup()
        self._whole, self._right = whole, right

    def propose(self, asks):
        (ask,), (guess,) = asks, self._inner.propose(asks)
        self.guesses[len(ask.token_ids)] = tuple(guess)
        return [self._whole[len(ask.token_ids) :][: self._right]]


def steps(engine, scheduler, most=1000):
    token_ids = []
    while most and (plan := scheduler.schedule(37)):
        token_ids += [each for out in scheduler.update(plan, engine.runner.execute(plan)) for each in out.token_ids]
        most -= 1
    return token_ids


@pytest.mark.parametrize("kv_dtype", ["float32", "float8"])
def test_a_stream_that_moves_after_accepted_drafts_guesses_as_if_it_had_stayed(target, source, kv_dtype):
    sampling = replace(GREEDY, logit_bias=((5, 9.0), (6, 9.0)))  # so that a lookup finds something
    request = Submit("moved", PROMPT, len(PROMPT), 30, sampling)
    expected = generate(start(target, kv_dtype=kv_dtype), [request])[0]["moved"]
    first, second = (start(target, speculate=source, kv_dtype=kv_dtype) for _ in range(2))
    stayed = Noting(first, [], 0)
    before, after = (Noting(engine, PROMPT + expected, LENGTH) for engine in (first, second))
    assert generate(first, [request], speculation=speculation_for(first, LENGTH, stayed))[0]["moved"] == expected

    def scheduler_of(engine, noting, on_finish=lambda *_: None):
        cache = KvCache(engine.kv_format, engine.kv_blocks)
        return Scheduler(cache, 8, on_finish, lookahead=speculation_for(engine, LENGTH, noting))

    def lease(sequence, _):
        pins.append(sequence.table.pin(0, first.kv_format.blocks_for(sequence.computed)))

    pins, leaving, arriving = [], scheduler_of(first, before, lease), scheduler_of(second, after)
    leaving.add(request)
    sent = steps(first, leaving, 4)
    result = first.runner.execute(plan := leaving.schedule(37))
    leaving.hand_off("moved")  # during a step, as a drain's comes
    sent += [token_id for output in leaving.update(plan, result) for token_id in output.token_ids]
    sent += steps(first, leaving)
    ticket = Ticket("127.0.0.1", 0, "moved", len(PROMPT) + len(sent) - 1)
    arriving.add(replace(request, token_ids=PROMPT + sent, ticket=ticket))
    assert arriving.schedule(37) is None
    (fetch,) = arriving.take_fetches()
    while count := fetch.run_blocks:
        with pins[0].part(fetch.next_block, count) as read, fetch.pin_next(count) as written:
            first.runner.store.read_blocks(read, [data := memoryview(bytearray(count * fetch.block_bytes))])
            second.runner.store.write_blocks(written, [data])
        fetch.commit(count)
    fetch.end()

    assert sent + steps(second, arriving) == expected and len(sent) > 10 and not arriving.counters.prefilled_tokens
    assert before.guesses and any(after.guesses.values())
    assert (before.guesses | after.guesses).items() <= stayed.guesses.items()


async def test_a_grammar_gives_the_same_tokens_and_logprobs_with_each_proposer(target, source):
    grammar, stops = 'start: "{\\"digits\\": \\"" /[01]{24}/ "\\"}"', frozenset({END_OF_TURN})
    requests = [
        Submit(
            str(seed),
            PROMPT,
            len(PROMPT),
            60,
            Sampling(temperature=seed, seed=seed, logprobs=2),
            stops,
            grammar=grammar,
        )
        for seed in range(2)
    ]
    compiler = Compiler(open_checkpoint(str(target)).text_files.files, TINY_VOCAB_SIZE)

    async def answers(**settings):
        with ThreadPoolExecutor(1) as thread:
            engine = await asyncio.wrap_future(thread.submit(start, target, **settings))
            config = ServiceConfig(
                "w", "model", "v", engine.kv_format, engine.kv_blocks, engine.limits, ("127.0.0.1", 0),
                compiler=compiler, speculation=speculation_for(engine, LENGTH) if settings else None,
            )  # fmt: skip
            async with serving(config, ThreadedExecutor(engine.runner, thread)) as client:
                return await client.ask(*requests), client.service.report().speculation

    (expected, _), (found, report) = await answers(), await answers(speculate=source)
    assert not report.failed and report.accepted_tokens > 10
    for plain, drafted in zip(expected, found, strict=True):
        assert (drafted.token_ids, drafted.ending) == (plain.token_ids, Finish.STOP)
        assert [each.chosen for each in drafted.logprobs] == pytest.approx([e.chosen for e in plain.logprobs], abs=1e-3)


def test_a_worker_refuses_to_overlap_its_steps_with_a_proposer(target):
    spec = WorkerSpec("w", "model", str(target), Role.MIXED, "127.0.0.1", overlap=True)
    assert worker._open(spec, lambda _: None)
    with pytest.raises(StokerError, match="speculation cannot go with overlapped steps"):
        worker._open(replace(spec, speculate="ngram"), lambda _: None)
