import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_core.protocol import MAX_TOP_LOGPROBS, Sampling
from stoker_gateway.backend import Chat, GenerationRequest, ImageUrl, RequestError
from stoker_gateway.openai_api.errors import error_response
from stoker_gateway.openai_api.parsing import parse_chat, parse_completion
from stoker_gateway.openai_api.schema import (
    MAX_CALLS,
    MAX_CHOICES,
    MAX_IMAGES,
    MAX_MESSAGES,
    MAX_STOP_CHARS,
    MAX_STOP_STRINGS,
    MAX_TOOLS,
    ChatBody,
)
from stoker_gateway.openai_api.tools import MAX_TOOLS_BYTES
from stoker_gateway.refusals import MAX_NESTING

quick = settings(derandomize=True, deadline=None, max_examples=300, database=None)
HELLO = {"role": "user", "content": "hi"}
VALID = {"model": "m", "messages": [HELLO], "prompt": "hi"}
OPTIONAL_FIELDS = sorted(set(ChatBody.__struct_fields__) - set(VALID))
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
IMAGE = {"type": "image_url", "image_url": "data:a"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "4"}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chat(**fields):
    return parse_chat(json.dumps(VALID | fields).encode(), "id", None).generation


def completion(**fields):
    return parse_completion(json.dumps(VALID | fields).encode(), "id", None).generation


def refusal(parse, *arguments, **fields):
    with pytest.raises(RequestError) as raised:
        parse(*arguments, **fields)
    assert raised.value.status == 400
    assert raised.value.param is None or f"`{raised.value.param}`" in raised.value.message
    assert len(raised.value.message) < 400
    return raised.value


def test_every_field_reaches_the_backend():
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": -(2**63), "presence_penalty": -1}
    sampling |= {"frequency_penalty": 2, "repetition_penalty": 1.1}
    request = chat(
        **sampling,
        logprobs=True,
        top_logprobs=3,
        stop=["a", "", "b"],
        ignore_eos=True,
        max_tokens=5,
        max_completion_tokens=9,
        chat_template_kwargs={"enable_thinking": False, "tools": None},
    )
    prompt = Chat([HELLO], {"enable_thinking": False}, thinking=False)
    assert request == GenerationRequest(
        "id", "m", prompt, Sampling(**sampling, logprobs=3), 9, ("a", "b"), True, seeded=True
    )


def test_nulls_mean_the_defaults():
    nulls = dict.fromkeys([*OPTIONAL_FIELDS, "n", "tools", "response_format"]) | {"seed": 0}
    assert chat(**nulls) == GenerationRequest("id", "m", Chat([HELLO]), Sampling(), None, seeded=True)
    assert completion(**nulls) == GenerationRequest("id", "m", "hi", Sampling(), 16, seeded=True)


def test_shorthand_values():
    assert chat().sampling.seed != chat().sampling.seed and not chat().seeded
    assert chat(top_k=-1).sampling.top_k == 0
    assert chat(temperature=0).sampling.temperature == chat(temperature=1e-9).sampling.temperature == 0
    assert chat(stop="END").stop == ("END",)
    assert chat(logprobs=True).sampling.logprobs == completion(logprobs=0).sampling.logprobs == 0
    assert chat(logprobs=False, top_logprobs=0).sampling.logprobs is None


def test_messages_take_the_form_that_templates_expect():
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [], "name": None, "reasoning_content": "hm"},
        HELLO | {"name": "ann"},
    ]
    assert chat(messages=messages).prompt.messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "reasoning_content": "hm"},
        HELLO | {"name": "ann"},
    ]


def test_images_leave_their_place_in_the_message():
    parts = [{"type": "image_url", "image_url": {"url": "data:a", "detail": "low"}}, {"type": "text", "text": "b"}]
    prompt = chat(messages=[HELLO | {"content": [*parts, {"type": "image_url", "image_url": "data:c"}]}]).prompt
    assert prompt.messages[0]["content"] == [{"type": "image"}, parts[1], {"type": "image"}]
    first, last = (f"messages[0].content[{index}].image_url" for index in (0, 2))
    assert prompt.images == (ImageUrl("data:a", first, low_detail=True), ImageUrl("data:c", last))


def test_earlier_reasoning_has_two_names():
    turns = [{"role": "assistant", "reasoning": reasoning} for reasoning in ("Hm.", {"effort": "low"})]
    assert [each.get("reasoning_content") for each in chat(messages=turns).prompt.messages] == ["Hm.", None]


def test_results_without_ids_answer_the_calls_in_order():
    calls = [{"function": {"name": "f", "arguments": {"a": "é"}}}, {"function": {"name": "g"}}]
    asked, *results = chat(messages=[CALL | {"tool_calls": calls}, {"role": "tool"}, {"role": "tool"}]).prompt.messages
    assert [call["function"]["arguments"] for call in asked["tool_calls"]] == ['{"a":"é"}', "{}"]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in asked["tool_calls"]]
    assert results[0]["tool_call_id"] != results[1]["tool_call_id"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", "fg", True)),
        ("none", ("none", "", True)),
        ("required", ("required", "fg", True)),
        (tool("g"), ("required", "g", False)),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("f")]}}, ("auto", "f", True)),
    ],
)
def test_tool_choices(choice, expected):
    tools = chat(tools=[tool("f"), tool("g")], tool_choice=choice).prompt.tools
    assert (tools.choice, "".join(each.name for each in tools.allowed), tools.parallel) == expected


def test_every_way_to_turn_thinking_off_or_on():
    for thinks, effort, kind in [(False, "none", "disabled"), (True, "high", "enabled")]:
        ways = {"reasoning_effort": effort, "thinking": {"type": kind}, "chat_template_kwargs": {"thinking": thinks}}
        assert {chat(**{name: value}).prompt.thinking for name, value in ways.items()} == {thinks}
    assert chat().prompt.thinking is None


@pytest.mark.parametrize(("prompt", "expected"), [(["a"], "a"), ([5], [5]), ([1, 2], [1, 2]), ([[1, 2]], [1, 2])])
def test_prompt_forms(prompt, expected):
    assert completion(prompt=prompt).prompt == expected


def test_neutral_and_harmless_fields_change_nothing():
    neutral = {"n": 1, "best_of": 1, "tools": [], "tool_choice": "auto", "logit_bias": {}, "min_p": 0.0, "echo": False}
    neutral |= {"response_format": {"type": "text"}, "min_tokens": 0, "suffix": "", "functions": []}
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "parallel_tool_calls": False, "new": [1]}
    for parse in (chat, completion):
        assert parse(seed=1, **neutral, **harmless) == parse(seed=1)


@pytest.mark.parametrize("parse", [chat, completion])
def test_fields_that_are_not_honoured_are_refused_by_name(parse):
    for name, value in [
        ("best_of", 2),
        ("best_of", True),
        ("functions", [{"name": "f" * 1000}]),
        ("guided_json", {}),
        ("min_p", 0.1),
        ("echo", True),
        ("suffix", "x"),
    ]:
        error = refusal(parse, **{name: value})
        assert (error.param, error.code) == (name, "unsupported_parameter")


BAD_VALUES = {
    "model": [None, 1, "m" * 1000],
    "temperature": [-0.1, 2.1, "1", True, 5e-324, 1e-40, 10**400, float("nan"), float("inf")],
    "top_p": [0, 1.01, 1e-300],
    "top_k": [-2, 1.5, 2**31, 10**30],
    "seed": [2**63, 2**64, -(2**63) - 1, "1"],
    "presence_penalty": [2.5],
    "frequency_penalty": [-2.5],
    "repetition_penalty": [0, 1e300],
    "max_tokens": [0, -1, 2**63],
    "max_completion_tokens": [0],
    "logprobs": [MAX_TOP_LOGPROBS + 1, -1],
    "stop": [1, "x" * (MAX_STOP_CHARS + 1), ["x"] * (MAX_STOP_STRINGS + 1), "\ud800", ["a\udc00b"]],
    "n": [0, True, MAX_CHOICES + 1],
    "min_tokens": [-1],
    "logit_bias": [{"a": 1}, {"-1": 1}, {"1": 101}, dict.fromkeys(range(1025), 1)],
    "stream": ["yes"],
    "stream_options": [[]],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_name_their_field(name):
    for value in BAD_VALUES[name]:
        assert refusal(chat, **{name: value}).param == refusal(completion, **{name: value}).param == name


@pytest.mark.parametrize(
    ("parse", "fields", "param"),
    [
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [HELLO] * (MAX_MESSAGES + 1)}, "messages"),
        (chat, {"messages": [HELLO, {"content": "x"}]}, "messages[1].role"),
        (chat, {"messages": [{"role": "x - at `$.y`" * 500}]}, "messages[0].role"),
        (chat, {"messages": [{"role": "tool", "content": "4"}]}, "messages[0].tool_call_id"),
        (chat, {"messages": [CALL, RESULT | {"tool_call_id": "b"}]}, "messages[1].tool_call_id"),
        (chat, {"messages": [RESULT, CALL]}, "messages[0].tool_call_id"),
        (chat, {"messages": [CALL, RESULT, {"role": "tool"}]}, "messages[2].tool_call_id"),
        (chat, {"messages": [CALL | {"role": "user"}]}, "messages[0].tool_calls"),
        (chat, {"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        (chat, {"messages": [HELLO | {"content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        (chat, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (chat, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (chat, {"tools": [tool("a b")]}, "tools[0].function.name"),
        (chat, {"tools": [tool("f"), tool("f")]}, "tools[1].function.name"),
        (chat, {"tools": [tool(f"f{n}") for n in range(MAX_TOOLS + 1)]}, "tools"),
        (chat, {"tools": [tool("f", parameters=[])]}, "tools[0].function.parameters"),
        (chat, {"tools": [tool("f", parameters={"type": "string"})]}, "tools[0].function.parameters"),
        (
            chat,
            {"tools": [tool("f", parameters={"properties": {"a": {"type": "str"}}})]},
            "tools[0].function.parameters",
        ),
        (chat, {"tools": [tool("f", parameters={"properties": {"a": 1}})]}, "tools[0].function.parameters"),
        (chat, {"tools": [tool("f", parameters=nested(MAX_NESTING))]}, "tools[0].function"),
        (chat, {"tools": [tool(name, description="x" * (MAX_TOOLS_BYTES // 2)) for name in "fg"]}, "tools"),
        (
            chat,
            {"messages": [CALL | {"tool_calls": CALL["tool_calls"] * 500}] * (MAX_CALLS // 500) + [CALL]},
            f"messages[{MAX_CALLS // 500}].tool_calls",
        ),
        (
            chat,
            {"messages": [HELLO | {"content": [IMAGE] * MAX_IMAGES}, HELLO | {"content": [IMAGE]}]},
            "messages[1].content[0].image_url",
        ),
        (
            chat,
            {"messages": [HELLO | {"content": [IMAGE]}], "chat_template_kwargs": nested(MAX_NESTING)},
            "chat_template_kwargs",
        ),
        (chat, {"tool_choice": "required"}, "tool_choice"),
        (chat, {"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
        (chat, {"tools": [tool("f")], "tool_choice": {}}, "tool_choice"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (chat, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (chat, {"reasoning_effort": "some"}, "reasoning_effort"),
        (completion, {"tools": [tool("f")]}, "tools"),
        (chat, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        (chat, {"messages": [HELLO | {"content": 1}]}, "messages[0].content"),
        (chat, {"messages": [HELLO | {"content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
        (chat, {"messages": [HELLO | {"content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (chat, {"messages": [HELLO | {"content": "\ud83d"}]}, "messages"),
        (chat, {"top_logprobs": 1}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": MAX_TOP_LOGPROBS + 1}, "top_logprobs"),
        (chat, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (chat, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (completion, {"prompt": ["a", "b"]}, "prompt"),
        (completion, {"prompt": [1, [2]]}, "prompt"),
        (completion, {"prompt": [1, -1]}, "prompt[1]"),
        (completion, {"prompt": [[2**64]]}, "prompt[0][0]"),
    ],
)
def test_bad_nested_values_are_named_by_their_path(parse, fields, param):
    assert refusal(parse, **fields).param == param


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"[]", None),
        (b"\xff\xfe", None),
        (b'{"model": "m", "prompt": "x"', None),
        (b'{"model": "m"}', "prompt"),
        (b'{"model": "m", "prompt": "x', "prompt"),
        (b'{"model": "m", "prompt": "\xe4\xb8"}', "prompt"),
        (b'{"model": "m", "prompt": "x", "user": "\xff"}', "user"),
        (b'{"model": "m", "prompt": "x", "top_p": 1e999}', "top_p"),
        (b'{"model": "m", "prompt": "x", "n": 1e999}', "n"),
        (b'{"model": "m", "prompt": "x", "seed": ' + b"9" * 5000 + b"}", "seed"),
        (b'{"model": "m", "metadata": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "metadata"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_unreadable_bodies(body, param):
    assert refusal(parse_completion, body, "id", None).param == param


def assert_served_or_refused(body):
    for parse in (parse_chat, parse_completion):
        try:
            sampling = parse(body, "id", None).generation.sampling
        except RequestError as error:
            assert error_response(error).status == 400
        else:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(sampling), type=Sampling) == sampling


any_json = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["user", "text", "\ud800", "", "中", 0, 1, 2**63]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "properties"]), inner)
    ),
    max_leaves=6,
)


@quick
@given(st.dictionaries(st.sampled_from([*VALID, *OPTIONAL_FIELDS, "n", "tools"]), any_json, max_size=2), any_json)
def test_any_json_is_served_or_refused(fields, value):
    for part in ({"tools": [tool("f", parameters=value)]}, {"tools": [tool("f")], "tool_choice": value}):
        assert_served_or_refused(json.dumps(VALID | part).encode())
    for body in (VALID | fields, VALID | {"messages": [HELLO | {"content": value}]}, value):
        assert_served_or_refused(json.dumps(body).encode())


@quick
@given(st.integers(0, 90), st.integers(0, 5), st.binary(max_size=4))
def test_any_damaged_body_is_served_or_refused(offset, dropped_bytes, inserted):
    body = json.dumps(VALID | {"n": 1}).encode()
    assert_served_or_refused(body[:offset] + inserted + body[offset + dropped_bytes :])
