"""Workers of several ranks in real fleets, through the official client, against `transformers`."""

import os
import random
import shutil
import signal
import time
from base64 import b64encode

import psutil
import pytest

from support.checkpoints import GRANITE, SMOLLM
from support.families import write_variant
from support.fleet import Family, eventually, fleet_up, is_running, stoker
from support.oracle import Oracle, oracle_for
from support.own_fleet import own_fleet
from support.streams import PROMPTS, UNHURRIED, answer, continuous_streams, do, reference_text

pytestmark = pytest.mark.full


def ask(fleet, reference, prompt, max_tokens=24):
    """Checks the text, and returns the cached tokens."""
    completion = fleet.client.completions.create(
        model="model", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
    )
    oracle = oracle_for(reference)
    assert completion.choices[0].text == oracle.text(oracle.greedy(tuple(prompt), max_tokens, stop_at_end=False))
    return completion.usage.prompt_tokens_details.cached_tokens


def journal(fleet):
    return str(fleet.ask_agent("node-0", "/v1/status")["events"])


def pids_of(worker):
    return [rank["pid"] for rank in worker["ranks"]]


@pytest.mark.parametrize(
    ("model", "flags"),
    [(GRANITE, ("--ep", 2)), (SMOLLM, ("--tp", 3)), (SMOLLM, ("--pp", 2))],
    ids=["ep2", "tp3", "pp2"],
)
def test_a_real_model_gives_the_references_text(tmp_path, model, flags):
    oracle = Oracle(model)
    with fleet_up(tmp_path, model, "--mixed", 1, *flags) as fleet:
        for question in ("What is the capital of France?", "Write a Python function that reverses a string."):
            messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
            reply = fleet.client.chat.completions.create(model="model", messages=messages, temperature=0, max_tokens=16)
            assert reply.choices[0].message.content == oracle.text(oracle.greedy(tuple(oracle.chat_ids(messages)), 16))
        (worker,) = fleet.workers().values()
        assert len(set(pids_of(worker))) == flags[1]
        if model == GRANITE:
            assert len(worker["experts"]["tokens"]) == 32 and worker["experts"]["imbalance"] > 1


@pytest.mark.parametrize("name", ["qwen3", "scout", "kimi-int4"])
def test_kv_moves_between_layouts_and_through_the_tiers(variants, tmp_path, name):
    served, reference = write_variant(variants, name)
    workers = [{"tp": 2, "role": "prefill"}, {"role": "decode"}, {"pp": 2, "role": "prefill", "kv_host": "8MiB"}]
    with own_fleet(tmp_path, [served], [workers]) as fleet:
        fleet.wait_until_routed(3)

        def hand_off(seed, prefill, decode):
            before, lengths = fleet.workers(), (5, 64, 150)
            for length in lengths:
                ask(fleet, reference, random.Random(seed + length).choices(range(256), k=length))
            after = fleet.workers()
            computed = {each: after[each]["prefilled_tokens"] - before[each]["prefilled_tokens"] for each in after}
            assert (computed[prefill], computed[decode]) == (sum(lengths), 0)
            assert after[decode]["kv"]["received_bytes"] > before[decode]["kv"]["received_bytes"]

        do(fleet, "cordon", "w02")
        hand_off(0, "w00", "w01")
        do(fleet, "uncordon", "w02")
        do(fleet, "role", "w00", "decode")
        do(fleet, "cordon", "w01")
        hand_off(1000, "w02", "w00")

        do(fleet, "cache", "flush", "--tier", "device")
        assert ask(fleet, reference, random.Random(1150).choices(range(256), k=150)) == 144
        assert fleet.workers()["w02"]["kv"]["tiers"]["host"]["hit_tokens"] == 144
        fleet.wait_until_nothing_is_held()


def test_streams_of_latent_and_chunked_caches_survive_a_drain_a_killed_rank_and_a_reload(variants, tmp_path):
    (latent, latent_reference), (chunked, chunked_reference) = (
        write_variant(variants, name) for name in ("kimi-int4", "scout")
    )

    def move_streams(source, target):
        eventually(lambda: fleet.workers()[source]["running"])
        before = fleet.workers()[target]["kv"]["received_bytes"]
        fleet.ask_agent("node-0", "/v1/actions", {"verb": "drain", "node": "node-0", "worker": source})
        eventually(lambda: fleet.workers()[source]["state"] == "cordoned")
        eventually(lambda: fleet.workers()[target]["kv"]["received_bytes"] > before, "a stream to move with its KV")
        do(fleet, "uncordon", source)

    with own_fleet(tmp_path, [latent], [[{"tp": 2}, {"pp": 2}]], UNHURRIED) as fleet:
        fleet.wait_until_routed(2)
        with continuous_streams(fleet, latent_reference, chunked_reference):
            move_streams("w00", "w01")
            group = pids_of(fleet.workers()["w01"])
            os.kill(group[1], signal.SIGKILL)
            eventually(lambda: f"rank 1 (process {group[1]}) was killed by signal 9" in journal(fleet))
            assert not any(map(is_running, group))
            eventually(lambda: fleet.workers()["w01"]["state"] == "ready")
            do(fleet, "reload", chunked)
            move_streams("w00", "w01")
        assert answer(fleet, PROMPTS[0]) == reference_text(chunked_reference, PROMPTS[0])


def test_kimi_as_published_with_fp8_kv_keeps_its_prefix_on_disk_and_in_the_cluster(variants, tmp_path):
    served, reference = write_variant(variants, "kimi-int4")
    folder = shutil.copytree(served, tmp_path / "kimi")
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text("".join(f"{b64encode(bytes([n])).decode()} {n}\n" for n in range(256)))
    prompt = "The quick brown fox jumps over the lazy dog. " * 3

    def complete():
        reply = fleet.client.completions.create(model="model", prompt=prompt, max_tokens=1, temperature=0, logprobs=1)
        return reply.choices[0].logprobs.token_logprobs[0], reply.usage.prompt_tokens_details.cached_tokens

    def tier(worker, name):
        return fleet.workers()[worker]["kv"]["tiers"][name]

    tiers = ("--kv-host", 0, "--kv-disk", "32MiB", "--kv-cluster", "16MiB")
    with fleet_up(tmp_path / "state", folder, "--mixed", 1, "--tp", 2, "--kv-dtype", "float8", *tiers) as fleet:
        eventually(lambda: tier("worker-0", "cluster")["capacity_bytes"])
        logprob, cached_tokens = complete()
        expected = oracle_for(reference).logits(list(prompt.encode()), [0]).log_softmax(dim=1).max().item()
        assert (logprob, cached_tokens) == (pytest.approx(expected, abs=0.1), 0) and abs(logprob - expected) > 1e-4
        eventually(lambda: tier("worker-0", "disk")["used_bytes"] and tier("worker-0", "cluster")["used_bytes"])

        do(fleet, "cache", "flush", "--tier", "device")
        assert complete() == (pytest.approx(logprob, abs=1e-3), 128)
        eventually(lambda: tier("worker-0", "disk")["hit_tokens"] == 128)

        do(fleet, "scale", 2)
        (added,) = {*fleet.workers()} - {"worker-0"}
        assert len(pids_of(fleet.workers()[added])) == 2
        eventually(lambda: tier(added, "cluster")["capacity_bytes"])
        do(fleet, "cache", "flush", "--tier", "device")
        do(fleet, "cache", "flush", "--tier", "disk")
        do(fleet, "cordon", "worker-0")
        assert complete() == (pytest.approx(logprob, abs=1e-3), 128)
        eventually(lambda: tier(added, "cluster")["hit_tokens"] == 128)


def test_a_worker_spans_two_nodes_and_outlives_the_second_ones_agent(tmp_path, tiny_model):
    with own_fleet(tmp_path, [tiny_model], [[{"pp": 2, "spans": ["node-1"]}], []]) as fleet:
        eventually(lambda: "the agent of node-1 is unreachable" in fleet.run("status", "--json").stdout)
        fleet.agents.append(fleet.start_agent(1))
        fleet.wait_until_routed(1)
        first, second = fleet.workers()["w00"]["ranks"]
        assert first["host"] != second["host"] and psutil.Process(second["pid"]).ppid() == fleet.agents[1].pid
        ask(fleet, tiny_model, PROMPTS[0])

        os.kill(second["pid"], signal.SIGSTOP)
        eventually(lambda: "rank 1 is behind" in str(fleet.workers()["w00"]["error"]))
        do(fleet, "restart", "w00")
        eventually(lambda: not is_running(second["pid"]), "the frozen rank to be ended")
        group = eventually(lambda: (each := fleet.workers()["w00"])["state"] == "ready" and pids_of(each))

        fleet.agents[1].terminate()
        fleet.agents[1].wait()
        fleet.agents[1] = fleet.start_agent(1)
        eventually(lambda: fleet.status()["nodes"][1]["pid"] == fleet.agents[1].pid)
        fleet.wait_until_routed(1)
        ask(fleet, tiny_model, PROMPTS[1])
        assert pids_of(fleet.workers()["w00"]) == group


@pytest.mark.parametrize("phase", ["loading", "serving"])
def test_ranks_end_soon_after_rank_0_with_no_agent_to_end_them(tmp_path, tiny_model, phase):
    with Family() as family:
        command = ["up", "--headless", "--model", tiny_model, "--mixed", 1, "--pp", 2, "--port", 0]
        up = family.start(*command, "--state-dir", tmp_path)

        def running(module):
            return [each for each in family.members() if is_running(each.pid) and module in each.cmdline()]

        (follower,) = eventually(lambda: running("stoker_engine.ranks.follower"))
        log = tmp_path / "nodes/node-0/worker-0.log"
        eventually(lambda: "started in" in log.read_text() if phase == "serving" else follower.num_threads() > 1)
        (leader,) = running("stoker_engine")
        for other in {*family.members()} - {leader, follower}:
            other.kill()
        up.wait()
        leader.kill()
        killed_s = time.monotonic()
        eventually(lambda: not is_running(follower.pid))
        assert time.monotonic() - killed_s < 5


def test_a_layout_that_does_not_divide_the_model_is_refused_before_anything_starts(tmp_path, tiny_model):
    refused = stoker("up", "--headless", "--model", tiny_model, "--tp", 4, "--port", 0, "--state-dir", tmp_path)
    assert refused.returncode == 1 and not list(tmp_path.glob("nodes/*/*.log"))
    assert "4 ranks do not divide the model's 6 attention heads. TP2 PP2 works: --tp 2 --pp 2" in refused.stderr
