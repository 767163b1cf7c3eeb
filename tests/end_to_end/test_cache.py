"""A prefix goes down to each tier and to another node of a real fleet, and comes back as the same text."""

import json
import os
import random
import signal

import pytest

from support.checkpoints import write_tiny_checkpoint
from support.fleet import eventually, fleet_up
from support.oracle import oracle_for

BLOCK_BYTES = 8192  # of the tiny model
PROMPT_TOKENS, REUSABLE_TOKENS = 330, 320
ANSWER_TOKENS = 12


def prompt_of(seed):
    return random.Random(seed).choices(range(256), k=PROMPT_TOKENS)


def ask(fleet, model, prompt, max_tokens=ANSWER_TOKENS):
    """Checks the text, and returns the cached tokens and the worker that had the prompt."""
    raw = fleet.client.completions.with_raw_response.create(
        model="model", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
    )
    answer, oracle = raw.parse(), oracle_for(model)
    assert answer.choices[0].text == oracle.text(oracle.greedy(tuple(prompt), max_tokens, stop_at_end=False))
    return answer.usage.prompt_tokens_details.cached_tokens, raw.headers["x-stoker-prefill"]


def report(fleet, index=0):
    return fleet.ask_agent(f"node-{index}", "/v1/status")["workers"][0]["report"]


def hits(fleet, index=0):
    kv = report(fleet, index)["kv"]
    sources = kv["tiers"] | {"peers": kv["peers"]}
    return {name: source["hit_tokens"] for name, source in sources.items() if source["hit_tokens"]}


def cache_files(state_dir):
    return [path for path in state_dir.glob("nodes/*/kv/**/*") if path.is_file() and path.stat().st_size > BLOCK_BYTES]


def wait_until_on_disk(fleet, state_dir, blocks):
    def written():
        return sum(path.stat().st_blocks * 512 for path in cache_files(state_dir)) >= blocks * BLOCK_BYTES

    eventually(lambda: report(fleet)["kv"]["tiers"]["disk"]["used_bytes"] >= blocks * BLOCK_BYTES, "the disk tier")
    eventually(written, "the blocks to be written")


def flush(fleet, *tiers):
    for tier in tiers:
        result = fleet.run("cache", "flush", "--tier", tier, "--yes")
        assert result.returncode == 0, result.stderr


def kill_and_await_return(fleet):
    (worker,) = fleet.ask_agent("node-0", "/v1/status")["workers"]
    os.kill(worker["pid"], signal.SIGKILL)

    def is_back():
        (now,) = fleet.ask_agent("node-0", "/v1/status")["workers"]
        return now["pid"] != worker["pid"] and now["state"] == "ready" and now["report"]["gateways"]

    eventually(is_back, "the worker to be restarted")


def sizes(device, host, disk):
    flags = {"--kv-device": device, "--kv-host": host, "--kv-disk": disk}
    return [part for flag, blocks in flags.items() for part in (flag, blocks * BLOCK_BYTES)]


def test_a_prefix_comes_back_from_each_tier_and_after_a_sigkill(tmp_path, tiny_model):
    with fleet_up(tmp_path, tiny_model, "--mixed", 1, *sizes(32, 80, 4096)) as fleet:
        prompt, others = prompt_of(0), map(prompt_of, range(1, 99))
        assert [ask(fleet, tiny_model, prompt)[0] for _ in range(2)] == [0, REUSABLE_TOKENS]
        for count in (2, 5):
            for _ in range(count):
                assert ask(fleet, tiny_model, next(others))[0] == 0
            assert ask(fleet, tiny_model, prompt)[0] == REUSABLE_TOKENS
        assert hits(fleet) == dict.fromkeys(("device", "host", "disk"), REUSABLE_TOKENS)
        assert fleet.metric("stoker_cached_tokens_total") == 3 * REUSABLE_TOKENS
        assert fleet.metric("stoker_missed_tokens_total") == report(fleet)["prefilled_tokens"]

        wait_until_on_disk(fleet, tmp_path, 8 * 21)
        kill_and_await_return(fleet)
        assert ask(fleet, tiny_model, prompt)[0] == REUSABLE_TOKENS
        assert hits(fleet) == {"disk": REUSABLE_TOKENS}
        fleet.wait_until_nothing_is_held()


@pytest.mark.full
@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
def test_a_prefix_and_last_turns_answer_come_from_another_node(tmp_path, tiny_model, transport):
    with fleet_up(tmp_path, tiny_model, "--transport", transport, *sizes(64, 256, 0)) as fleet:
        prompt = prompt_of(0)
        assert ask(fleet, tiny_model, prompt, max_tokens=70) == (0, "worker-0")
        prompt += [*oracle_for(tiny_model).greedy(tuple(prompt), 70, stop_at_end=False), 1, 2, 3]
        assert ask(fleet, tiny_model, prompt) == (384, "worker-0")
        assert hits(fleet) == {"device": 320, "peers": 64}

        assert fleet.run("cache", "flush", "worker-0", "--yes").returncode == 0
        flush(fleet, "device")  # which leaves only the other node's RAM
        assert ask(fleet, tiny_model, prompt) == (400, "worker-0")
        assert hits(fleet) == {"device": 320, "peers": 464}
        assert json.loads(fleet.run("routes", "--json").stdout)["routes"][-1]["chosen"]["peer"] == "worker-1"
        fleet.wait_until_nothing_is_held()


@pytest.mark.full
def test_the_disk_tier_outlives_its_fleet_and_damage_but_not_its_weights(tmp_path):
    old, new = (write_tiny_checkpoint(tmp_path / name, seed=seed) for seed, name in enumerate(("old", "new")))
    served, state_dir, flags = tmp_path / "served", tmp_path / "state", ("--mixed", 1, *sizes(64, 128, 4096))
    prompt = prompt_of(0)

    def serve(weights):
        served.mkdir(exist_ok=True)
        for file in weights.iterdir():
            (served / file.name).write_bytes(file.read_bytes())
        return fleet_up(state_dir, served, *flags)

    with serve(old) as fleet:
        assert ask(fleet, old, prompt)[0] == 0
        wait_until_on_disk(fleet, state_dir, 21)
    with serve(old) as fleet:
        assert ask(fleet, old, prompt)[0] == REUSABLE_TOKENS
        flush(fleet, "device", "host")
        for path in cache_files(state_dir):
            with path.open("r+b") as file:
                file.write(bytes(byte ^ 1 for byte in path.read_bytes()))
        assert ask(fleet, old, prompt)[0] == 0
        assert report(fleet)["kv"]["tiers"]["disk"]["failed_reads"]
        assert any("disk" in warning for warning in fleet.status()["warnings"])
        assert fleet.metric("stoker_missed_tokens_total", cause="unread") == REUSABLE_TOKENS
    with serve(new) as fleet:
        assert ask(fleet, new, prompt)[0] == 0
        assert hits(fleet) == {}
