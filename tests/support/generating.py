"""Runs requests through the real scheduler and an engine, and checks the outcome against `transformers`."""

import random
from collections import defaultdict

import torch

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Role, Sampling, Submit
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import Overlapped
from stoker_core.scheduling.plan import AWAITED
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.speculation.control import Speculation
from stoker_core.speculation.ngram import NgramLookup
from stoker_engine.startup import start_engine

GREEDY = Sampling(temperature=0, logprobs=3)
SIZES = [(0, 1), (40, 90), (40, 8), (16, 0), (33, 30)]  # of what a prompt shares with the others, and of its rest


def start(folder, on_progress=lambda _: None, **settings):
    settings = {"device": "cpu", "kv_device_bytes": 2**20} | settings
    spec = WorkerSpec("worker", "model", str(folder), Role.MIXED, "127.0.0.1", **settings)
    return start_engine(spec, open_checkpoint(str(folder)), on_progress)


def speculation_for(engine, tokens, proposer=None):
    proposer = proposer or engine.runner.drafter or NgramLookup()
    return Speculation(proposer, tokens, engine.limits.vocab_size, engine.runner.fuse)


def generate(engine, requests, budget=37, blocks=None, share=lambda result: result, speculation=None):
    """With several ranks, each schedules alike, and `share` gives it the sampling rank's result."""
    cache, slots = KvCache(engine.kv_format, blocks or engine.kv_blocks), engine.limits.max_running
    scheduler = Scheduler(cache, slots if speculation else 8, lambda *_: None, lookahead=speculation)
    for request in requests:
        scheduler.add(request)
    tokens, logprobs = defaultdict(list), defaultdict(list)
    while plan := scheduler.schedule(budget):
        result = share(engine.runner.execute(plan))
        outputs = scheduler.update(plan, result)
        if speculation:
            speculation.record(plan, result, 1.0)
        for output in outputs:
            tokens[output.request_id] += output.token_ids
            logprobs[output.request_id] += output.logprobs or []
    return tokens, logprobs, scheduler.counters


def generate_overlapped(engine, requests, budget=37, blocks=None):
    """Each step is launched before the one before it is read. Also gives how many tokens were planned unseen."""
    cache, runner = KvCache(engine.kv_format, blocks or engine.kv_blocks), engine.runner
    scheduler, flying, tokens, awaited = Scheduler(cache, 8, lambda *_: None, cadence=Overlapped()), [], {}, 0
    for request in requests:
        scheduler.add(request)
    while True:
        while len(flying) < 2 and (plan := scheduler.schedule(budget)):
            awaited += sum(work.token_ids == [AWAITED] for work in plan.work)
            flying.append((plan, runner.launch(plan)))
        if not flying:
            return tokens, awaited
        plan, launched = flying.pop(0)
        for output in scheduler.update(plan, runner.finish(launched)):
            tokens.setdefault(output.request_id, []).extend(output.token_ids)


def mixed_requests(sampling=GREEDY, max_tokens=40):
    chance = random.Random(0)
    shared = [chance.randrange(256) for _ in range(40)]
    prompts = [shared[:size] + [chance.randrange(256) for _ in range(more)] for size, more in SIZES]
    return [Submit(str(index), prompt, len(prompt), max_tokens, sampling) for index, prompt in enumerate(prompts)]


# Few steps, since each of a layout's collectives takes milliseconds on busy cores.
BRIEF_REQUESTS = mixed_requests(max_tokens=10)


def assert_matches_reference(engine, oracle, margin=1e-3):
    requests = mixed_requests()
    tokens, logprobs, counters = generate(engine, requests, blocks=208 // engine.kv_format.block_size)
    # With chunks, requests wait for the smaller pool before they start.
    assert (counters.preemptions or engine.kv_format.chunk_tokens) and counters.hit_tokens, "the run must cover both"
    assert_answers_match(requests, tokens, logprobs, oracle, margin)


def assert_answers_match(requests, tokens, logprobs, oracle, margin=1e-3):
    for request in requests:
        output = tokens[request.request_id]
        assert len(output) == request.max_tokens
        oracle.assert_greedy(request.token_ids, output, margin)
        expected = oracle.logits(request.token_ids, output).log_softmax(dim=1)
        chosen = torch.tensor([each.chosen for each in logprobs[request.request_id]])
        top = torch.tensor([[value for _, value in each.top] for each in logprobs[request.request_id]])
        torch.testing.assert_close(chosen, expected[range(len(output)), output], atol=margin, rtol=0)
        torch.testing.assert_close(top, expected.topk(3).values, atol=margin, rtol=0)
