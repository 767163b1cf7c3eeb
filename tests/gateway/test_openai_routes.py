import asyncio
import io
import itertools
import json
import logging
import math
from dataclasses import replace

import aiohttp
import openai
import pytest
from aiohttp import web
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from stoker_gateway.backend import CallPiece, RequestError, TokenLogprob
from stoker_gateway.openai_api import events
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.openai_api.routes import MAX_BODY_BYTES, add_openai_routes
from support.scripted_backend import HANG, MODEL, ScriptedBackend, delta

pytestmark = pytest.mark.timeout(60)

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}]}
COMPLETION = {"model": MODEL, "prompt": "hi"}
USAGE = {
    "prompt_tokens": 20,
    "completion_tokens": 4,
    "total_tokens": 24,
    "prompt_tokens_details": {"cached_tokens": 16},
}
SPLIT_CHARACTER = [
    delta("é", 1, logprobs=[TokenLogprob("é".encode(), -0.5, (("é".encode(), -0.5), (b"x", -math.inf)))]),
    delta("", 2, logprobs=[TokenLogprob(b"\xe4\xb8", -3.0, ((b"\xe4", -1.0), (b"\xe5", -2.0)))]),
    delta("中!", 4, "length", [TokenLogprob(b"\xad", -0.1, ()), TokenLogprob(b"!", -0.2, ())]),
]


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
async def port(backend):
    app = web.Application(middlewares=[openai_errors], client_max_size=MAX_BODY_BYTES)
    add_openai_routes(app, backend)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1]
    await runner.cleanup()


@pytest.fixture
async def client(port):
    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
async def http(port):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        yield session


async def read_events(response):
    *payloads, done, end = (await response.text()).split("\n\n")
    assert (response.content_type, done, end) == ("text/event-stream", "data: [DONE]", "")
    return [json.loads(payload.removeprefix("data: ")) for payload in payloads]


async def post_without_reading(port, body):
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.transport.pause_reading()
    data = json.dumps(body).encode()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
    return writer


async def test_chat(client):
    answer = await client.chat.completions.create(**CHAT)
    ChatCompletion.model_validate(answer.to_dict(), strict=True)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("Hello 中", "stop", None)
    assert (answer.model, answer.usage.to_dict()) == (MODEL, USAGE)


async def test_completion(client):
    answer = await client.completions.create(**COMPLETION)
    Completion.model_validate(answer.to_dict(), strict=True)
    assert (answer.choices[0].text, answer.usage.to_dict()) == ("Hello 中", USAGE)


async def test_a_chat_stream_adds_up_to_the_plain_answer_with_the_same_usage(client, backend):
    backend.script = SPLIT_CHARACTER
    options = CHAT | {"logprobs": True, "top_logprobs": 2}
    plain = await client.chat.completions.create(**options)
    stream = await client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == plain.choices[0].message.content == "é中!"
    assert [entry for choice in choices for entry in choice.logprobs.content] == plain.choices[0].logprobs.content
    assert [choice.delta.role for choice in choices] == ["assistant", None, None]
    assert [choice.finish_reason for choice in choices] == [None, None, "length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.to_dict(), plain.usage.to_dict()) == ([], USAGE, USAGE)


async def test_the_official_stream_helper_rebuilds_the_message(client):
    async with client.chat.completions.stream(**CHAT) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    assert (message.role, message.content) == ("assistant", "Hello 中")


async def test_reasoning_and_calls_are_the_same_streamed_and_whole(client, backend):
    backend.script = [
        replace(delta(""), reasoning="Hm."),
        replace(delta(""), calls=(CallPiece(0, "", "a", "f"),)),
        replace(delta(""), calls=(CallPiece(0, '{"x": 1}'), CallPiece(1, "{", "b", "g"))),
        replace(delta("", 4, "tool_calls"), calls=(CallPiece(1, "}"),)),
    ]
    whole = ChatCompletion.model_validate((await client.chat.completions.create(**CHAT)).to_dict(), strict=True)
    async with client.chat.completions.stream(**CHAT) as stream:
        streamed = await stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [("a", "f", '{"x": 1}'), ("b", "g", "{}")]
        assert (choice.message.content, choice.message.reasoning_content) == (None, "Hm.")
        assert choice.finish_reason == "tool_calls"


async def test_several_choices_have_their_own_seeds_and_pay_for_the_prompt_once(client, backend):
    whole = await client.chat.completions.create(**CHAT, n=3, seed=7)
    async with client.chat.completions.stream(**CHAT, n=3, seed=7, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    for answer in (whole, streamed):
        assert [(choice.index, choice.message.content) for choice in answer.choices] == list(
            enumerate(["Hello 中"] * 3)
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (20, 12)
    seeds = [request.sampling.seed for request in backend.requests]
    assert (seeds[0], len(set(seeds)), seeds[:3]) == (7, 3, seeds[3:])
    assert len({request.id for request in backend.requests}) == 6


async def test_one_choice_that_fails_ends_the_others(client, backend):
    backend.script = [delta("a"), HANG]
    play = backend.generate

    def refuse_the_second(request):
        if request.choice:
            raise RequestError(429, "Full.")
        return play(request)

    backend.generate = refuse_the_second
    with pytest.raises(openai.RateLimitError):
        await client.chat.completions.create(**CHAT, n=2)
    assert backend.closed.is_set()


async def test_a_stream_skips_empty_deltas_and_carries_usage_only_when_asked(http):
    body = COMPLETION | {"stream": True}
    chunks = await read_events(await http.post("/v1/completions", json=body))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["Hel", "lo 中", ""]
    assert not any("usage" in chunk for chunk in chunks)
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await read_events(await http.post("/v1/completions", json=body))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 3, 4, 4]
    assert chunks[-1]["usage"] == USAGE


async def test_chat_logprobs_carry_true_bytes(client, backend):
    backend.script = SPLIT_CHARACTER
    answer = await client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    entries = ChatCompletion.model_validate(answer.to_dict(), strict=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "é中!"
    assert [(other.token, other.logprob) for other in entries[0].top_logprobs] == [("é", -0.5), ("x", -9999)]


async def test_completion_logprobs_have_offsets_that_run_on_across_chunks(client, backend):
    backend.script = SPLIT_CHARACTER
    answer = await client.completions.create(**COMPLETION, logprobs=2)
    logprobs = Completion.model_validate(answer.to_dict(), strict=True).choices[0].logprobs
    assert logprobs.tokens == ["é", r"bytes:\xe4\xb8", r"bytes:\xad", "!"]
    assert logprobs.token_logprobs == [-0.5, -3.0, -0.1, -0.2]
    assert logprobs.top_logprobs[1] == {r"bytes:\xe4": -1.0, r"bytes:\xe5": -2.0, r"bytes:\xe4\xb8": -3.0}
    assert logprobs.text_offset == [0, 1, 1, 2]
    stream = await client.completions.create(**COMPLETION, logprobs=2, stream=True)
    assert [chunk.choices[0].logprobs.text_offset async for chunk in stream] == [[0], [1], [1, 2]]


async def test_models(client, http):
    assert [Model.model_validate(model.to_dict()).id async for model in client.models.list()] == [MODEL, "other"]
    assert (await client.models.retrieve(MODEL)).id == MODEL
    assert (await (await http.get(f"/v1/models/{MODEL}")).json())["id"] == MODEL
    with pytest.raises(openai.NotFoundError) as raised:
        await client.models.retrieve("acme/none")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("stream", [False, True])
async def test_headers_name_the_request_and_its_workers(http, backend, stream):
    shown_ids = []
    for client_id in ("mine", "mine", "x" * 500, "é"):
        response = await http.post(
            "/v1/completions", json=COMPLETION | {"stream": stream}, headers={"X-Request-Id": client_id}
        )
        await response.read()
        assert (response.headers["x-stoker-prefill"], response.headers["x-stoker-decode"]) == ("p0", "d1")
        shown_ids.append(response.headers["x-request-id"])
    own_ids = [request.id for request in backend.requests]
    assert shown_ids == ["mine", "mine", *own_ids[2:]]
    assert len({*own_ids, "mine"}) == 5


async def test_sessions_are_bounded_and_stay_distinct(http, backend):
    for session in ("", "chat-1", "s" * 2000 + "a", "s" * 2000 + "b", "s" * 2000 + "a"):
        await http.post("/v1/completions", json=COMPLETION, headers={"x-session-affinity": session})
    absent, short, first, second, first_again = (request.session for request in backend.requests)
    assert (absent, short) == (None, "chat-1")
    assert first == first_again != second
    assert len(first) <= 128


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_before_the_first_token_is_an_http_status(client, backend, stream):
    backend.script = [RequestError(429, "Busy.", code="overloaded", retry_after_s=3)]
    with pytest.raises(openai.RateLimitError) as raised:
        await client.chat.completions.create(**CHAT, stream=stream)
    assert raised.value.body == {"message": "Busy.", "type": "rate_limit_error", "param": None, "code": "overloaded"}
    assert raised.value.response.headers["retry-after"] == "3"
    assert raised.value.request_id == backend.requests[0].id


@pytest.mark.parametrize(
    ("path", "body", "backend_param", "client_param"),
    [
        ("chat/completions", CHAT, "prompt", "messages"),
        ("chat/completions", CHAT | {"max_completion_tokens": 9}, "max_tokens", "max_completion_tokens"),
        ("chat/completions", CHAT | {"max_tokens": 9}, "max_tokens", "max_tokens"),
        ("completions", COMPLETION, "prompt", "prompt"),
    ],
)
async def test_backend_errors_name_the_field_that_the_client_sent(
    http, backend, path, body, backend_param, client_param
):
    backend.script = [RequestError(400, f"Shorten `{backend_param}`.", param=backend_param)]
    error = (await (await http.post(f"/v1/{path}", json=body)).json())["error"]
    assert (error["param"], error["message"]) == (client_param, f"Shorten `{client_param}`.")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([RequestError(503, "The worker is gone.")], "The worker is gone"),
        ([ConnectionResetError("secret")], "Internal error"),
        ([], "Internal error"),
    ],
)
async def test_a_failure_after_the_first_token_is_raised_by_the_client(client, backend, ending, message):
    backend.script = [delta("a"), *ending]
    stream = await client.chat.completions.create(**CHAT, stream=True)
    assert (await anext(stream)).choices[0].delta.content == "a"
    with pytest.raises(openai.APIError, match=message):
        await anext(stream)
    with pytest.raises(openai.InternalServerError, match=message):
        await client.chat.completions.create(**CHAT)


async def test_a_bug_is_logged_and_hidden_from_the_client(http, backend, caplog):
    backend.script = [KeyError("secret")]
    backend.models = lambda: {}["secret"]
    for response in (await http.post("/v1/completions", json=COMPLETION), await http.get("/v1/models")):
        assert (response.status, (await response.json())["error"]["type"]) == (500, "server_error")
        assert "secret" not in await response.text()
        assert response.headers["x-request-id"] in caplog.text
    assert caplog.text.count("KeyError: 'secret'") == 2


async def test_http_level_errors_have_the_same_shape(http, backend):
    for status, response in [
        (404, await http.get("/v1/nothing%ff")),
        (405, await http.get("/v1/completions")),
        (413, await http.post("/v1/completions", data=io.BytesIO(bytes(MAX_BODY_BYTES + 1)))),
        (400, await http.post("/v1/completions", data=b"{")),
        (400, await http.post("/v1/completions", data=b"not gzip", headers={"Content-Encoding": "gzip"})),
    ]:
        assert (response.status, (await response.json())["error"]["type"]) == (status, "invalid_request_error")
        assert response.headers["x-request-id"]
        assert response.headers.get("Allow") == ("POST" if status == 405 else None)
    assert backend.requests == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [delta("a"), HANG]], ids=["queued", "decoding"])
async def test_a_disconnect_stops_the_work_and_is_logged(port, backend, caplog, script, stream):
    caplog.set_level(logging.INFO)
    backend.script = script
    writer = await post_without_reading(port, CHAT | {"stream": stream})
    await backend.hanging.wait()
    writer.close()
    await backend.closed.wait()
    assert "the client disconnected" in caplog.text


@pytest.mark.parametrize("chars_per_delta", [4_000, 1_000_000])
async def test_a_client_that_stops_reading_loses_its_stream(port, backend, caplog, monkeypatch, chars_per_delta):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(events, "WRITE_DEADLINE_S", 0.05)
    backend.script = itertools.repeat(delta("x" * chars_per_delta))
    writer = await post_without_reading(port, CHAT | {"stream": True})
    await backend.closed.wait()
    writer.close()
    assert "the client stopped reading" in caplog.text
    assert "ERROR" not in caplog.text
