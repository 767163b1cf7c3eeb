"""Fleets from a fleet file, with `stoker agent` started as systemd would."""

import signal
import subprocess
from contextlib import contextmanager

import openai
import pytest
import tomli_w

from stoker_core.network import listen
from support.checkpoints import write_tiny_checkpoint
from support.fleet import DEADLINE_S, Family, Fleet, eventually, is_running
from support.oracle import oracle_for

pytestmark = pytest.mark.full

API_KEY = "a-key-for-this-test-only"


def free_url(host):
    """Each test has addresses of its own, so that nothing else takes the port before the agent does."""
    with listen(host) as probe:
        return f"http://{host}:{probe.getsockname()[1]}"


@contextmanager
def own_fleet(folder, models, workers_by_node, env=None):
    """Node n serves `models[n]`, or the only one, as "model"."""
    (folder / "token").write_text("the-token-of-this-test")
    (folder / "keys").write_text(f"# clients\n{API_KEY}\n")
    nodes = [
        {
            "id": f"node-{index}",
            "url": free_url(f"127.0.7.{index + 2}"),
            "workers": [{"id": f"w{index}{number}", **worker} for number, worker in enumerate(workers)],
        }
        for index, workers in enumerate(workers_by_node)
    ]
    nodes[0]["gateway"] = {"url": free_url("127.0.7.1"), "api_keys_file": "keys"}
    with Family(env) as family:
        fleet = Fleet(folder / "node-0.toml", family, nodes[0]["gateway"]["url"], api_key=API_KEY)

        def start_agent(index):
            model = {"name": "model", "source": str(models[index % len(models)])}
            file = folder / f"node-{index}.toml"
            file.write_text(tomli_w.dumps({"version": 1, "state_dir": ".", "models": [model], "nodes": nodes}))
            return family.start("agent", "--fleet", file, "--node", f"node-{index}", stderr=subprocess.DEVNULL)

        fleet.nodes, fleet.start_agent = nodes, start_agent
        fleet.agents = [start_agent(0)]
        with fleet.client:
            yield fleet
        for agent in fleet.agents:
            agent.send_signal(signal.SIGINT)
            assert agent.wait(DEADLINE_S) == 0
        assert family.members() == []


def test_a_tiny_model_generates_correctly_on_the_triton_kernels(tmp_path, tiny_model):
    workers = [{"role": role, "kernels": "triton", "device": "cpu"} for role in ("prefill", "decode")]
    with own_fleet(tmp_path, [tiny_model], [workers], env={"TRITON_INTERPRET": "1"}) as fleet:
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
