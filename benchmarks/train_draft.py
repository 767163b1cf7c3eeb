"""Trains an EAGLE-3 head on JSON and code prompts, and counts its tokens a step on prompts that it has not seen.

The prompts are made here: records from a seeded generator, and functions of this Python's standard library. The model
writes every answer. The head is then served by one worker, and by a prefill and a decode worker, each time with the
prompts new and then cached. A run that was interrupted goes on where it was.
"""

import argparse
import json
import random
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet
from speculation_cases import library_functions

DRAFT_TOKENS = 4
ANSWER_TOKENS = 128
SETTLE_S = 3  # workers report to their agent once a second
FLEETS = {"one worker": ("--mixed", "1"), "disaggregated": ("--prefill", "1", "--decode", "1")}
WORDS = {
    "name": ("Atlas", "Birch", "Cobalt", "Delta", "Ember", "Fjord", "Granite", "Harbor", "Indigo", "Juniper", "Kelp"),
    "city": ("Lisbon", "Oslo", "Nairobi", "Lima", "Osaka", "Toronto", "Perth", "Cairo", "Dublin", "Seoul", "Austin"),
    "status": ("active", "pending", "closed", "failed", "shipped", "archived"),
    "color": ("red", "green", "blue", "black", "white", "yellow"),
    "category": ("books", "tools", "garden", "music", "sports", "food", "travel"),
}
NUMBERS = ("id", "price", "quantity", "year", "rating", "weight", "size")
THINGS = ("order", "product", "ticket", "server", "shipment", "event", "project", "device", "invoice", "hotel")
JSON_TASKS = (
    "Write a JSON object for one {thing} with {facts}.",
    "Convert to JSON. The {thing} has {facts}.",
    "Write a JSON array of three {thing} records with the fields {fields}.",
    "Write a JSON Schema for one {thing} with the fields {fields}.",
)
CODE_TASKS = ("Add type hints to", "Add a docstring to", "Add comments to", "Rewrite with clearer names")


def json_prompt(chance: random.Random) -> str:
    fields = chance.sample([*WORDS, *NUMBERS], chance.randint(3, 6))
    values = [chance.choice(WORDS[field]) if field in WORDS else chance.randrange(2000) for field in fields]
    facts = ", ".join(f"{field} {value}" for field, value in zip(fields, values, strict=True))
    return chance.choice(JSON_TASKS).format(thing=chance.choice(THINGS), facts=facts, fields=", ".join(fields))


def make_prompts(count: int) -> list[str]:
    """All different, and JSON and code in turn."""
    chance, prompts = random.Random(0), dict[str, None]()
    functions = library_functions()
    if count > 2 * len(functions):
        sys.exit(f"the standard library has functions for {2 * len(functions)} prompts in all")
    chance.shuffle(functions)
    while len(prompts) < count:
        if len(prompts) % 2:
            prompts[f"{chance.choice(CODE_TASKS)} this Python function:\n\n```python\n{functions.pop()}\n```"] = None
        else:
            prompts[json_prompt(chance)] = None
    return list(prompts)


def ask(fleet: LiveFleet, prompt: str) -> dict:
    """Gives the usage."""
    messages = [{"role": "user", "content": prompt}]
    body = json.dumps({"model": "model", "messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS}).encode()
    request = urllib.request.Request(f"{fleet.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)["usage"]


def accepted_tokens(fleet: LiveFleet) -> int:
    time.sleep(SETTLE_S)
    return sum(worker["speculation"]["accepted_tokens"] for worker in fleet.status()["workers"])


def serve(model: str, head: Path, prompts: list[str]) -> None:
    for name, flags in FLEETS.items():
        with live_fleet(model, *flags, "--speculate", str(head), "--speculate-tokens", str(DRAFT_TOKENS)) as fleet:
            before = 0
            for state in ("new", "cached"):
                usages = [ask(fleet, prompt) for prompt in prompts]
                decoded = sum(usage["completion_tokens"] - 1 for usage in usages)  # the first is the prefill's
                cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
                cached_share = cached / sum(usage["prompt_tokens"] for usage in usages)
                accepted = accepted_tokens(fleet) - before
                before += accepted
                print(
                    f"{name}, prompts {state}: {decoded / (decoded - accepted):.2f} tokens a step over {decoded:,} "
                    f"tokens, with {cached_share:.0%} of the prompts cached",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the prompts and the head")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=1000, help="to train on")
    parser.add_argument("--unseen", type=int, default=20, help="prompts to serve")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--no-serve", action="store_true", help="stop after training")
    options = parser.parse_args()
    prompts = make_prompts(options.unseen + options.prompts)
    file, head = options.out / "prompts.jsonl", options.out / "head"
    options.out.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts[options.unseen :]))
    settings = {"epochs": options.epochs, "draft-tokens": DRAFT_TOKENS, "answer-tokens": ANSWER_TOKENS}
    flags = [f"--{name}={value}" for name, value in (settings | {"draft-vocab": 4096, "out": head}).items()]
    began_s = time.perf_counter()
    subprocess.run([sys.executable, "-m", "stoker_console", "train-draft", options.model, file, *flags], check=True)
    print(f"training took {time.perf_counter() - began_s:.0f} s", flush=True)
    if not options.no_serve:
        serve(options.model, head, prompts[: options.unseen])


if __name__ == "__main__":
    main()
