"""`stoker doctor`, and the read-only token, against running agents."""

import json
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from stoker_core.auth import bearer
from stoker_fleet.fleet_file.files import load_fleet, read_token
from support.fleet import simulated_fleet, stoker

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with simulated_fleet(tmp_path_factory.mktemp("doctor"), 2, slowdown=0.05) as fleet:
        yield fleet


def verdicts(result):
    return {each["check"]: each["verdict"] for each in json.loads(result.stdout)["checks"]}


def with_token(fleet, folder, token):
    """The same fleet, as someone with another token file has it."""
    (folder / "fleet.toml").write_text(fleet.file.read_text())
    (folder / Path(load_fleet(fleet.file).token_file).name).write_text(token)
    return folder / "fleet.toml"


def test_a_healthy_fleet_passes(fleet):
    result = fleet.run("doctor", "--json")
    assert result.returncode == 0
    assert {verdicts(result)[check] for check in ("ports", "agents", "clocks", "versions", "link")} == {"ok"}


def test_a_wrong_token_is_named(fleet, tmp_path):
    result = stoker("doctor", "--quick", "--fleet", with_token(fleet, tmp_path, "x" * 32))
    assert result.returncode == 1 and "Fix: copy one token file" in result.stdout


def test_a_port_that_something_else_holds(tmp_path):
    (tmp_path / "token").write_text("x" * 32)
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        (tmp_path / "fleet.toml").write_text(
            f'version = 1\nstate_dir = "."\n[[models]]\nsource = "m"\n[[nodes]]\nid = "a"\nurl = "http://127.0.0.1:{port}"'
        )
        result = stoker("doctor", "--quick", "--json", "--fleet", tmp_path / "fleet.toml")
    assert result.returncode == 1 and (verdicts(result)["ports"], verdicts(result)["agents"]) == ("failed", "warning")


def test_a_readonly_token_reads_all_and_changes_nothing(fleet, tmp_path):
    token = fleet.run("token").stdout.strip()
    assert read_token(load_fleet(fleet.file)) not in token
    file = with_token(fleet, tmp_path, token)
    for command in ("status", "incidents", "logs", "history", "requests", "routes", "operations", "cache", "models"):
        result = stoker(command, "--json", "--fleet", file)
        assert result.returncode == 0, (command, result.stderr)
    for command in (("cordon", "worker-0"), ("role", "worker-0", "mixed"), ("autopilot", "off"), ("down",)):
        result = stoker(*command, "--yes", "--fleet", file)
        assert result.returncode == 1 and "read-only" in result.stderr, (command, result.stderr)
    url = load_fleet(file).nodes[0].url
    for path in ("/v1/stop", "/v1/orders", "/v1/cache", "/v1/lead/operations", "/v1/models/remove", "/v1/read/none"):
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            urllib.request.urlopen(urllib.request.Request(url + path, b"null", bearer(token)))
        refusal.value.close()
    assert "read-only token" in stoker("agent", "--fleet", file).stderr
    assert {worker["state"] for worker in fleet.workers().values()} == {"ready"}
