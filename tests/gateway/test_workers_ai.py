"""Workers AI's routes over a scripted backend, with Cloudflare's own client where it has a call for them."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import cloudflare
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from openai.types.chat import ChatCompletion

from stoker_gateway.backend import Caller, CallPiece, RequestError
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.openai_api.routes import MAX_BODY_BYTES
from stoker_gateway.workers_ai.batches import MAX_BATCH_BYTES, Target
from stoker_gateway.workers_ai.routes import add_workers_ai_routes
from stoker_gateway.workers_ai.running import run_queued
from support.scripted_backend import MODEL, ScriptedBackend, delta

KIMI, LLAMA, BASE = "@cf/moonshotai/kimi-k2.5", "@cf/meta/llama-3.1-8b-instruct", "/client/v4/accounts/acme/ai"
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
CALLER = Caller("team", "k1")
CALLING = [
    replace(delta(""), calls=(CallPiece(0, '{\n\n"a"', "call_1", "add"),)),
    replace(delta("", 2, "tool_calls"), calls=(CallPiece(0, ": 1}"),)),
]


class EchoingBatches:
    async def submit(self, target, body):
        return ["submit", target.account, target.model, len(json.loads(body)["requests"])]

    @asynccontextmanager
    async def poll(self, target, request_id):
        yield json.dumps(["poll", target.caller.tenant, request_id]).encode()

    async def cancel(self, target, request_id):
        return ["cancel", target.caller.tenant, request_id]


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
async def url(backend):
    app = web.Application(middlewares=[openai_errors], client_max_size=MAX_BODY_BYTES)
    add_workers_ai_routes(app, backend, lambda _: CALLER, EchoingBatches(), {KIMI: MODEL, LLAMA: MODEL})
    async with TestServer(app) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture
async def post(url):
    async def post(path, body):
        async with session.post(path, data=body if isinstance(body, bytes) else json.dumps(body)) as response:
            if response.content_type == "application/json":
                return response.status, await response.json()
            *frames, done, _ = (await response.text()).split("\n\n")
            assert done == "data: [DONE]"
            return response.status, [json.loads(frame.removeprefix("data: ")) for frame in frames]

    async with aiohttp.ClientSession(url) as session:
        yield post


async def test_the_official_client_gets_answers_calls_and_errors(url, backend):
    async with cloudflare.AsyncCloudflare(base_url=f"{url}/client/v4", api_token="none", max_retries=0) as client:
        run = client.ai.with_raw_response.run
        body = await (await run(LLAMA, account_id="acme", prompt="hi")).json()
        assert (body["success"], body["errors"], body["result"]["response"]) == (True, [], "Hello 中")
        asked = backend.requests[0]
        assert (asked.model, asked.tenant, asked.max_tokens) == (MODEL, "team", 256)
        assert asked.prompt.messages == HELLO["messages"]

        backend.script = CALLING
        tools = [{"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}]
        body = await (await run(LLAMA, account_id="acme", tools=tools, **HELLO)).json()
        assert body["result"]["tool_calls"] == [{"name": "add", "arguments": {"a": 1}}]
        assert backend.requests[1].prompt.tools.offered[0].declaration == {"type": "function", "function": tools[0]}

        with pytest.raises(cloudflare.BadRequestError) as raised:
            await client.ai.run("@cf/nobody/nothing", account_id="acme", prompt="hi")
        assert raised.value.errors[0].code == 5007


async def test_kimi_answers_in_openais_shape_under_the_name_that_was_used(post, url):
    _, body = await post(f"{BASE}/run/{KIMI}", HELLO | {"n": 2})
    completion = ChatCompletion.model_validate(body["result"], strict=True)
    assert (completion.model, [choice.message.content for choice in completion.choices]) == (KIMI, ["Hello 中"] * 2)
    async with openai.AsyncOpenAI(base_url=f"{url}{BASE}/v1", api_key="none") as client:
        assert (await client.chat.completions.create(model=KIMI, **HELLO)).choices[0].message.content == "Hello 中"
        assert (await client.models.retrieve(KIMI)).id == KIMI


async def test_streams_have_no_envelope_and_end_with_usage(post, backend):
    _, (*frames, last) = await post(f"/ai/run/{LLAMA}", HELLO | {"stream": True})
    assert frames == [{"response": "Hel"}, {"response": "lo 中"}, {"response": ""}]
    assert (last["response"], last["usage"]["total_tokens"]) == ("", 24)
    _, (*frames, also_last) = await post(f"/ai/run/{KIMI}", HELLO | {"stream": True})
    assert ("".join(frame["choices"][0]["delta"]["content"] for frame in frames), also_last) == ("Hello 中", last)
    backend.script = CALLING
    _, frames = await post(f"/ai/run/{LLAMA}", HELLO | {"stream": True})
    assert [call for frame in frames for call in frame.get("tool_calls", ())] == [
        {"name": "add", "arguments": {"a": 1}}
    ]
    backend.script = [delta("a"), RequestError(503, "Gone.")]
    _, frames = await post(f"/ai/run/{LLAMA}", HELLO | {"stream": True})
    assert frames[-1]["success"] is False


async def test_its_own_forms_of_input(post, backend):
    call = {"role": "assistant", "content": json.dumps({"name": "add", "arguments": {"a": 1}})}
    await post(f"/ai/run/{LLAMA}", {"messages": [call, {"role": "tool", "content": "2"}]})
    await post(f"/ai/run/{KIMI}", {"prompt": "hi", "raw": True, "options": {"rejectIfBusy": True}})
    backend.script = [delta('{"a": 1}', 1, "stop")]
    as_json = {"type": "json_schema", "json_schema": {"type": "object"}}
    _, body = await post(f"/ai/run/{LLAMA}", HELLO | {"response_format": as_json})
    with_result, raw, with_schema = backend.requests
    assert with_result.prompt.messages[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a":1}'}
    assert (raw.prompt, raw.waits, with_result.waits) == ("hi", False, True)
    assert (with_schema.schema.value, body["result"]["response"]) == ({"type": "object"}, {"a": 1})


async def test_what_cloudflares_provider_for_the_ai_sdk_sends(post, backend):
    calls = [{"id": "functions.add:0", "type": "function", "function": {"name": "add", "arguments": "{}"}}]
    texts = ['{"name":"add","parameters":{}}', "Adding."]
    turns = [{"role": "assistant", "content": text, "tool_calls": calls} for text in texts]
    await post(f"/ai/run/{KIMI}", {"messages": turns, "tools": [{"name": "add"}], "tool_choice": "any"})
    chat = backend.requests[0].prompt
    assert (chat.tools.choice, [message["content"] for message in chat.messages]) == ("required", ["", "Adding."])


@pytest.mark.parametrize(
    ("query", "body", "status", "code", "named"),
    [
        ("", b"", 400, 3003, "JSON"),
        ("", {}, 400, 3003, "`prompt`"),
        ("", {"prompt": 1}, 400, 5004, "`prompt`"),
        ("", {"messages": "hi"}, 400, 5004, "`messages`"),
        ("", {"prompt": "hi", "n": 2}, 400, 5004, "`n`"),
        ("", {"prompt": "hi", "image": [1]}, 400, 5004, "`image`"),
        ("", {"prompt": "hi", "lora": "x"}, 405, 5005, "`lora`"),
        ("", {"requests": [HELLO]}, 400, 5004, "queueRequest"),
        ("?queueRequest=maybe", HELLO, 400, 5004, "queueRequest"),
        ("?queueRequest=true", {"requests": [{"prompt": "x" * MAX_BATCH_BYTES}]}, 413, 3006, "10 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input(post, query, body, status, code, named):
    got_status, answer = await post(f"{BASE}/run/{LLAMA}{query}", body)
    (error,) = answer.pop("errors")
    assert (got_status, error["code"], answer) == (status, code, {"result": None, "success": False, "messages": []})
    assert named in error["message"]


async def test_no_room_has_its_code_and_words(post, backend):
    backend.script = [RequestError(429, "Full.", code="overloaded")]
    status, body = await post(f"{BASE}/run/{KIMI}", HELLO)
    assert (status, body["errors"][0]["code"]) == (429, 3040)
    assert body["errors"][0]["message"].startswith("Capacity temporarily exceeded, please try again.")


async def test_batches_are_told_apart_from_their_polls(post):
    for query, body, expected in [
        ("?queueRequest=true", {"requests": [HELLO, HELLO]}, ["submit", "acme", MODEL, 2]),
        ("?queueRequest=true", {"request_id": "r"}, ["poll", "team", "r"]),
        ("", {"request_id": "r"}, ["poll", "team", "r"]),
        ("", {"request_id": "r", "cancel": True}, ["cancel", "team", "r"]),
    ]:
        assert (await post(f"{BASE}/run/{KIMI}{query}", body))[1]["result"] == expected


async def test_a_queued_item_is_background_work(backend):
    finished = await run_queued(backend, Target(CALLER, "acme", MODEL, LLAMA), b'{"prompt": "hi"}', "r")
    assert (json.loads(finished.result)["response"], finished.usage.completion_tokens) == ("Hello 中", 4)
    assert (backend.requests[0].background, backend.requests[0].model, backend.requests[0].key) == (True, MODEL, "k1")
