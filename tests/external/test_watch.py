"""`stoker watch`, as a user runs it, on stand-in servers."""

import json
import random
import re
import socket

import openai
import pytest

from stoker_console.cli.lead import ask
from stoker_console.local.watching import MAX_SERVERS, server_urls, worker_ids
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import KeyTerms
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.queue import QueueChange, QueueVerb
from support.fleet import Family, eventually, stoker
from support.stand_ins import Sglang, Vllm
from support.watching import id_of, watching

pytestmark = pytest.mark.timeout(240)


@pytest.fixture
def closed_address():
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_one_server_may_be_written_in_many_ways():
    typed = ["localhost:80/", "HTTP://127.0.0.1/v1/", "gpu:8000/v1,http://GPU:8000/metrics", "https://gpu:8000"]
    assert server_urls(typed) == ["http://127.0.0.1", "http://gpu:8000", "https://gpu:8000"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["ftp://gpu"], "not of the form"),
        (["gpu:99999"], "not of the form"),
        (["http://ana:hunter2@gpu"], "--api-key-file"),
        (["gpu\x1b[31m"], "control characters"),
        ([","], "not 0"),
        ([f"gpu-{n}" for n in range(MAX_SERVERS + 1)], f"1 to {MAX_SERVERS} URLs"),
    ],
)
def test_bad_urls_are_refused_with_their_cause(typed, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        server_urls(typed)
    assert "hunter2" not in str(raised.value)


def test_any_urls_get_ids_that_are_valid_and_distinct():
    chance = random.Random(11)
    hosts, paths = ["a", "a-80", "[::1]", "模型", "_", "x" * 200, "y" + "x" * 200], ["", "/a", "/-a", "/" + "p" * 99]
    for _ in range(200):
        typed = [chance.choice(["", "https://"]) + f"{chance.choice(hosts)}:80{chance.choice(paths)}" for _ in range(9)]
        ids = worker_ids(server_urls(typed))
        assert len(set(ids)) == len(ids)
        assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", each) for each in ids)


def test_with_no_usable_server_it_says_why_and_writes_nothing(tmp_path, closed_address):
    with Vllm(api_key="a-secret-key") as locked:
        done = stoker("watch", closed_address, locked.url, "--state-dir", tmp_path / "state")
    assert done.returncode == 1
    assert re.fullmatch(r"stoker: nothing to watch: .*connection refused; .*needs an API key.*\n", done.stderr)
    assert not (tmp_path / "state").exists()


@pytest.mark.full
def test_once_prints_each_server_and_leaves_the_folder_of_up_alone(tmp_path, closed_address):
    (tmp_path / "key").write_text("a-secret-key\n")
    ups = tmp_path / "stoker" / "fleet.toml"
    ups.parent.mkdir()
    ups.write_text(written := "# Written by `stoker up`, which replaces it at each start.\n")
    with Vllm(api_key="a-secret-key") as vllm, Sglang(role="prefill") as sglang, Family() as family:
        arguments = ["watch", vllm.url + "/v1", sglang.url, closed_address, "--api-key-file", tmp_path / "key"]
        done = stoker(*arguments, env=family.env | {"XDG_STATE_HOME": str(tmp_path)})
        refused = stoker(*arguments, "--state-dir", ups.parent)
        assert (done.returncode, family.members(), vllm.legs, sglang.legs) == (0, [], [], [])
    assert re.search(rf"{id_of(vllm)} .* vllm .* ready +0 +0 +0 ", done.stdout)
    assert re.search(rf"{id_of(sglang)} .* sglang .* prefill .* ready", done.stdout)
    assert re.search(r"down +cannot reach", done.stdout)
    assert "was not written by `stoker watch`" in refused.stderr
    assert ups.read_text() == written


@pytest.mark.full
def test_a_refused_key_asks_for_no_restart_and_stops_no_upgrade(tmp_path):
    with Vllm() as first, Vllm(api_key="a-secret-key") as locked, watching(tmp_path, first.url, locked.url) as fleet:
        (incident,) = eventually(lambda: fleet.status()["incidents"], "an incident")
        assert "--api-key-file" in incident["remedy"]["text"]
        upgrade = fleet.run("upgrade", "--yes")
        assert upgrade.returncode == 0 and "Warning" not in upgrade.stdout, upgrade.stderr


@pytest.mark.full
def test_a_late_server_joins_its_model_and_the_history_outlasts_the_run(tmp_path):
    with Vllm(served_name="chat") as first, Vllm(served_name="code") as late:
        late.stop()
        with watching(tmp_path, first.url, late.url) as fleet:
            (incident,) = eventually(lambda: fleet.status()["incidents"], "an incident")
            assert (incident["kind"], incident["subject"]) == ("server_down", id_of(late))
            assert "restart it where it runs" in incident["remedy"]["text"]
            for change in (f"cordon {id_of(first)}", "autopilot act", "queue pause", "keys create ana"):
                assert "only watches" in fleet.run(*change.split(), "--yes").stderr
            for call in (  # the agent refuses too, whatever the client
                lambda client: client.queue.change(QueueChange(QueueVerb.PAUSE)),
                lambda client: client.accounts.create_key(KeyTerms("ana")),
            ):
                with pytest.raises(StokerError, match="only watches"):
                    ask(load_fleet(fleet.file), call)

        with watching(tmp_path, first.url, late.url, "--port", 0) as fleet:
            entries = json.loads(fleet.run("history", "--json").stdout)["entries"]
            assert any(f"{id_of(late)} is down" in entry["text"] for entry in entries)
            assert not any("url changed" in entry["text"] for entry in entries)
            late.start()

            def answer():
                try:
                    return fleet.client.completions.create(model="code", prompt="hello", max_tokens=3)
                except openai.APIError:
                    return None

            assert eventually(answer, "the late server's model").usage.completion_tokens == 3
            assert fleet.workers()[id_of(late)]["model"] == "code"
        assert (first.legs, first.departures, late.departures) == ([], [], [])
