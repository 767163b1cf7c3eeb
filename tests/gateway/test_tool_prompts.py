"""Tools and earlier calls, as each family's template is given them."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_gateway.backend import RequestError
from stoker_gateway.chat.choosing import dialect_for
from stoker_gateway.chat.tagged import Instructed
from stoker_gateway.chat.typescript import declare_in_typescript
from stoker_gateway.text.codec import TextCodec
from support.tool_models import ARGUMENTS, CALL, CALL_END, FAMILIES, SECTION, answer_to, asking, codec_of, files_of

HELLO = {"role": "user", "content": "hi"}


def history(first_id="x", second_id="y"):
    calls = [(first_id, "weather", '{"city": "Oslo"}'), (second_id, "add", '{"a": 1}')]
    asked = [{"id": id, "function": {"name": name, "arguments": arguments}} for id, name, arguments in calls]
    results = [{"role": "tool", "tool_call_id": id, "name": name, "content": f"{name}!"} for id, name, _ in calls]
    return [HELLO, {"role": "assistant", "content": None, "tool_calls": asked}, *results]


def rendered(family, **fields):
    return codec_of(family).render(asking(**fields).prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_declares_the_tools_and_shows_earlier_calls_as_the_model_would_write_them(family):
    before, *turns = rendered(family, messages=history()).split("assistant: ")
    assert "weather" in before and "maxLength" in before
    request = asking(reasoning_effort="none")
    written = [turn.partition("<|end|>")[0].removeprefix("<think></think>") for turn in turns]
    calls = [call for text in written for call in answer_to(family, request, text).calls]
    assert [(call.name, call.arguments) for call in calls] == [("weather", '{"city": "Oslo"}'), ("add", '{"a": 1}')]
    assert "weather!" in turns[0] and "add!" in turns[-2]


@pytest.mark.parametrize("family", FAMILIES)
def test_with_tool_choice_none_the_declarations_stay_only_where_a_token_can_be_banned(family):
    stays = rendered(family, tool_choice="none") == rendered(family)
    assert stays == (family in ("kimi", "hermes")) == (codec_of(family).dialect.call_token_id is not None)
    assert stays or "weather" not in rendered(family, tool_choice="none")


@pytest.mark.parametrize(
    ("ids", "indices"),
    [
        (("call_abc", "toolu_1"), (0, 1, 2)),
        (("functions.weather:4", "functions.add:5"), (4, 5, 6)),
        (("functions.weather:1", "functions.add:0"), (1, 2, 3)),
    ],
)
def test_kimis_ids_count_up_across_the_conversation(ids, indices):
    prompt = rendered("kimi", messages=history(*ids))
    for name, index in zip(("weather", "add"), indices, strict=False):
        assert f"{CALL}functions.{name}:{index}{ARGUMENTS}" in prompt
        assert f"tool: ## Return of functions.{name}:{index} {name}!" in prompt
    written = f"</think>{SECTION}{CALL}functions.add:0{ARGUMENTS}{{}}{CALL_END}"
    assert answer_to("kimi", asking(messages=history(*ids)), written).calls[0].id == f"functions.add:{indices[2]}"


def test_thinking_is_turned_off_even_where_the_template_has_no_switch():
    assert rendered("kimi").endswith("assistant: <think>")
    assert rendered("kimi", reasoning_effort="none").endswith("assistant: <think></think>")
    assert rendered("hermes", thinking={"type": "disabled"}).endswith("</think>\n\n")
    codec = TextCodec(files_of("hermes") | {"chat_template.jinja": "{{ messages[0].content }}<think>{{ '\n' }}"})
    assert codec.thinking.after(codec.encode(asking(tools=[]).prompt)).begun
    assert codec.thinking.after(codec.encode(asking(tools=[], reasoning_effort="none").prompt)) is None


def test_a_template_for_tools_is_used_only_with_tools():
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": FAMILIES["hermes"][1]}]
    codec = TextCodec(files_of("hermes") | {"tokenizer_config.json": json.dumps({"chat_template": templates})})
    assert codec.render(asking(tools=[]).prompt) == "plain"
    assert codec.render(asking().prompt) == rendered("hermes")
    assert "Oslo" in codec.render(asking(tools=[], messages=history()).prompt)


def test_a_template_that_needs_every_field_of_a_tool_gets_them():
    source = "{% for tool in tools | map(attribute='function') %}{{ tool.description + tool.parameters.type }}"
    codec = TextCodec(files_of("hermes") | {"chat_template.jinja": source + "{% endfor %}{# <tool_call> tool_calls #}"})
    bare = [{"type": "function", "function": {"name": "f"}}]
    assert codec.render(asking(tools=bare).prompt) == "object"
    assert "description" not in rendered("hermes", tools=bare)


def test_kimis_arguments_are_never_quoted_twice():
    source = FAMILIES["kimi"][1].replace("c.function.arguments", "c['function']['arguments'] | tojson")
    codec = TextCodec(files_of("kimi") | {"chat_template.jinja": source})
    assert codec.render(asking(messages=history()).prompt) == rendered("kimi", messages=history())


def test_llamas_headers_alone_do_not_make_its_format():
    assert isinstance(dialect_for("<|start_header_id|> {{ tools }} >>>{{ message.tool_calls }}", {}), Instructed)


def test_arguments_of_any_depth_are_rendered_or_refused():
    for depth in range(sys.getrecursionlimit() - 200, sys.getrecursionlimit()):
        messages, nest = history(), "[" * depth + "]" * depth
        messages[1]["tool_calls"][0]["function"]["arguments"] = f'{{"a": {nest}}}'
        try:
            assert nest in rendered("granite", messages=messages)
        except RequestError as error:
            assert (error.status, error.param) == (400, "messages")


def test_typescript():
    properties = {
        "z": {"type": "integer", "description": "Two\nlines", "minimum": 1, "maximum": 9, "default": 3},
        "unit": {"enum": ["c", "f"], "default": "c"},
        "at": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string", "description": "One"}},
        "b": {"type": "array", "items": {"type": ["string", "integer"]}},
    }
    place = {"type": "object", "properties": {"x": {}}, "additionalProperties": False}
    schema = {"type": "object", "properties": properties, "required": ["z", "tags"], "$defs": {"Place": place}}
    functions = [{"name": "find", "description": "Finds", "parameters": schema}, {"name": "wait"}]
    assert declare_in_typescript([{"function": function} for function in functions]) == (
        """# Tools

## functions
namespace functions {
interface Place {
  x?: any,
  [k: string]: never
}
// Finds
type find = (_: {
  tags: Array<
    // One
    string
  >,
  // Two
  // lines
  // maximum: 9, minimum: 1
  // Default: 3
  z: number,
  at?: Place | null,
  b?: Array<string | number>,
  // Default: "c"
  unit?: "c" | "f"
}) => any;
type wait = (_: {}) => any;
}
"""
    )


KEYWORDS = ["type", "properties", "items", "anyOf", "enum", "$ref", "$defs", "required", "description", "default"]
any_schema = st.recursive(
    st.sampled_from([None, True, False, 1, "#", "object", "array", "string"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(any_schema, any_schema)
def test_any_schema_gives_a_declaration(field, required):
    schema = {"properties": {"field": field}, "required": required}
    text = declare_in_typescript([{"function": {"name": "f", "parameters": schema}}])
    assert "  field?: " in text and text.endswith(") => any;\n}\n")
