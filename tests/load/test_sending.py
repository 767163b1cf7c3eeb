import asyncio
import random
import time

import pytest
from aiohttp import web

from stoker_console.load.bench import Server, run_bench
from stoker_console.load.closed_loop import Client
from stoker_console.load.endpoint import Dialect, base_url, open_endpoint
from stoker_console.load.profiles import Profile
from stoker_console.load.schedule import Arrival, Message, Phase, Request, Schedule
from stoker_console.load.summary import Goals, summarize_run
from stoker_core.errors import StokerError

REQUEST = Request((Message("user", "Hi"),), 5, "session-1")
ANY_SPEED = Goals(1e9, 1e9)


def at_once(count):
    return Schedule([Arrival(0, REQUEST)] * count, (Phase("burst", 0, 0.001),))


async def ask(server, dialect=None, arrived_s=None, **options):
    async with open_endpoint(server.url, **options) as endpoint:
        return (await endpoint.ask(REQUEST, dialect or Dialect("m"), arrived_s))[0]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("whole", 5),
        ("no usage", 2),
        ("no done", 5),
        ("no finish", 1),
        ("no output", "bad_response"),
        ("ends early", "cut_short"),
        ("dropped", "cut_short"),
        ("error", "error_event"),
        ("named error", "error_event"),
        ("aborted", "error_event"),
        ("not json", "bad_response"),
        ("wrong shape", "bad_response"),
        (200, "bad_response"),
        (429, "http_429"),
    ],
)
async def test_each_answer_gives_its_tokens_or_its_kind_of_error(server, step, expected):
    server.play(step)
    reply = await ask(server)
    assert (reply.failure.kind if reply.failure else reply.output_tokens) == expected


async def test_a_stream_that_hangs_times_out(server):
    server.play("hangs")
    assert (await ask(server, timeout_s=0.05)).failure.kind == "timeout"


async def test_what_is_sent(server):
    await ask(server, api_key="secret")
    await ask(server, Dialect("m", chat=False, ignore_eos=False))
    common = {"model": "m", "max_tokens": 5, "stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies == [
        common | {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True},
        common | {"prompt": "user: Hi\nassistant:"},
    ]
    assert [(r.path, r.headers.get("Authorization"), r.headers["x-session-affinity"]) for r in server.requests] == [
        ("/v1/chat/completions", "Bearer secret", "session-1"),
        ("/v1/completions", None, "session-1"),
    ]


async def test_the_key_follows_no_redirect_and_is_not_repeated(server):
    server.models = web.Response(status=307, headers={"Location": "/elsewhere"})
    server.play(web.Response(status=307, headers={"Location": "/elsewhere"}), web.Response(status=401, text="secret?"))
    with pytest.raises(StokerError, match="a redirect to /elsewhere, which is not followed"):
        await run_bench(Server(server.url, api_key="secret"), at_once(1))
    assert (await ask(server, api_key="secret")).failure.kind == "http_307"
    assert (await ask(server, api_key="secret")).failure.message == "[key]?"
    assert "/elsewhere" not in [request.path for request in server.requests]


async def test_a_request_that_is_sent_late_is_timed_from_when_it_was_due(server):
    assert (await ask(server, arrived_s=time.monotonic() - 1000)).first_token_s >= 1000
    overdue = Schedule([Arrival(-1000, REQUEST)], (Phase("late", 0, 1),))
    (outcome,) = (await run_bench(Server(server.url), overdue)).outcomes
    assert outcome.reply.first_token_s >= outcome.send_lag_s >= 1000


async def test_a_run_accounts_for_every_arrival(server):
    server.play(429, "whole", "whole", "no usage", 503, 503, "error", "dropped")  # a busy server is still measured
    total, _ = summarize_run(await run_bench(Server(server.url), at_once(7)), ANY_SPEED)
    assert (total.requests, total.completed, total.good, total.without_usage) == (7, 3, 3, 1)
    assert total.errors == {"http_503": 2, "error_event": 1, "cut_short": 1}
    assert (total.prompt_tokens, total.output_tokens, total.cached_share) == (200, 12, 0.25)


async def test_arrivals_wait_for_no_answer_and_those_over_the_bound_are_counted(server):
    server.play("whole", "hangs")
    stop = asyncio.Event()

    def stop_once_all_have_arrived(run):
        if len(run.outcomes) == 10 and len(server.bodies) == 1 + 3:
            stop.set()

    run = await run_bench(Server(server.url, max_in_flight=3), at_once(10), stop, stop_once_all_have_arrived)
    assert summarize_run(run, ANY_SPEED)[0].errors == {"over_limit": 7, "interrupted": 3}


async def test_a_server_that_never_answers_can_be_given_up_on(server):
    server.play("hangs")
    with pytest.raises(StokerError, match="stopped before anything was measured"):
        await run_bench(Server(server.url), at_once(1), stop=server.hanging)


@pytest.mark.parametrize(("body", "said"), [('{"data": []}', "lists no model"), ("<html>", "not OpenAI's list")])
async def test_a_useless_list_of_models_is_explained(server, body, said):
    server.models = web.Response(text=body)
    with pytest.raises(StokerError, match=said):
        await run_bench(Server(server.url), at_once(1))


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/completions"])
def test_a_url_may_be_given_in_its_usual_forms(path):
    assert base_url(f"https://[::1]:8{path}") == "https://[::1]:8/v1"


@pytest.mark.parametrize(
    "url", ["", "host:80", "ftp://host", "http://", "http://a:b@host", "http://host:x", "http://[", "http://a..b"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(ValueError, match="it must"):
        base_url(url)


def small_context_without_a_template(limit_characters):
    def script(body):
        if "prompt" in body and len(body["prompt"]) <= limit_characters:
            return "whole"
        code = "context_length_exceeded" if "prompt" in body else None
        return web.json_response({"error": {"message": "No.", "code": code}}, status=400)

    return script


@pytest.mark.parametrize("phase", [Profile.AGENT, Profile.SUMMARIZE, Profile.WRITE])
async def test_built_in_traffic_adapts_to_the_fleet_or_says_that_it_cannot(server, phase):
    async with open_endpoint(server.url) as endpoint:
        client = Client(endpoint, "m", random.Random(0), think_s=(0, 0))
        server.script = small_context_without_a_template(500)
        for _ in range(10):
            await client.converse(phase)
        served = [body for body in server.bodies if server.script(body) == "whole"]
        assert served and all(("ignore_eos" in body) == (phase is not Profile.AGENT) for body in served)
        server.script = small_context_without_a_template(10_000)
        await client.converse(phase)
        assert any("assistant: é é é " in body.get("prompt", "") for body in server.bodies) == (phase is Profile.AGENT)

        server.script = small_context_without_a_template(0)
        with pytest.raises(StokerError, match=r"cannot run on this fleet\. No\."):
            for _ in range(10):
                await client.converse(phase)
