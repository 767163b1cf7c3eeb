"""Real workers behind TLS: one spans two nodes, and hands its KV to another over the built-in transport."""

import json
import os
import signal
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import openai
import pytest

from stoker_core.auth import bearer
from stoker_fleet.config import host_and_port
from support.fleet import DEADLINE_S, Family, eventually, stoker
from support.secure_fleet import TOKEN, write_fleet

pytestmark = pytest.mark.full

PROMPT = "a prompt that belongs in no log " * 4


def test_a_fleet_with_tls_serves_keeps_pages_out_and_logs_no_secret(tmp_path, tiny_model):
    small = {"device": "cpu", "kv_device": "4MiB"}
    prefill = {"id": "p", "role": "prefill", "pp": 2, "spans": ["node-1"], **small}
    workers = [[prefill], [{"id": "d", "role": "decode", **small}]]
    config = write_fleet(tmp_path, f"127.{7 + os.getpid() % 200}.23.1", workers, source=tiny_model, transport="tcp")
    url, trust = config.nodes[0].gateway.url, ssl.create_default_context(cafile=config.tls.ca_file)

    def run(*arguments):
        result = stoker(*arguments, "--json", "--fleet", tmp_path / "fleet.toml")
        assert result.returncode == 0, result.stderr + result.stdout
        return json.loads(result.stdout)

    def fetch(path, body=None, **headers):
        request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, context=trust, timeout=DEADLINE_S) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def routed():
        with suppress(OSError):
            return fetch("/health")[1]["workers"] == 2 and fetch("/v1/models")[0] == 200

    with Family() as family, (tmp_path / "agents.log").open("w") as log:
        arguments = ("agent", "--fleet", tmp_path / "fleet.toml", "--node")
        agents = [family.start(*arguments, node.id, stderr=log, stdout=subprocess.DEVNULL) for node in config.nodes]
        eventually(routed, "both workers at the gateway")
        http_client = openai.DefaultHttpxClient(verify=trust)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http_client) as client:
            options = {"max_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}
            answer = client.completions.with_raw_response.create(model="model", prompt=PROMPT, **options)
        assert (answer.headers["x-stoker-prefill"], answer.headers["x-stoker-decode"]) == ("p", "d")
        eventually(lambda: any(each["kv"] and each["kv"]["received_bytes"] for each in run("status")["workers"]))
        assert run("prompt", PROMPT, "--max-tokens", 2)["finish_reason"]
        run("bench", "--profile", "write", "--rate", 20, "--duration", 0.3, "--output-scale", 0.02)

        body = {"model": "model", "prompt": PROMPT, "max_tokens": 1}
        for origin in ("https://page.example", "http://localhost:3000", "null"):
            assert fetch("/v1/completions", body, Origin=origin, **{"Content-Type": "text/plain"})[0] == 403
        assert fetch("/v1/completions", body, Origin="http://page.example", Host="page.example")[0] == 403
        assert fetch("/v1/completions", body, Origin="vscode-file://vscode-app", Host="proxy.example")[0] == 200
        assert fetch("/v1/models", Host="proxy.example")[0] == 200
        key = run("keys", "create", "acme", "--yes")["secret"]
        from_a_page = {"Origin": "https://page.example", "Host": "page.example", **bearer(key)}
        eventually(lambda: fetch("/v1/completions", body, **from_a_page)[0] == 200)
        assert fetch("/v1/completions", body | {"max_tokens": -1}, **bearer(key))[0] == 400

        for broken in (f"Authorization: Bearer {key}\0", f"Content-Length: 0\r\n\r\n{PROMPT}"):
            host, port = host_and_port(url)
            with trust.wrap_socket(socket.create_connection((host, port), DEADLINE_S), server_hostname=host) as raw:
                raw.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: gateway\r\n{broken}\r\n\r\n".encode())
                assert raw.recv(4096).startswith(b"HTTP/1.")

        assert not any(TOKEN in " ".join(process.cmdline()) for process in family.members())
        for agent in agents:
            agent.send_signal(signal.SIGINT)
        assert [agent.wait(DEADLINE_S) for agent in agents] == [0, 0]
    kept = [file for file in (tmp_path / "agents.log", *(tmp_path / "nodes").rglob("*")) if file.is_file()]
    assert {"gateway.log", "p.log", "p.rank-1.log", "d.log"} <= {file.name for file in kept}
    for file in kept:
        assert not [secret for secret in (TOKEN, key, PROMPT[:24]) if secret.encode() in file.read_bytes()], file
