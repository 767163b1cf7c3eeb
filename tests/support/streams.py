"""Clients that keep a real fleet busy while a test disturbs it."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from support.fleet import eventually
from support.oracle import oracle_for

UNHURRIED = {"PYTHONPATH": str(Path(__file__).parent / "unhurried_engine")}
MAX_TOKENS = 200
PROMPTS = [tuple(random.Random(seed).choices(range(250), k=40)) for seed in range(4)]


def start(fleet, prompt, max_tokens=MAX_TOKENS):
    return fleet.client.completions.create(
        model="model", prompt=prompt, max_tokens=max_tokens, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )


def answer(fleet, prompt):
    """Parsed here: the official client takes more CPU for a chunk than the fleet does."""
    with start(fleet, prompt) as stream:
        events = [line.removeprefix("data: ") for line in stream.response.iter_lines() if line.startswith("data: ")]
    assert events.pop() == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def reference_text(checkpoint, prompt):
    oracle = oracle_for(checkpoint)
    return oracle.text(oracle.greedy(prompt, MAX_TOKENS, False))


@contextmanager
def continuous_streams(fleet, *checkpoints):
    """None may fail, and each must give, from its first token to its last, the reference's text for one checkpoint."""
    expected = {prompt: [reference_text(checkpoint, prompt) for checkpoint in checkpoints] for prompt in PROMPTS}
    stop = threading.Event()

    def client(prompt):
        while True:
            assert answer(fleet, prompt) in expected[prompt]
            if stop.is_set():
                return

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        clients = [pool.submit(client, prompt) for prompt in PROMPTS]
        try:
            eventually(lambda: fleet.metric("stoker_requests_active"))
            yield
        finally:
            stop.set()
        for each in clients:
            each.result()


def do(fleet, *arguments):
    result = fleet.run(*arguments, "--yes")
    assert result.returncode == 0, result.stderr
    return result.stdout
