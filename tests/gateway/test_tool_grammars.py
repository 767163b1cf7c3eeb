"""Whatever a model draws under a gateway's grammar, the client gets what it asked for."""

import json
import random

import jsonschema
import pytest

from stoker_core.grammar.compiler import Compiler
from stoker_core.protocol import Sampling, Submit
from stoker_gateway.backend import RequestError, joined
from stoker_gateway.chat.grammar import answer_grammar, needs_grammar
from stoker_gateway.native.answer import thinking_of
from support.checkpoints import END_OF_TURN, TINY_VOCAB_SIZE
from support.tool_models import CALL, FAMILIES, TOOLS, asking, codec_of, deltas_of, files_of, function

SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMAS["add"]}}
each_family = pytest.mark.parametrize("family", FAMILIES)


def grammar_for(family, request):
    codec = codec_of(family)
    assert needs_grammar(request.prompt.tools, request.schema)
    thinking = thinking_of(codec, request, codec.encode(request.prompt))
    return answer_grammar(codec.dialect, request.prompt.tools, request.schema, thinking)


def random_answers(family, request, count=12, beginning=""):
    """Of a model that is fond of markers and of ending, and otherwise draws any token that is allowed."""
    compiler, grammar = Compiler(files_of(family), TINY_VOCAB_SIZE), grammar_for(family, request)
    for seed in range(count):
        chance, output = random.Random(seed), codec_of(family).encode_rendered(beginning)
        submit = Submit("r", [0, *output], 1, 9999, Sampling(), frozenset([END_OF_TURN]), grammar=grammar)
        guide = compiler.guide(submit)
        while True:
            mask = int.from_bytes(guide.mask(), "little")
            allowed = [token_id for token_id in range(TINY_VOCAB_SIZE) if mask >> token_id & 1]
            weights = [1 if token_id < END_OF_TURN or len(allowed) < 20 else 20 for token_id in allowed]
            if (token_id := chance.choices(allowed, weights)[0]) == END_OF_TURN:
                break
            guide.follow(token_id)
            output.append(token_id)
        answer = joined(deltas_of(family, request, [output]))
        assert not answer.malformed_call
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        yield answer


@each_family
def test_required_gives_calls_alone(family):
    answers = list(random_answers(family, asking(tool_choice="required")))
    assert {(answer.text, answer.finish_reason) for answer in answers} == {("", "tool_calls")}
    assert {call.name for answer in answers for call in answer.calls} == SCHEMAS.keys()
    assert max(len(answer.calls) for answer in answers) > 1
    assert any(answer.reasoning for answer in answers) == (family in ("kimi", "hermes"))


@each_family
def test_a_named_choice_gives_that_call_once(family):
    request = asking(tool_choice={"type": "function", "function": {"name": "add"}})
    assert {tuple(call.name for call in answer.calls) for answer in random_answers(family, request)} == {("add",)}


@each_family
def test_a_schema_beside_tools_gives_one_or_the_other(family):
    answers = list(random_answers(family, asking(response_format=AS_JSON), 30))
    assert {answer.finish_reason for answer in answers} == {"stop", "tool_calls"}
    for answer in answers:
        assert bool(answer.text) != bool(answer.calls)
        if answer.text:
            jsonschema.validate(json.loads(answer.text), SCHEMAS["add"])


@each_family
def test_strict_tools_bind_the_calls_that_the_model_chooses_and_leave_its_text_free(family):
    request = asking(tools=STRICT, reasoning_effort="none")
    assert any(answer.text.startswith("Well <b>") for answer in random_answers(family, request, 2, "Well <b>"))
    dialect = codec_of(family).dialect
    bare = [dialect.layout.start or "{"] * dialect.begins_bare
    for beginning in [*(f"Well {opener}" for opener in dialect.openers), *bare]:
        if beginning.endswith(CALL):  # a call outside a section is read, but never written
            continue
        assert all(answer.calls for answer in random_answers(family, request, 5, beginning))


def test_a_free_choice_needs_no_grammar():
    assert not needs_grammar(asking().prompt.tools, None)
    assert not needs_grammar(asking(tools=STRICT, tool_choice="none").prompt.tools, None)


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_that_was_promised():
    properties = {"a": {"type": "array", "contains": {"const": 1}}}
    assert "%json" in grammar_for("plain", asking(tools=[function("f", properties)], tool_choice="required"))
    strict = function("f", properties, strict=True)
    as_json = {"type": "json_schema", "json_schema": {"schema": strict["function"]["parameters"]}}
    for request, param in [
        (asking(tools=[strict]), "tools[0].function.parameters"),
        (asking(response_format=as_json), "response_format.json_schema.schema"),
    ]:
        with pytest.raises(RequestError, match="contains") as raised:
            grammar_for("plain", request)
        assert (raised.value.status, raised.value.code, raised.value.param) == (400, "invalid_schema", param)


def test_so_are_schemas_that_are_too_much_together():
    largest = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}  # as zod bounds every integer
    properties = {"where": {"type": "string", "format": "uri"}, "count": largest}
    loose, strict = ([function(f"f{n}", properties, strict=each) for n in range(512)] for each in (False, True))
    grammar = grammar_for("plain", asking(tools=[STRICT[0], *loose[1:]], tool_choice="required"))
    assert "f511" in grammar and "city" in grammar and "where" not in grammar
    with pytest.raises(RequestError, match="Invalid `tools`"):
        grammar_for("plain", asking(tools=strict))
