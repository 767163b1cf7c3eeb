import random
import shlex
import subprocess

import msgspec
import pytest
import tomli_w

from stoker_agent.placement import adapter_specs, worker_specs
from stoker_agent.renewal.difference import plan_node
from stoker_agent.store import open_store
from stoker_agent.workers.roster import Roster
from stoker_console.doctor.finding import Verdict
from stoker_console.doctor.servers import check_servers
from stoker_console.setting_up.files import shared_files
from stoker_core.protocol import Engine, HandOff
from stoker_fleet.fleet_file.external_entries import server_url, tidy_command
from stoker_fleet.fleet_file.files import FleetFileError, as_plain_data, parse_fleet, save_fleet
from stoker_fleet.history.secrecy import Scrubber, secrets_of
from stoker_fleet.release import Release
from stoker_fleet.stored import Version

ADOPTED = {"url": "http://127.0.0.1:8000"}
OTHER = {"url": "http://127.0.0.1:8001"}
LAUNCHED = {"command": "serve {source} --port {port}"}
PAIR = [ADOPTED | {"role": "prefill"}, OTHER | {"role": "decode"}]


@pytest.fixture
def load(tmp_path):
    def load(workers, model=None, ours=0, **top):
        entries = [{"id": f"w{number}", "model": "theirs"} | each for number, each in enumerate(workers)]
        entries += [{"id": f"own{number}", "model": "ours"} for number in range(ours)]
        models = [{"name": "theirs", "source": "a/b", "engine": "vllm"} | (model or {}), {"source": "ours"}]
        node = {"id": "node", "url": "http://127.0.0.1:7100", "kv_disk": "8GiB", "workers": entries}
        text = tomli_w.dumps({"version": 1, "state_dir": ".", "models": models, "nodes": [node]} | top)
        return parse_fleet(text, tmp_path / "fleet.toml")

    return load


def only_spec(fleet):
    (spec,) = adapter_specs(fleet, fleet.nodes[0])
    return spec


@pytest.mark.parametrize(
    ("typed", "engine"),
    [("vLLM", Engine.VLLM), ("SGLang", Engine.SGLANG), (" Auto", None)]
    + [(each, Engine.LLAMA_CPP) for each in ("llama-cpp", "Llama.CPP", "llamacpp", "llama_cpp", "llama-server")],
)
def test_an_engine_is_known_however_it_is_spelt(load, typed, engine):
    assert only_spec(load([ADOPTED], {"engine": typed})).engine is engine


@pytest.mark.parametrize(
    ("typed", "root"),
    [
        ("http://gpu-1:8000/v1/", "http://gpu-1:8000"),
        ("HTTP://GPU-1:8000/", "http://gpu-1:8000"),
        ("gpu-1:8000/v1/chat/completions", "http://gpu-1:8000"),
        ("https://example.com/team/llm/v1", "https://example.com/team/llm"),
        ("http://[::1]:8000/metrics", "http://[::1]:8000"),
    ],
)
def test_a_url_is_cut_to_the_servers_root(typed, root):
    assert server_url(typed) == server_url(root) == root


def test_a_command_is_split_as_a_real_shell_splits_it():
    rng = random.Random(11)
    for _ in range(20):
        words = ["".join(rng.choices("ab {}\"'\\$#*é:", k=rng.randint(1, 8))) for _ in range(5)]
        typed = "".join(shlex.quote(word) + rng.choice([" ", "\t", " \\\n  "]) for word in words)
        by_shell = subprocess.run(["sh", "-c", f"printf '%s\\n' {typed}"], capture_output=True, text=True, check=True)
        assert tidy_command(typed) == by_shell.stdout.splitlines() == words


def test_a_launched_worker_reads_as_it_is_meant_and_survives_saving(load, tmp_path):
    (tmp_path / "smol.gguf").touch()
    settings = '{"kv_role":"{kv_role}","extra":{}}'
    worker = {
        "command": ["./bin/serve", "--config", settings, "--ctx", 4096],
        "environment": {"Port_Of_Mine": "{port}", "THREADS": 4, "EMPTY": ""},
        "api_key_file": "key",
        "device": "cuda:0, 1",
    }
    fleet = load([worker], {"source": "smol.gguf"})
    spec = only_spec(fleet)
    assert spec.command == (str(tmp_path / "bin/serve"), "--config", settings, "--ctx", "4096")
    assert spec.environment == {"Port_Of_Mine": "{port}", "THREADS": "4", "EMPTY": ""}
    assert (spec.source, spec.device) == (str(tmp_path / "smol.gguf"), "cuda:0,1")
    assert tmp_path / "key" in shared_files(fleet, "node")
    assert [finding.verdict for finding in check_servers(fleet.nodes)] == [Verdict.FAILED] * 2
    save_fleet(fleet, tmp_path / "saved.toml", "saved")
    assert parse_fleet((tmp_path / "saved.toml").read_text(), tmp_path / "saved.toml") == fleet


def test_sglangs_hand_off_is_implied_by_roles(load):
    assert load(PAIR, {"engine": "sglang"}).models[0].hand_off is HandOff.SGLANG
    assert load([ADOPTED], {"engine": "sglang"}).models[0].hand_off is None
    assert load(PAIR, {"hand_off": "NIXL"}).models[0].hand_off is HandOff.NIXL


@pytest.mark.parametrize(
    ("workers", "model", "message"),
    [
        ([ADOPTED], {"engine": "tgi"}, r"models\[0\]\.engine: .*use stoker, vllm"),
        ([ADOPTED], {"engine": "stoker"}, 'w0 is another engine.s server, so set engine = "vllm"'),
        ([{}], {}, "its engine is vllm, so w0 needs a url or a command"),
        ([ADOPTED, {}], {}, "w1 has no url or command.* split = "),
        ([ADOPTED | LAUNCHED], {}, "worker w0: .*not both"),
        ([{"url": "http://me:hunter2@gpu-1:8000"}], {}, "worker w0: its url must hold no user or password"),
        ([{"url": "http://gpu-1:8000?key=hunter2"}], {}, "must have no query"),
        ([{"url": "ftp://gpu-1"}], {}, "not of the form"),
        ([{"url": "gpu-1:80000"}], {}, "not of the form"),
        ([{"url": "0.0.0.0:8000"}], {}, "is a wildcard"),
        ([ADOPTED, {"url": "127.0.0.1:8000/v1"}], {}, "w0 and w1 both have the url"),
        ([{"command": "serve --port 8000"}], {}, r"needs \{port\}"),
        ([{"command": "serve {model} {port}"}], {}, r"unknown placeholder \{model\}; did you mean \{source\}"),
        ([{"command": "serve ${HOME} {port}"}], {}, r"unknown placeholder \{HOME\}"),
        ([{"command": "serve 'hunter2 {port}"}], {}, "no closing quotation"),
        ([{"command": "TOKEN=hunter2 serve {port}"}], {}, "set TOKEN with environment"),
        ([{"command": "serve {port} > log"}], {}, "no shell runs its command"),
        ([{"command": 3}], {}, r"workers\[0\]\.command: .*a list of words"),
        ([LAUNCHED | {"env": {}}], {}, "did you mean 'environment'"),
        ([LAUNCHED | {"environment": {"A": ["hunter2"]}}], {}, "environment.*a table of up to 256"),
        ([LAUNCHED | {"environment": {"A=B": "hunter2"}}], {}, "the names in environment"),
        ([ADOPTED | {"environment": {"A": "b"}}], {}, "environment is for a command"),
        ([ADOPTED | {"api_key": "hunter2"}], {}, "belongs in a file of its own"),
        ([ADOPTED | {"engine": "vllm"}], {}, r"belongs under \[\[models\]\]"),
        ([ADOPTED | {"tp": 2}], {}, "tp is a setting of Stoker's own engine"),
        ([{"max_running": 2}], {"engine": "stoker"}, "max_running is for another engine's server"),
        ([ADOPTED], {"speculate": "ngram"}, "speculate is for Stoker's own engine"),
        (PAIR, {}, 'the prefill role needs hand_off = "nixl" or "mooncake"'),
        (PAIR, {"engine": "llama.cpp"}, "llama.cpp cannot hand a request"),
        (PAIR, {"hand_off": "sglang"}, "does not go with the engine vllm; use nixl or mooncake"),
        ([{}], {"engine": "stoker", "hand_off": "nixl"}, "does not go with the engine stoker; leave it out"),
        ([*PAIR, LAUNCHED], {"engine": "sglang"}, "w2 is mixed, and with SGLang's hand-off"),
        (PAIR[:1], {"engine": "sglang"}, "needs both a prefill worker and a decode worker"),
    ],
)
def test_a_mistake_is_named_and_repeats_no_secret(load, workers, model, message):
    with pytest.raises(FleetFileError, match=message) as refusal:
        load(workers, model)
    assert "hunter2" not in str(refusal.value)


def test_other_engines_are_not_simulated_and_a_watch_launches_nothing(load):
    with pytest.raises(FleetFileError, match="not simulated"):
        load([ADOPTED], simulation={})
    with pytest.raises(FleetFileError, match="adopted by url"):
        load([LAUNCHED], watch_only=True)


def test_external_neighbours_change_nothing_of_our_own_workers(load):
    alone, beside = load([], ours=2), load([ADOPTED, LAUNCHED], ours=2)
    assert worker_specs(beside, beside.nodes[0], 8, (1, 0)) == worker_specs(alone, alone.nodes[0], 8, (1, 0))
    plan = plan_node(alone, beside, "node", {}, ())
    assert (plan.starts, plan.restarts, plan.stops) == (["w0", "w1"], [], [])


def test_secrets_are_not_shown_and_a_new_one_restarts_its_worker(load, tmp_path):
    def fleet_with(token):
        command = "serve {port} --api-key flag-secret --hf-token=joined-secret"
        return load([{"command": command, "environment": {"MY_TOKEN": token, "IP": "10.0.0.17"}, "api_key_file": "k"}])

    (tmp_path / "k").write_text("filed-secret\n")
    old, new = fleet_with("first-secret"), fleet_with("second-secret")
    plan = plan_node(old, new, "node", {}, ())
    assert plan.restarts == ["w0"]
    assert [change.partition(":")[0] for change in plan.changes] == ["~ nodes.node.workers.w0.environment.MY_TOKEN"]
    assert b"-secret" not in msgspec.json.encode([plan, as_plain_data(old)])
    log = "first-secret flag-secret joined-secret filed-secret 10.0.0.17"
    assert Scrubber(secrets_of(old)).text(log) == "[hidden] " * 4 + "10.0.0.17"


def test_a_model_that_changes_engine_forgets_the_other_engines_versions(load, tmp_path):
    ours, theirs = load([{}], {"engine": "stoker"}), load([LAUNCHED])
    with open_store(tmp_path / "node") as store:
        store.releases.save("theirs", Release("theirs", "a/b", 1, Version("0123456789ab", "c/d")))
        Roster(ours, ours.nodes[0], store)
        assert store.workers["w0"].current.version.source == "c/d"
        Roster(theirs, theirs.nodes[0], store)
        assert (store.workers["w0"].current.version, store.releases) == (None, {})
