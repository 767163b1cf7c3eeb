"""What agents send, through real clients and a real fleet."""

import json
import urllib.error
import urllib.request

import cloudflare
import jsonschema
import openai
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from support.checkpoints import END_OF_TURN, GRANITE, TINY_VOCAB_SIZE, write_tiny_checkpoint
from support.fleet import fleet_up
from support.tool_models import TOOLS, codec_of, files_of, function

HELLO = [{"role": "user", "content": "hi"}]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights, which speak Kimi's format only where a grammar makes them."""
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-agent"))
    for name, content in files_of("kimi").items():
        (folder / name).write_text(content)
    return folder


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    with fleet_up(tmp_path_factory.mktemp("fleet"), model) as fleet:
        fleet.wait_until_routed(2)
        yield fleet
        fleet.wait_until_nothing_is_held()


def post(fleet, path, **body):
    try:
        with urllib.request.urlopen(fleet.url + path, json.dumps(body).encode()) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)["error"]["param"]


def test_forced_calls_survive_the_hand_off_and_each_turn_finds_the_last_cached(fleet):
    messages, last_prompt_tokens = list(HELLO), 0
    for turn, name in enumerate(["weather", "add", "weather"]):
        choice = {"type": "function", "function": {"name": name}}
        options = {"model": "model", "tools": TOOLS, "tool_choice": choice, "reasoning_effort": "none", "seed": turn}
        whole = fleet.client.chat.completions.create(messages=messages, **options)
        chunks = list(fleet.client.chat.completions.create(messages=messages, stream=True, **options))
        (call,) = whole.choices[0].message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[name])
        pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
        assert (pieces[0].id, "".join(piece.function.arguments for piece in pieces)) == (
            call.id,
            call.function.arguments,
        )
        assert call.id.startswith(f"functions.{name}:")
        assert whole.usage.prompt_tokens_details.cached_tokens > last_prompt_tokens - 16
        last_prompt_tokens = whole.usage.prompt_tokens
        messages += [whole.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "fine"}]


def test_reasoning_is_free_and_the_answer_after_it_follows_the_schema(fleet):
    as_json = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMAS["add"]}}
    soon = {codec_of("kimi").thinking.close_id: 3}
    answer = fleet.client.chat.completions.create(
        model="model", messages=HELLO, response_format=as_json, logit_bias=soon, n=4, seed=1
    )
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS["add"])
    assert len({choice.message.to_dict().get("reasoning_content") for choice in answer.choices}) > 2
    assert 4 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


def test_bias_and_min_tokens(fleet):
    def tokens(**fields):
        answer = post(fleet, "/v1/completions", model="model", prompt="hi", logit_bias={END_OF_TURN: 100}, **fields)
        return answer["usage"]["completion_tokens"]

    assert (tokens(), tokens(min_tokens=5)) == (1, 6)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {TINY_VOCAB_SIZE: 1}}, "logit_bias"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [function("f", {"a": {"$ref": "#/nowhere"}}, strict=True)]}, "tools[0].function.parameters"),
    ],
)
def test_what_only_the_model_can_refuse(fleet, fields, param):
    assert post(fleet, "/v1/chat/completions", model="model", messages=HELLO, **fields) == (400, param)


def test_tokenize_and_detokenize_agree_with_transformers_and_with_usage(fleet, model):
    text, reference = "héllo <think> 中", AutoTokenizer.from_pretrained(model)
    counted = post(fleet, "/tokenize", prompt=text, return_token_strs=True)
    assert (counted["tokens"], counted["max_model_len"]) == (reference.encode(text), 4096)
    assert "<think>" in counted["token_strs"]
    assert post(fleet, "/detokenize", model="model", tokens=counted["tokens"]) == {"prompt": text}
    chat = {"model": "model", "messages": HELLO, "tools": TOOLS}
    usage = fleet.client.chat.completions.create(**chat, max_tokens=1).usage
    assert post(fleet, "/tokenize", **chat)["count"] == usage.prompt_tokens
    assert post(fleet, "/tokenize", prompt="")["count"] == 0
    assert post(fleet, "/tokenize") == (400, "prompt")
    assert post(fleet, "/detokenize", tokens=[TINY_VOCAB_SIZE]) == (400, "tokens")
    assert post(fleet, "/tokenize", model="other", prompt="a") == (404, "model")


def test_cloudflares_client_gets_the_answer_that_openais_does(fleet):
    options = {"temperature": 0, "max_tokens": 12}
    expected = fleet.client.completions.create(model="model", prompt="hi", **options).choices[0].text
    with cloudflare.Cloudflare(base_url=f"{fleet.url}/client/v4", api_token="none", max_retries=0) as client:
        answer = client.ai.run("model", account_id="acme", prompt="hi", raw=True, **options)
    assert (answer["response"], answer["usage"]["completion_tokens"]) == (expected, 12)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_granite_calls_tools_over_several_turns(tmp_path):
    weather = function("get_weather", {"city": {"type": "string"}}, description="Get the current weather in a city")
    price = function("get_stock_price", {"ticker": {"type": "string"}}, description="Get the price of a stock")
    turns = [
        ("What is the weather in Boston right now?", ("get_weather", {"city": "Boston"}), {"celsius": 17}, "17"),
        ("What is the price of the stock IBM?", ("get_stock_price", {"ticker": "IBM"}), {"usd": 231}, "231"),
    ]
    source = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    with fleet_up(tmp_path, source, "--mixed", 1) as fleet:
        messages = []

        def ask():
            options = {"model": "model", "tools": [weather, price], "temperature": 0, "max_tokens": 80}
            with fleet.client.chat.completions.stream(messages=messages, **options) as stream:
                choice = stream.get_final_completion().choices[0]
            messages.append(choice.message)
            return choice

        for question, expected_call, result, fact in turns:
            messages.append({"role": "user", "content": question})
            choice = ask()
            (call,) = choice.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == expected_call
            assert choice.finish_reason == "tool_calls"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
            choice = ask()
            assert (choice.finish_reason, fact in choice.message.content) == ("stop", True)
        with pytest.raises(openai.BadRequestError, match="no earlier `tool_calls`"):
            fleet.client.chat.completions.create(model="model", messages=[messages[-2]])
