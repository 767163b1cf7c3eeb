"""The queue through a real gateway and lead, as clients and operators meet it."""

import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import tomli_w

from stoker_core.auth import bearer, readonly_token
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import DEADLINE_S, Family, Fleet, eventually
from support.own_fleet import free_url
from support.webhook_receiver import receiver

ANA, BO, TOKEN = "the-key-of-ana-in-this-test", "the-key-of-bo-in-this-test", "the-token-of-this-test"
ALIAS = "@cf/test/model"
ITEM = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its workers are simulated."""
    folder = tmp_path_factory.mktemp("queue")
    for name, secret in (("token", TOKEN), ("keys", f"{ANA}\n{BO}"), ("signing", "whsec_" + "A" * 32)):
        (folder / name).write_text(secret)
    gateway = {"url": free_url("127.6.1.1"), "api_keys_file": "keys"}
    workers = [{"id": role, "role": role} for role in ("prefill", "decode")]
    with receiver((503, {})) as hook, Family() as family:
        settings = {
            "version": 1,
            "state_dir": ".",
            "simulation": {"slowdown": 0.1},
            "queue": {"webhook_url": hook.url, "webhook_key_file": "signing"},
            "models": [{"name": "model", "source": "v1", "aliases": [ALIAS]}],
            "nodes": [{"id": "node-0", "url": free_url("127.6.1.2"), "gateway": gateway, "workers": workers}],
        }
        (folder / "fleet.toml").write_text(tomli_w.dumps(settings))
        agent = family.start("agent", "--fleet", folder / "fleet.toml", stderr=subprocess.DEVNULL)
        fleet = Fleet(folder / "fleet.toml", family, gateway["url"], api_key=ANA)
        fleet.hook = hook
        fleet.wait_until_routed(2)
        with fleet.client:
            yield fleet
        agent.send_signal(signal.SIGINT)
        assert agent.wait(DEADLINE_S) == 0


def post(url, body, secret):
    request = urllib.request.Request(url, json.dumps(body).encode(), bearer(secret))
    try:
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def ask(fleet, body, key=ANA, queued=True):
    return post(f"{fleet.url}/client/v4/accounts/acme/ai/run/{ALIAS}?queueRequest={queued}", body, key)


def submit(fleet, items):
    status, envelope = ask(fleet, {"requests": items})
    assert (status, envelope["result"]["status"], envelope["result"]["model"]) == (200, "queued", ALIAS)
    return envelope["result"]["request_id"]


def results(fleet, request_id):
    def ended():
        result = ask(fleet, {"request_id": request_id}, queued=False)[1]["result"]
        return "responses" in result and result

    return eventually(ended, "the batch's end")


def events(fleet, request_id):
    def both():
        kinds = [e["type"].rpartition(".")[2] for e in fleet.hook.taken if e["payload"]["requestId"] == request_id]
        return len(kinds) == 2 and kinds

    return eventually(both, "two events")


def test_a_batch_is_answered_billed_and_announced_and_its_bad_items_fail_alone(fleet):
    bad = [5, {"prompt": 5}, ITEM | {"max_tokens": 10**8}, ITEM | {"stream": True}]
    padded = ITEM | {"user": "x" * 2**21, "external_reference": "large"}  # over what an agent's other routes take
    request_id = submit(fleet, [*bad, *[ITEM] * 20, padded])
    result = results(fleet, request_id)
    responses = result["responses"]
    assert "status" not in result and [each["id"] for each in responses] == list(range(25))
    assert [each["success"] for each in responses] == [False] * 4 + [True] * 21
    assert "max_tokens" in responses[2]["error"]["message"] and responses[-1]["external_reference"] == "large"

    def bill():
        total = fleet.ask_agent("node-0", "/v1/read/usage", {})["total"]
        return total["queued_requests"] >= 21 and (total["requests"], total["input_tokens"], total["output_tokens"])

    assert eventually(bill) == (21, result["usage"]["prompt_tokens"], 84)
    assert events(fleet, request_id) == ["queued", "succeeded"]
    refused, retried = fleet.hook.received[:2]
    assert refused.headers["webhook-id"] == retried.headers["webhook-id"]
    assert fleet.metric("stoker_time_to_first_token_seconds_count") == 0
    assert fleet.metric("stoker_queue_attempts_total", ending="succeeded") == 21
    assert responses[4]["result"]["response"] == ask(fleet, ITEM, queued=False)[1]["result"]["response"]
    fleet.wait_until_nothing_is_held()


def test_pause_cancel_and_the_wall_between_tenants(fleet):
    assert "Done." in fleet.run("queue", "pause", "--yes").stdout
    first, second, third = (submit(fleet, [ITEM] * 3) for _ in range(3))
    unknown = ask(fleet, {"request_id": "none"}, BO)
    assert unknown[0] == 404
    assert ask(fleet, {"request_id": first}, BO) == ask(fleet, {"request_id": first, "cancel": True}, BO) == unknown
    eventually(lambda: fleet.metric("stoker_queue_waiting_items") == 9)
    assert json.loads(fleet.run("queue", "--json").stdout)["lanes"][0]["oldest_batch"] == first

    assert ask(fleet, {"request_id": first, "cancel": True})[1]["result"]["status"] == "cancelled"
    assert {each["error"]["code"] for each in results(fleet, first)["responses"]} == {3008}
    assert events(fleet, first) == ["queued", "failed"]
    assert fleet.run("queue", "cancel", second, "--yes").returncode == 0

    change = load_fleet(fleet.file).nodes[0].url + "/v1/queue/change"
    assert post(change, {"verb": "resume"}, readonly_token(TOKEN))[0] == 403
    assert ask(fleet, {"request_id": third})[1]["result"]["status"] == "queued"
    assert post(change, {"verb": "resume", "actor": "a test"}, TOKEN)[0] == 200
    assert all(each["success"] for each in results(fleet, third)["responses"])
    audited = [e["text"] for e in fleet.ask_agent("node-0", "/v1/status")["events"] if e.get("actor")]
    assert [text.partition(" by ")[0] for text in audited] == ["paused", f"batch {second} cancelled", "resumed"]


@pytest.mark.full
def test_items_survive_sigkill_of_the_gateway_the_lead_and_the_workers(tiny_model):
    script = Path(__file__).parents[2] / "benchmarks" / "queue_faults.py"
    options = ["--items", "1000", "--rounds", "2", "--throttle", "3", "--model", tiny_model]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok   billed once" in result.stdout
