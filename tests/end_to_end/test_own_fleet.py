"""Fleets from a fleet file, with `stoker agent` started as systemd would."""

from pathlib import Path

import openai
import pytest

from support.checkpoints import write_tiny_checkpoint
from support.fleet import DEADLINE_S, eventually, is_running
from support.oracle import oracle_for
from support.own_fleet import own_fleet

pytestmark = pytest.mark.full


def test_a_tiny_model_generates_correctly_on_the_triton_kernels(tmp_path, tiny_model):
    workers = [{"role": role, "kernels": "triton", "device": "cpu"} for role in ("prefill", "decode")]
    env = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[1] / "support/patient_engine")}
    with own_fleet(tmp_path, [tiny_model], [workers], env) as fleet:
        fleet.wait_until_routed(2)
        oracle, prompts = oracle_for(tiny_model), [list(range(40)), [*range(35), 9, 9], [7]]
        streams = [
            fleet.client.completions.create(model="model", prompt=prompt, max_tokens=8, temperature=0, stream=True)
            for prompt in prompts
        ]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert "".join(chunk.choices[0].text for chunk in stream) == oracle.text(oracle.greedy(tuple(prompt), 8))
        prefill, decode = fleet.workers().values()
        assert prefill["kernels"].startswith("triton") and decode["kernels"].startswith("triton")
        assert (prefill["kv"]["tiers"]["device"]["hit_tokens"], decode["prefilled_tokens"]) == (32, 0)


def test_workers_that_do_not_match_are_refused_with_the_field_named(tmp_path, tiny_model):
    other_weights = write_tiny_checkpoint(tmp_path / "other", seed=1)
    first = [{"role": "prefill", "kv_dtype": "float16"}, {"role": "decode"}]
    with own_fleet(tmp_path, [tiny_model, other_weights], [first, [{"role": "decode"}]]) as fleet:
        fleet.wait_until_routed(2)
        fleet.agents.append(fleet.start_agent(1))
        warnings = eventually(lambda: (text := str(fleet.status()["warnings"])).count(" differs") == 2 and text)
        assert "w10 takes no traffic: weights differs" in warnings
        assert "dtype differs" in warnings
        oracle = oracle_for(tiny_model)
        for prompt in [(seed, 2, 3) for seed in range(6)]:
            answer = fleet.client.completions.create(model="model", prompt=prompt, max_tokens=8, temperature=0)
            assert answer.choices[0].text == oracle.text(oracle.greedy(prompt, 8))
        with pytest.raises(openai.AuthenticationError):
            fleet.client.with_options(api_key="wrong").models.list()


def test_a_restarted_agent_keeps_what_still_matches_the_file_and_stops_the_rest(tmp_path, tiny_model):
    with own_fleet(tmp_path, [tiny_model], [[{}, {}, {}]]) as fleet:
        fleet.wait_until_routed(3)
        assert fleet.run("role", "w00", "prefill", "--yes").returncode == 0
        before = fleet.workers()
        assert "already running" in fleet.run("agent").stderr
        fleet.agents[0].terminate()
        fleet.agents[0].wait(DEADLINE_S)
        workers = fleet.nodes[0]["workers"]
        workers[1]["kv_device"] = "2 MiB"
        del workers[2]
        fleet.agents = [fleet.start_agent(0)]
        eventually(lambda: [worker["state"] for worker in fleet.workers().values()] == ["ready"] * 2)
        after = fleet.workers()
        assert (after["w00"]["pid"], after["w00"]["role"]) == (before["w00"]["pid"], "prefill")
        assert after["w01"]["kv"]["tiers"]["device"]["capacity_bytes"] == 2 * 2**20
        assert not is_running(before["w01"]["pid"]) and not is_running(before["w02"]["pid"])


def test_overlapped_workers_hand_off_and_give_the_references_text(tmp_path, tiny_model):
    workers = [{"role": role, "overlap": True} for role in ("prefill", "decode")]
    with own_fleet(tmp_path, [tiny_model], [workers]) as fleet:
        fleet.wait_until_routed(2)
        oracle, lengths = oracle_for(tiny_model), {tuple(range(size)): 40 - size for size in (1, 15, 16, 17, 30, 38)}
        streams = [
            fleet.client.completions.create(model="model", prompt=prompt, max_tokens=tokens, temperature=0, stream=True)
            for prompt, tokens in lengths.items()
        ]
        for (prompt, tokens), stream in zip(lengths.items(), streams, strict=True):
            assert "".join(chunk.choices[0].text for chunk in stream) == oracle.text(oracle.greedy(prompt, tokens))
        eventually(lambda: not any(worker["running"] for worker in fleet.workers().values()))
