import asyncio
import json
import re
import signal
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from aiohttp import web
from typer.testing import CliRunner

from stoker_console.cli import build_app
from support.fleet import DEADLINE_S, Family, eventually, fleet_up, simulated_fleet, stoker

BRIEFLY = ("--rate", 100, "--duration", 0.2, "--seed", 1)
FLEET_FILE = """
version = 1
targets = {{ttft_ms = 90000, inter_token_ms = 80000}}
models = [{{source = "first"}}]
nodes = [{{id = "a", url = "{agent_url}", gateway = {{url = "{url}"}}, workers = [{{id = "w"}}]}}]
"""


@pytest.fixture(autouse=True)
def nothing_from_outside(monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("STOKER_FLEET", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.fixture
def closed_url():
    with socket.socket() as held:  # bound, so that it is nobody else's, and not listening
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


async def bench(*arguments, env=None):
    return await asyncio.to_thread(stoker, "bench", *arguments, env=env)


async def bench_here(*arguments):
    """With no new process, and so with no signals."""
    with mock.patch("stoker_console.cli.bench.stop_on_signals", asyncio.Event):
        return await asyncio.to_thread(CliRunner().invoke, build_app("bench"), ["bench", *map(str, arguments)])


@pytest.fixture
def trace(tmp_path):
    lines = [
        {"timestamp": 1000 * index, "input_length": 512 * len(ids), "output_length": 16, "hash_ids": ids}
        for index, ids in enumerate([[1, 2], [1, 2, 3, 4], [1, 5, 6]])
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "trace"


def documented_fields(paragraphs):
    manual = (Path(__file__).parents[2] / "docs/bench.md").read_text()
    shapes = manual.partition("## JSON")[2].split("```")[1].split("\n\n")
    return set(re.findall(r'"(\w+)"', "".join(shapes[:paragraphs])))


def field_names(body):
    if isinstance(body, dict):
        return set(body).union(*(field_names(value) for name, value in body.items() if name != "errors"))
    return set().union(*map(field_names, body)) if isinstance(body, list) else set()


async def test_json_for_the_fleets_gateway_is_as_documented(server, tmp_path, closed_url):
    file = tmp_path / "fleet.toml"
    file.write_text(FLEET_FILE.format(url=server.url, agent_url=closed_url))
    env = {"STOKER_FLEET": str(file), "OPENAI_API_KEY": "meant-for-elsewhere"}
    result = await bench(*BRIEFLY, "--profile", "shift", "--ttft-ms", 70000, "--json", env=env)
    report, sent = json.loads(result.stdout), len(server.bodies) - 1
    assert (result.returncode, report["version"], report["model"], report["interrupted"]) == (0, 1, "first", False)
    assert report["targets"] == {"ttft_ms": 70000, "inter_token_ms": 80000}
    assert (report["total"]["good"], report["total"]["output_tokens"]) == (sent, 5 * sent)
    assert [phase["name"] for phase in report["phases"] if phase["requests"]] == ["summarize", "write"]
    assert sum(phase["requests"] for phase in report["phases"]) == sent
    assert not any("Authorization" in request.headers for request in server.requests)
    assert field_names(report) == documented_fields(paragraphs=2)


async def test_agents_name_their_sessions_unless_told_not_to(server):
    for flags, expected in (((), True), (("--no-affinity",), False)):
        server.requests.clear()
        report = json.loads((await bench_here(server.url, *BRIEFLY, *flags, "--json")).stdout)
        assert {"x-session-affinity" in request.headers for request in server.requests[2:]} == {expected}
        assert (report["affinity"], report["total"]["cached_share"]) == (expected, 0.25)


async def test_a_trace_is_fitted_to_the_server_and_its_json_is_as_documented(server, trace):
    server.models = web.json_response({"data": [{"id": "first", "max_model_len": 300}]})
    server.headers = lambda: {"x-stoker-prefill": "p", "x-stoker-decode": "ab"[len(server.bodies) == 2]}
    result = await bench_here(server.url, "--trace", trace, "--speed", 1000, "--json")
    report = json.loads(result.stdout)
    assert field_names(report) == documented_fields(paragraphs=4)
    assert {request.path for request in server.requests} == {"/v1/models", "/v1/completions"}
    sent = sorted(server.bodies[1:], key=lambda body: len(body["prompt"]))
    assert [(len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) for body in sent] == [
        (128, 2, True),
        (192, 2, True),
        (256, 2, True),
    ]
    assert sent[2]["prompt"][:128] == sent[0]["prompt"] != sent[1]["prompt"][:128]
    assert (report["trace"]["block_tokens"], report["input_scale"], report["profile"]) == (64, 0.125, None)
    assert report["total"]["ceiling_share"] == pytest.approx((128 + 64) / 576, abs=1e-6)
    assert report["load"]["prefill"]["workers"] == [{"id": "p", "requests": 3, "tokens": 225}]
    assert report["load"]["decode"]["requests_over_mean"] == pytest.approx(4 / 3)
    assert "300 tokens a request, from the server's max_model_len" in result.stderr


async def test_a_server_that_states_no_limit_is_not_sent_an_endless_request(server, trace):
    result = await bench_here(server.url, "--trace", trace, "--rate", 1000)
    assert "Limit: 4,096 tokens a request, from a guess" in result.stdout
    assert "25.0% (an unlimited cache: 33.3%)" in result.stdout
    assert max(body["max_tokens"] for body in server.bodies) == 16


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--trace", "bad"], "bad, line 2: Object missing required field `input_length`"),
        (["--trace", "missing"], "cannot read missing: No such file"),
        (["--trace", "."], "cannot read .: Is a directory"),
        (["--trace", "trace", "--speed", 1, "--rate", 1], "--speed or --rate, not both"),
        (["--trace", "trace", "--profile", "write"], "--trace or --profile, not both"),
        (["--trace", "trace", "--context", 3], "--context must be from"),
        (["--trace", "trace", "--speed", 1e-9], "over a day"),
        (["--requests", 5], "--requests needs --trace"),
    ],
)
async def test_a_bad_trace_or_flag_is_one_line_and_sends_nothing(flags, said, server, trace, monkeypatch):
    monkeypatch.chdir(trace.parent)
    Path("bad").write_text('\n{"timestamp": 1}\n')
    result = await bench_here(server.url, *flags)
    assert (result.exit_code, len(result.output.splitlines()), server.bodies) == (2, 1, [])
    assert said in result.output


@pytest.mark.full
def test_a_trace_fits_a_simulated_fleet_and_only_its_own_seed_finds_it_cached(tmp_path, trace):
    with simulated_fleet(tmp_path / "state", 1, slowdown=0.05) as fleet:

        def replay(*flags):
            return json.loads(fleet.run("bench", "--trace", trace, "--json", *flags).stdout)

        first = replay("--rate", 2, "--seed", 1)
        same, other = (replay("--requests", 1, "--input-scale", first["input_scale"], "--seed", n) for n in (1, 2))
    assert (first["trace"]["limit_tokens"], first["trace"]["block_tokens"]) == (32_768, 128)
    assert [worker["requests"] for worker in first["load"]["decode"]["workers"]] == [3]
    total = first["total"]
    assert total["ceiling_share"] - total["overlapping_share"] - 1e-5 <= total["cached_share"] <= total["ceiling_share"]
    assert (same["total"]["cached_share"], other["total"]["cached_share"]) == (240 / 256, 0)


async def test_the_table_and_the_servers_words_are_plain_text(server, tmp_path):
    (tmp_path / "key").write_text("# ours\nfrom-the-file\n")
    server.play("whole", 503, "no usage")
    flags = ("--api-key-file", tmp_path / "key", "--model", "second", "--no-ignore-eos")
    result = await bench(server.url, *BRIEFLY, *flags, env={"OPENAI_API_KEY": "other"})
    assert result.returncode == 0
    assert re.search(r"^  http_503 +1$", result.stdout, re.MULTILINE) and "within 2000 ms" in result.stdout
    assert "1 http_503: no room\n" in result.stderr and "without usage" in result.stderr
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer from-the-file"}
    assert all(body["model"] == "second" and "ignore_eos" not in body for body in server.bodies)


async def test_a_run_in_which_nothing_completes_has_failed(server):
    server.play("whole", 500)
    result = await bench(server.url, *BRIEFLY, "--json", env={"OPENAI_API_KEY": "from-the-variable"})
    assert (result.returncode, json.loads(result.stdout)["total"]["ttft_ms"]["p50"]) == (1, None)
    assert server.requests[0].headers["Authorization"] == "Bearer from-the-variable"


async def test_ctrl_c_prints_what_was_measured(server):
    server.play("whole", "hangs")
    with Family() as family:
        process = family.start("bench", server.url, "--duration", 3600, "--json", stdout=subprocess.PIPE)
        await asyncio.wait_for(server.hanging.wait(), DEADLINE_S)
        process.send_signal(signal.SIGINT)
        report = json.loads((await asyncio.to_thread(process.communicate, timeout=DEADLINE_S))[0])
    assert (process.returncode, report["interrupted"]) == (1, True)
    assert report["total"]["errors"] == {"interrupted": report["total"]["requests"]}
    assert report["total"]["elapsed_s"] < report["duration_s"]


async def test_an_unreachable_url_or_an_unknown_model_is_one_line(server, closed_url):
    server.play(404)
    unreachable, unknown = await asyncio.gather(bench(closed_url), bench(server.url, "--model", "nope"))
    assert unreachable.stderr == f"stoker: cannot list the models at {closed_url}/v1/models: Connection refused\n"
    assert unknown.stderr == f"stoker: a first request for nope at {server.url}/v1 failed; http_404: no room\n"
    assert [(result.returncode, result.stdout) for result in (unreachable, unknown)] == [(1, "")] * 2


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--rate", "nan", "--rate must be above 0"),
        ("--duration", "0", "--duration must be above 0"),
        ("--input-scale", "inf", "at most 1000"),
        ("--max-in-flight", "-1", "--max-in-flight must be"),
        ("--model", "", "--model must be"),
        ("--api-key-file", "missing", "cannot read missing"),
        ("--api-key-file", "two-words", "must hold an API key"),
    ],
)
def test_bad_input_is_one_line(flag, value, said, closed_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two-words").write_text("two words")
    result = CliRunner().invoke(build_app(), ["bench", closed_url, flag, value])
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert said in result.output


def test_against_a_real_fleet(tmp_path, tiny_model, trace):
    with fleet_up(tmp_path / "state", tiny_model, "--mixed", 1, "--kv-device", "16MiB") as fleet:
        result = fleet.run("bench", *BRIEFLY, "--rate", 20, "--duration", 0.5, "--output-scale", 0.2, "--json")
        assert result.returncode == 0, result.stderr
        total = json.loads(result.stdout)["total"]
        assert (total["errors"], total["without_usage"]) == ({}, 0)
        assert total["completed"] > 1 and total["cached_share"] is not None
        sent = total["completed"] + 1  # the first request, of 4 tokens, is not measured
        eventually(lambda: fleet.metric("stoker_requests_total", outcome="completed") == sent)
        assert fleet.metric("stoker_output_tokens_total") == total["output_tokens"] + 4
        report = json.loads(fleet.run("bench", "--trace", trace, "--rate", 20, "--json").stdout)
        assert report["total"]["completed"] == 3 and "guess" not in report["trace"]["limit_source"]
        assert report["total"]["cached_share"] <= report["total"]["ceiling_share"]
