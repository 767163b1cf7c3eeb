"""Starting and stopping: one clear message, the right exit status, and no process left behind."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.checkpoints import edit_config
from support.fleet import DEADLINE_S, Family, eventually, fleet_up, stoker


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def failure_of_up(tmp_path, *flags, env=None):
    with Family(env) as family:
        result = stoker("up", "--headless", "--port", 0, "--state-dir", tmp_path / "state", *flags, env=family.env)
        assert family.members() == []
    assert result.returncode == 1
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("stoker: ")]
    return message


def test_a_missing_folder(tmp_path):
    assert "does not exist" in failure_of_up(tmp_path, "--model", tmp_path / "nowhere")


def test_a_hub_that_cannot_be_asked(tmp_path):
    message = failure_of_up(tmp_path, "--model", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert "nobody/nothing is not a folder, and fetching it from Hugging Face failed" in message


def test_a_truncated_checkpoint(tmp_path, model):
    os.truncate(model / "model.safetensors", 50_000)
    assert "model.safetensors is truncated: it has 50,000 of" in failure_of_up(tmp_path, "--model", model)


def test_an_unsupported_architecture(tmp_path, model):
    edit_config(model, model_type="mamba", architectures=["MambaForCausalLM"])
    assert "unsupported architecture MambaForCausalLM" in failure_of_up(tmp_path, "--model", model)


def test_what_only_a_worker_finds_out(tmp_path, model):
    edit_config(model, num_hidden_layers=3)
    assert "has no tensor model.layers.2." in failure_of_up(tmp_path, "--model", model, "--mixed", 1)


def test_what_only_the_gateway_finds_out(tmp_path, model):
    (model / "tokenizer.json").write_text("{}")
    assert "tokenizer.json" in failure_of_up(tmp_path, "--model", model, "--mixed", 1)


def test_a_port_in_use(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in failure_of_up(
            tmp_path, "--model", model, "--port", port
        )


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("ModuleNotFoundError('mooncake')", "pip install mooncake-transfer-engine-non-cuda"),
        ("ImportError('libibverbs.so.1: cannot open')", "apt-get install libibverbs1 libcurl4 libnuma1"),
    ],
)
def test_asking_for_a_mooncake_that_cannot_load_prints_the_line_that_installs_it(tmp_path, model, error, advice):
    (tmp_path / "mooncake.py").write_text(f"raise {error}")
    message = failure_of_up(tmp_path, "--model", model, "--transport", "mooncake", env={"PYTHONPATH": str(tmp_path)})
    assert advice in message


def test_a_fleet_file_that_someone_wrote_is_never_replaced(tmp_path, model):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "fleet.toml").write_text("version = 1 # mine")
    assert "was not written by `stoker up`" in failure_of_up(tmp_path, "--model", model)
    assert (tmp_path / "state" / "fleet.toml").read_text() == "version = 1 # mine"


@pytest.mark.parametrize(
    "arguments",
    [
        ("up", "--kv-device", "lots"),
        ("up", "--prefill", 0),
        ("up", "--decode", -1),
        ("up", "--model", "", "--name", "x"),
        ("status", "--fleet", "~nobody-here/x"),
        ("status",),
        ("check", "nothing"),
    ],
)
def test_bad_usage_exits_with_2(arguments, tmp_path):
    result = stoker(*arguments, env={"XDG_STATE_HOME": str(tmp_path), "STOKER_FLEET": ""})
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_while_loading_leaves_nothing(tmp_path, model, number):
    with Family() as family:
        process = family.start("up", "--headless", "--model", model, "--port", 0, "--state-dir", tmp_path / "state")
        eventually(lambda: len(family.members()) >= 6, "two agents, two workers and a gateway")
        process.send_signal(number)
        assert process.wait(DEADLINE_S) == (0 if number is signal.SIGINT else -number)
        eventually(lambda: not family.members())


def test_down_stops_everything_and_a_second_up_is_refused_until_then(tmp_path, model):
    with fleet_up(tmp_path / "state", model, "--mixed", 1) as fleet:
        assert "a fleet is already running" in failure_of_up(tmp_path, "--model", model)
        assert fleet.run("down", "--dry-run").returncode == 0
        assert fleet.run("down").returncode == 1
        assert fleet.workers()["worker-0"]["state"] == "ready"
        os.kill(fleet.status()["nodes"][0]["pid"], signal.SIGKILL)  # `up` must not bring it back
        assert fleet.run("down", "--yes").returncode == 0
        assert fleet.process.wait(DEADLINE_S) == 0
        assert fleet.family.members() == []


@pytest.mark.full
def test_down_finds_what_outlived_both_its_agent_and_up(tmp_path, model):
    with fleet_up(tmp_path / "state", model, "--mixed", 1) as fleet:
        agent_pid = fleet.status()["nodes"][0]["pid"]
        fleet.process.send_signal(signal.SIGSTOP)
        os.kill(agent_pid, signal.SIGKILL)
        fleet.process.kill()
        fleet.process.wait()
        eventually(lambda: len(fleet.family.members()) == 2)
        unconfirmed = fleet.run("down")
        assert (unconfirmed.returncode, "Requests cut off: unknown" in unconfirmed.stdout) == (1, True)
        assert fleet.run("down", "--yes").returncode == 0
        assert fleet.family.members() == []
        assert "is not running" in fleet.run("down").stdout


@pytest.mark.full
def test_built_in_traffic_is_served_and_the_first_screen_printed(tmp_path, model):
    (model / "tokenizer_config.json").write_text("{}")  # no chat template, and a pool of only 320 tokens
    with fleet_up(tmp_path / "state", model, "--traffic", "agent", "--kv-device", "160KiB") as fleet:
        eventually(lambda: fleet.metric("stoker_requests_total", outcome="completed") >= 3)
        assert fleet.metric("stoker_cached_tokens_total") > 0
        assert fleet.metric("stoker_requests_total", outcome="failed") == 0
    result = stoker(
        "up",
        "--model",
        model,
        "--port",
        0,
        "--state-dir",
        tmp_path / "state",
        "--duration",
        0,
        env={"PYTHONIOENCODING": "latin-1"},
    )
    assert result.returncode == 0
    assert result.stdout.startswith("ready http://127.0.0.1:")
    assert "worker-1" in result.stdout


@pytest.mark.parametrize(
    "module", ["stoker_console.cli as cli; cli.build_app()", "stoker_console.ui.app", "stoker_gateway.server"]
)
def test_the_control_plane_really_loads_no_torch(module):
    script = f"import sys, {module}; sys.exit(any(name in sys.modules for name in ('torch', 'stoker_engine')))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
