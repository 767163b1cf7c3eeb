"""Every draft's logits are checked against a reference that keeps no cache, however the draft's KV got there."""

import itertools
import math
import random

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from stoker_core.errors import StokerError
from stoker_core.protocol import Sampling, Submit, Ticket
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.speculation.proposer import Ask
from stoker_engine.models.eagle import EagleHead
from stoker_engine.speculation.guesser import Guesser
from stoker_gateway.routing.index import PromptKeys
from support.checkpoints import edit_tensors, write_tiny_checkpoint
from support.eagle import HEADS, ReferenceHead, write_tiny_head, write_tiny_target
from support.generating import GREEDY, generate, mixed_requests, speculation_for, start
from support.oracle import oracle_for

MODELS = {"model": "llama", "latent-model": "deepseek_v3", "experts-model": "granitemoe"}
DRAFTS = [*MODELS, *(name for name in HEADS if name != "original-pickled")]
OTHER_TARGETS = [
    ("deepseek_v3", "kimi"),
    ("deepseek_v3", "original"),
    ("granitemoe", "original"),
    ("llama4_text", "original"),
    ("llama4_text", "model"),
]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folders = {}

    def target(family="llama"):
        if family not in folders:
            folders[family] = write_tiny_target(tmp_path_factory.mktemp(family), family, vocab_size=264)
        return folders[family]

    return target


class Bench:
    """A target with a draft. It notes the draft's logits, and then hands on drafts of which any part is right."""

    def __init__(self, folder, target, name, monkeypatch):
        self.target, self.folder, self.plain = target, folder, start(target)
        if name in MODELS:
            self._model, self._head = oracle_for(write_tiny_checkpoint(folder, MODELS[name], vocab_size=264)), None
        else:
            self._head = ReferenceHead(write_tiny_head(folder, target, **HEADS[name]), target)
        self._chance, self._drafts, self._answers, pick = random.Random(0), [], {}, Guesser.pick

        def noting(guesser, logits, asks, step):
            picked = pick(guesser, logits, asks, step)
            for ask, row, token_id in zip(asks, logits, picked, strict=False):
                self._latest.setdefault(ask.slot, []).append((row.to("cpu", copy=True), token_id))
            return picked

        monkeypatch.setattr(Guesser, "pick", noting)

    def engine(self, **settings):
        engine = start(self.target, speculate=str(self.folder), **settings)
        for cache in engine.runner.store.layers[-1]:  # whatever is read before it is written then shows
            with torch.inference_mode():
                cache.keys.fill_(math.nan)
        return engine

    def expect(self, requests):
        answers = generate(self.plain, requests)[0]
        self._answers |= {each.request_id: each.token_ids + answers[each.request_id] for each in requests}
        return answers

    def speculation(self, engine):
        self._drafter = engine.runner.drafter
        return speculation_for(engine, 3, self)

    name = "noting"

    def propose(self, asks):
        self._latest, drafts = {}, []
        for ask, own in zip(asks, self._drafter.propose(asks), strict=True):
            self._drafts.append((list(ask.token_ids), own, self._latest[ask.slot]))
            right = self._answers[ask.request_id][len(ask.token_ids) :][: self._chance.randint(0, ask.count)]
            drafts.append([] if self._chance.random() < 0.2 else right + own[len(right) :])
        return drafts

    def assert_drafts_match(self, most=12):
        assert self._drafts
        for token_ids, guesses, noted in self._drafts[:: -(-len(self._drafts) // most)]:
            if self._head:
                whole = self._head.draft(token_ids, len(guesses), forced=guesses)[1]
                expected = whole[:, self._head.target_ids]
            else:
                whole = expected = self._model.logits(token_ids, guesses)
            torch.testing.assert_close(torch.stack([row for row, _ in noted]), expected, atol=1e-3, rtol=0)
            assert (whole.max(dim=1).values - whole[range(len(guesses)), guesses]).max() < 1e-3


@pytest.fixture
def bench(tmp_path, targets, monkeypatch):
    return lambda name, family="llama": Bench(tmp_path, targets(family), name, monkeypatch)


def request_for(name, token_ids, max_tokens=12, sampling=GREEDY):
    return Submit(name, token_ids, len(token_ids), max_tokens, sampling)


def prompt_of(length, seed=1):
    return random.Random(seed).choices(range(256), k=length)


@pytest.mark.parametrize(("family", "name"), [*(("llama", name) for name in DRAFTS), *OTHER_TARGETS])
def test_drafts_match_the_reference_and_change_no_answer(bench, family, name):
    own, requests = bench(name, family), mixed_requests(max_tokens=20)
    expected, engine = own.expect(requests), own.engine()
    speculation = own.speculation(engine)
    tokens, _, counters = generate(engine, requests, blocks=13, speculation=speculation)
    assert not engine.runner.fuse.failure and tokens == expected
    assert counters.hit_tokens and speculation.report().accepted_tokens
    own.assert_drafts_match()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["model", "original", "kimi"])
def test_so_do_drafts_on_a_gpu(tmp_path, monkeypatch, name):
    """In float32, which the target's embedding decides."""
    target = write_tiny_target(tmp_path / "target")
    edit_tensors(target, lambda tensors: {key: each.float() for key, each in tensors.items()})
    own, requests = Bench(tmp_path / "draft", target, name, monkeypatch), mixed_requests(max_tokens=20)
    expected, engine = own.expect(requests), own.engine(device="cuda:0")
    assert generate(engine, requests, speculation=own.speculation(engine))[0] == expected
    assert not engine.runner.fuse.failure
    own.assert_drafts_match()


@pytest.mark.parametrize("name", ["model", "original", "kimi"])
def test_a_cached_prompt_drafts_alike_whatever_followed_its_last_block(bench, name):
    own, shared = bench(name), prompt_of(32)
    requests = [request_for(str(index), [*shared, token_id, 9]) for index, token_id in enumerate([1, 2, 2])]
    expected, engine = own.expect(requests), own.engine()
    cache = KvCache(engine.kv_format, engine.kv_blocks)
    scheduler, cached = Scheduler(cache, 8, lambda *_: None, lookahead=own.speculation(engine)), []
    for request in requests:
        scheduler.add(request)
        outputs = run(engine, scheduler)
        assert [token_id for each in outputs for token_id in each.token_ids] == expected[request.request_id]
        cached.append(outputs[0].cached_tokens)
    assert cached == [0, 32 if name == "model" else 16, 32]
    own.assert_drafts_match(most=100)
    names = BlockTable(cache, "").reusable_names(requests[0].token_ids)
    assert all(each in cache for each in names)
    keys = PromptKeys(requests[0].token_ids).under(engine.kv_format)
    assert keys == [int.from_bytes(each[:8], "little", signed=key < 0) for each, key in zip(names, keys, strict=True)]


def run(engine, scheduler):
    outputs = []
    while plan := scheduler.schedule(37):
        outputs += scheduler.update(plan, engine.runner.execute(plan))
    return outputs


@pytest.mark.parametrize("length", [64, 43])
@pytest.mark.parametrize(("family", "name"), [("llama", "model"), ("llama", "kimi"), ("llama4_text", "original")])
def test_a_stream_that_was_handed_off_drafts_alike(bench, family, name, length):
    own, request = bench(name, family), request_for("moved", prompt_of(length))
    expected, first, second = own.expect([request])["moved"], own.engine(), own.engine()
    pins = []
    leaving = Scheduler(
        KvCache(first.kv_format, first.kv_blocks),
        8,
        lambda sequence, _: pins.append(sequence.table.pin(0, first.kv_format.blocks_for(length))),
        lookahead=speculation_for(first, 3),
    )
    leaving.add(structs.replace(request, hand_off=True))
    (output,) = run(first, leaving)

    cache = KvCache(second.kv_format, second.kv_blocks)
    arriving = Scheduler(cache, 8, lambda *_: None, lookahead=own.speculation(second))
    token_ids, ticket = request.token_ids + output.token_ids, Ticket("127.0.0.1", 0, "moved", length)
    arriving.add(structs.replace(request, token_ids=token_ids, ticket=ticket))
    assert arriving.schedule(37) is None
    (fetch,) = arriving.take_fetches()
    while count := fetch.run_blocks:
        with pins[0].part(fetch.next_block, count) as sent, fetch.pin_next(count) as received:
            first.runner.store.read_blocks(sent, [data := memoryview(bytearray(count * fetch.block_bytes))])
            second.runner.store.write_blocks(received, [data])
        fetch.commit(count)
    fetch.end()
    outputs = [output, *run(second, arriving)]
    assert [token_id for each in outputs for token_id in each.token_ids] == expected
    assert arriving.counters.prefilled_tokens == 0
    own.assert_drafts_match()


def test_a_model_that_drafts_for_itself_is_right_even_when_it_samples(targets):
    """Only with the target's noise: these distributions are nearly flat. Long enough for the draft's graphs."""
    sampling = Sampling(temperature=1.0, top_k=100, top_p=0.9, seed=7)
    requests = [request_for(str(seed), prompt_of(9, seed), 41, sampling) for seed in range(3)]
    engine = start(targets(), speculate=str(targets()))
    speculation = speculation_for(engine, 4)
    assert generate(engine, requests, speculation=speculation)[0] == generate(start(targets()), requests)[0]
    report = speculation.report()
    assert report.proposer == "draft model" and report.accepted_tokens == report.drafted_tokens > 80


def test_a_head_with_fewer_tokens_draws_with_the_noise_of_the_targets_ids(targets):
    kernels, target_ids = start(targets()).selection.kernels, torch.arange(3, 264, 2)
    logits = torch.randn(70, len(target_ids), generator=torch.Generator().manual_seed(0))
    whole = torch.full((70, 264), -1e4).index_copy(1, target_ids, logits)
    asks = [Ask(row, "", [0] * row, 1, Sampling(temperature=row % 2, seed=row)) for row in range(70)]
    picked = Guesser(kernels, 264, target_ids).pick(logits, asks, 0)
    assert picked == Guesser(kernels, 264).pick(whole, asks, 0) != whole.argmax(dim=1).tolist()


def test_a_draft_that_lags_catches_up_within_the_step_budget(bench):
    own, requests = bench("model"), [request_for(str(seed), prompt_of(14, seed), 5) for seed in range(4)]
    expected, engine = own.expect(requests), own.engine(step_tokens=16)
    assert generate(engine, requests, budget=16, speculation=own.speculation(engine))[0] == expected
    own.assert_drafts_match()


@pytest.mark.parametrize("name", ["original", "kimi"])
def test_a_head_that_drafts_seldom_runs_seldom_and_drafts_alike(bench, monkeypatch, name):
    own, requests = bench(name), mixed_requests(max_tokens=40)
    expected, engine, passes = own.expect(requests), own.engine(), []
    speculation, step = own.speculation(engine), EagleHead.step
    monkeypatch.setattr(EagleHead, "step", lambda *given: passes.append(1) or step(*given))
    widen, lengths = speculation.widen, itertools.cycle([0] * 10 + [1])
    speculation.widen = lambda *given: setattr(speculation, "order", next(lengths)) or widen(*given)
    tokens, _, counters = generate(engine, requests, speculation=speculation)
    assert tokens == expected and not engine.runner.fuse.failure and len(passes) < counters.steps / 2
    own.assert_drafts_match(most=100)


def test_a_head_starts_with_steps_that_are_shorter_than_a_probe(bench):
    own, requests = bench("original"), [request_for("only", prompt_of(5), 3)]
    engine = own.engine(step_tokens=1)
    assert generate(engine, requests, budget=1, speculation=own.speculation(engine))[0] == own.expect(requests)
    assert not engine.runner.fuse.failure


def test_a_start_is_refused_for_a_draft_of_nans(tmp_path, targets):
    path = write_tiny_head(tmp_path, targets()) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"][5, 5] = math.nan
    save_file(tensors, path)
    with pytest.raises(StokerError, match=r"the draft's lm_head\.weight holds NaN"):
        start(targets(), speculate=str(tmp_path))
