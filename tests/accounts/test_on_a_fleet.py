"""Keys, isolation and bills on real workers, with a lead that runs none of them and two gateways."""

import csv
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import openai
import pytest
import tomli_w

from stoker_core.auth import bearer
from support.fleet import Family, Fleet, eventually, stoker
from support.keyboard import live_console
from support.own_fleet import API_KEY, free_url

pytestmark = pytest.mark.full

MODEL, ALIAS = "@acme/tiny", "tiny"
PRICE = {"input": 600, "cached_input": 100, "output": 3000}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_model):
    folder, subnet = tmp_path_factory.mktemp("tenants"), f"127.{7 + os.getpid() % 200}.9"
    (folder / "token").write_text("the-token-of-this-test")
    (folder / "keys").write_text(API_KEY)
    urls = [free_url(f"{subnet}.{host}") for host in range(1, 5)]
    workers = [{"id": role, "role": role, "device": "cpu", "kv_device": "4MiB"} for role in ("prefill", "decode")]
    settings = {
        "version": 1,
        "state_dir": ".",
        "gpu_hour_price": 2.0,
        "models": [{"name": MODEL, "source": str(tiny_model), "aliases": [ALIAS], "price": PRICE}],
        "nodes": [
            {"id": "lead", "url": urls[0], "gateway": {"url": urls[2], "api_keys_file": "keys"}},
            {"id": "other", "url": urls[1], "gateway": {"url": urls[3]}, "workers": workers},
        ],
    }
    (folder / "fleet.toml").write_text(tomli_w.dumps(settings))
    with Family() as family:
        fleet, by_lead = (Fleet(folder / "fleet.toml", family, url) for url in (urls[3], urls[2]))

        def start(node):
            return family.start("agent", "--fleet", fleet.file, "--node", node, stderr=subprocess.DEVNULL)

        fleet.start, fleet.by_lead, fleet.lead, _ = start, by_lead, start("lead"), start("other")
        fleet.wait_until_routed(2)
        by_lead.wait_until_routed(2)
        with fleet.client, by_lead.client:
            yield fleet


def create(fleet, *arguments):
    made = json.loads(fleet.run("keys", "create", *arguments, "--yes", "--json").stdout)
    eventually(lambda: status_of(fleet, made["secret"]) == status_of(fleet.by_lead, made["secret"]) == 200)
    eventually(lambda: status_of(fleet, "none") == 401)
    return made["id"], made["secret"]


def complete(gateway, secret, prompt, max_tokens=5, **options):
    client = gateway.client.with_options(api_key=secret)
    extra = {"ignore_eos": True}
    return client.completions.create(model=ALIAS, prompt=prompt, max_tokens=max_tokens, extra_body=extra, **options)


def status_of(gateway, secret, path="/v1/models"):
    with suppress(ConnectionError):
        try:
            with urllib.request.urlopen(urllib.request.Request(gateway.url + path, headers=bearer(secret))) as answer:
                return answer.status
        except urllib.error.URLError as error:
            return getattr(error, "code", None)


def billed(fleet, key_id):
    return fleet.ask_agent("lead", "/v1/read/usage", {"key": key_id})["total"]


def test_tenants_share_no_cache_and_each_is_billed_what_its_client_was_told(fleet):
    (ann, ann_secret), (_, colleague) = create(fleet, "Acme", "--name", "=cmd();@x"), create(fleet, "acme")
    rival, rival_secret = create(fleet, "rival")
    prompt, session = list(range(10, 80)), {"extra_headers": {"x-session-affinity": "same"}}
    turns = [(fleet, ann_secret), (fleet, rival_secret), (fleet.by_lead, API_KEY), (fleet.by_lead, colleague)]
    usages = [complete(gateway, secret, prompt, **session).usage for gateway, secret in turns]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 0, 64]
    again = complete(fleet.by_lead, ann_secret, prompt, n=3).usage
    assert (again.prompt_tokens, again.prompt_tokens_details.cached_tokens, again.completion_tokens) == (70, 64, 15)
    assert {status_of(fleet, rival_secret, f"/stoker/v1/{path}") for path in ("requests", "routes", "report")} == {401}

    eventually(lambda: [billed(fleet, key)["output_tokens"] for key in (ann, rival, "key-1")] == [20, 5, 5])
    eventually(lambda: fleet.ask_agent("lead", "/v1/read/usage", {})["fleet"]["gpu_hours"])
    report = json.loads(fleet.run("usage", "--json", "--key", ann).stdout)
    (row,) = report["usage"]
    assert (row["tenant"], row["model"], row["requests"], row["affinity_rate"]) == ("acme", MODEL, 2, 0.5)
    assert row["cost"] == pytest.approx((76 * 600 + 64 * 100 + 20 * 3000) / 1e6)
    assert (row["saved"], row["hit_rate"]) == (pytest.approx(64 * 500 / 1e6), 64 / 140)
    running = report["fleet"]
    assert running["cost_per_million_tokens"] == pytest.approx(2.0 * running["gpu_hours"] / running["tokens"] * 1e6)

    (cells,) = csv.DictReader(fleet.run("usage", "--csv", "--key", ann, "--by", "day,key,model").stdout.splitlines())
    assert (cells["key_name"], cells["model"], cells["cost"]) == ("'=cmd();'@x", f"'{MODEL}", "0.112")
    assert f"key {rival} of tenant rival created" in fleet.run("history", "--actions").stdout
    stored = [file.read_bytes() for file in (fleet.file.parent / "nodes").rglob("*") if file.is_file()]
    assert not any(ann_secret[-48:].encode() in content for content in stored)


def test_a_limit_is_each_gateway_s_own_and_is_not_taken_for_overload(fleet):
    key_id, secret = create(fleet, "small", "--rpm", 1)
    complete(fleet, secret, [1, 2, 3])
    with pytest.raises(openai.RateLimitError, match="1 requests a minute") as refusal:
        complete(fleet, secret, [1, 2, 3], stream=True)
    assert 1 <= int(refusal.value.response.headers["Retry-After"]) <= 60
    complete(fleet.by_lead, secret, [1, 2, 3])
    fleet.client.api_key = secret
    assert fleet.metric("stoker_requests_total", outcome="rejected") == 0
    eventually(lambda: (total := billed(fleet, key_id))["requests"] == 2 and total["limited_requests"] == 1)


def test_an_abandoned_stream_is_billed_what_the_gateway_counted(fleet):
    key_id, fleet.client.api_key = create(fleet, "impatient")
    before = fleet.metric("stoker_output_tokens_total")
    with complete(fleet, fleet.client.api_key, [1, 2, 3], max_tokens=None, stream=True) as stream:
        next(stream)
    eventually(lambda: not fleet.metric("stoker_requests_active"))
    made = fleet.metric("stoker_output_tokens_total") - before
    eventually(lambda: billed(fleet, key_id)["output_tokens"] == made > 0)


def test_keys_and_bills_survive_the_death_of_the_lead_and_of_a_gateway(fleet):
    (key_id, secret), (_, revoked) = create(fleet, "steady"), create(fleet, "gone")
    eventually(lambda: fleet.run("keys", "revoke", revoked, "--yes").returncode == 0)
    assert status_of(fleet, revoked) == status_of(fleet.by_lead, revoked) == 401
    fleet.lead.kill()
    fleet.lead.wait()
    complete(fleet, secret, [1, 2, 3])
    outbox = fleet.file.parent / "nodes" / "other" / "gateway-usage.json"

    def saved_tokens():
        saved = json.loads(outbox.read_bytes())
        uses = saved["waiting"] + (saved["sealed"]["uses"] if saved["sealed"] else [])
        return sum(use["output_tokens"] for use in uses if use["key"] == key_id)

    eventually(lambda: saved_tokens() == 5)
    pid = fleet.ask_agent("other", "/v1/status")["gateway"]["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: fleet.ask_agent("other", "/v1/status")["gateway"]["pid"] not in (None, pid))
    fleet.wait_until_routed(2)
    assert (status_of(fleet, revoked), status_of(fleet, "none")) == (401, 401)
    complete(fleet, secret, [1, 2, 3])
    failed = fleet.run("usage")
    assert failed.returncode == 1 and "cannot reach lead" in failed.stderr
    eventually(lambda: saved_tokens() == 10)
    fleet.lead = fleet.start("lead")
    eventually(lambda: saved_tokens() == 0)
    assert [billed(fleet, key_id)[name] for name in ("requests", "input_tokens", "output_tokens")] == [2, 6, 10]


async def test_the_console_makes_and_revokes_a_key_and_a_reader_cannot(fleet):
    async with live_console(fleet.file) as operator:
        await operator.burst(":keys\n", sees="Usage, last")
        await operator.burst("N", sees="A new API key")
        await operator.burst("by-hand\n", sees="The tenant is new")
        await operator.burst("y", sees="Copy it now")
        await operator.burst("c", sees="Copied the secret")
        secret = operator.app.clipboard
        eventually(lambda: status_of(fleet, secret) == 200)
        await operator.burst("\x1b", sees=f"►{secret.split('_')[1]}")
        await operator.burst("X", sees="get a 401")
        await operator.burst("y", sees="Revoked k")
        eventually(lambda: status_of(fleet, secret) == 401)
    folder = fleet.file.parent
    (folder / "reader").write_text(fleet.run("token").stdout)
    (folder / "reader.toml").write_text('token_file = "reader"\n' + fleet.file.read_text())
    assert "by-hand" in stoker("keys", "list", "--fleet", folder / "reader.toml").stdout
    refused = stoker("keys", "create", "sneaky", "--yes", "--fleet", folder / "reader.toml")
    assert (refused.returncode, refused.stdout) == (1, "") and "read-only" in refused.stderr
