"""Schemas, vocabularies and masks, with no model: tokens are drawn at random from each mask."""

import json
import random
from base64 import b64encode
from functools import cache

import numpy as np
import pytest

from stoker_core.grammar import compiler as compiler_module
from stoker_core.grammar.compiler import Compiler
from stoker_core.grammar.schema import SchemaError, check_grammar, json_rule
from stoker_core.grammar.vocabulary import token_texts
from stoker_core.protocol import MAX_GRAMMAR_CHARACTERS, Sampling, Submit
from stoker_core.recent import Recent
from stoker_gateway.text.codec import TextCodec
from support.schemas import assert_valid, grammar_for, varied_schemas
from support.text_models import sentencepiece_files, smollm_files

END, OTHER_END, MARKER, PADDED_SIZE = 260, 261, 262, 288


def tiktoken_files():
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b'":', "é".encode(), b"\xff\xfe"]
    added = {END: "<|im_end|>", OTHER_END: "[EOS]", MARKER: "<think>"}
    declared = {token_id: {"content": text, "special": token_id != MARKER} for token_id, text in added.items()}
    return {
        "tiktoken.model": "".join(f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)),
        "tokenizer_config.json": json.dumps({"added_tokens_decoder": declared}),
        "config.json": '{"model_type": "kimi_k2"}',
    }


MODELS = {"smollm": (smollm_files, 49_152), "sentencepiece": (sentencepiece_files, 320)}
MODELS["tiktoken"] = (tiktoken_files, PADDED_SIZE)


@cache
def compiler_for(name):
    files, vocab_size = MODELS[name]
    return Compiler(files(), vocab_size)


def guide_for(grammar, output=(), stops=(END,), model="tiktoken", **sampling):
    request = Submit("r", [0, *output], 1, 999, Sampling(**sampling), frozenset(stops), grammar=grammar)
    return compiler_for(model).guide(request)


def allowed(guide):
    return np.flatnonzero(np.unpackbits(np.frombuffer(guide.mask(), np.uint8), bitorder="little").view(bool))


@pytest.mark.parametrize(("model", "count"), [("smollm", 200), ("sentencepiece", 40), ("tiktoken", 40)])
def test_any_walk_through_the_masks_gives_text_that_validates(model, count):
    codec, chance, finished = TextCodec(MODELS[model][0]()), random.Random(0), 0
    closers = np.array([any(mark in codec.token_bytes(each) for mark in b'"]},') for each in range(MODELS[model][1])])
    for schema in varied_schemas(count):
        guide, text = guide_for(grammar_for(schema), stops=codec.eos_token_ids, model=model), b""
        for _ in range(600):
            choices = allowed(guide)
            closing = choices[closers[choices]]
            token_id = int(chance.choice(closing if len(closing) and chance.random() < 0.4 else choices))
            if token_id in codec.eos_token_ids:
                assert_valid(text.decode(), schema)
                finished += 1
                break
            assert token_id not in codec.special_token_ids and codec.token_bytes(token_id)
            guide.follow(token_id)
            text += codec.token_bytes(token_id)
    assert finished > 0.8 * count


@pytest.mark.parametrize("model", MODELS)
def test_a_worker_spells_tokens_as_a_gateway_does(model):
    files, vocab_size = MODELS[model]
    codec = TextCodec(files())
    spelt = {each: codec.token_bytes(each) for each in range(vocab_size) if each not in codec.special_token_ids}
    assert token_texts(files()) == {each: text for each, text in spelt.items() if text not in (b"", b"<think>")}


def test_an_added_token_matches_only_by_its_id():
    assert allowed(guide_for(f'start: <[{MARKER}]> "a"')).tolist() == [MARKER]
    assert allowed(guide_for('start: "<think>"')).tolist() == [ord("<")]
    assert allowed(guide_for("start: /.+/")).max() == 258, "nor is padding ever drawn"


def test_every_stop_token_is_allowed_where_the_grammar_may_end_and_nowhere_else():
    stops = (END, OTHER_END, ord("2"), 10**6)
    assert allowed(guide_for("start: /[12]+/", stops=stops)).tolist() == [ord("1")]
    assert allowed(guide_for("start: /[12]+/", b"1", stops)).tolist() == [*b"12", END, OTHER_END]
    assert allowed(guide_for('start: "2x"', stops=stops)).tolist() == [ord("2")], "unless nothing else is"


def test_min_tokens_holds_back_the_end_only_while_the_grammar_can_go_on():
    assert [END in allowed(guide_for("start: /1+/", b"1" * count, min_tokens=3)) for count in (2, 3)] == [False, True]
    assert allowed(guide_for('start: "1"', b"1", min_tokens=3)).tolist() == [END]


def test_whitespace_is_bounded():
    guide, spaces = guide_for(grammar_for({"type": "object"}), b"{"), 0
    while blanks := [each for each in b"\n \t\r" if each in allowed(guide)]:
        guide.follow(blanks[0])
        assert (spaces := spaces + 1) <= 21
    assert spaces


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("start: (",), "[Ee]xpected"),
        (("start: <[9999]>",), "too large"),
        (('start: "a"', b"b"), "doesn't satisfy"),
        (('start: "a"', (), ()), "needs a stop token"),
        (("x" * (MAX_GRAMMAR_CHARACTERS + 1),), "the limit is"),
    ],
    ids=["syntax", "token", "output", "no stop", "size"],
)
def test_a_request_that_cannot_be_guided_is_told_why(arguments, cause):
    with pytest.raises(SchemaError, match=cause):
        guide_for(*arguments)


def test_the_vocabulary_is_read_at_the_first_grammar_and_a_grammar_is_compiled_once(monkeypatch):
    broken = Compiler({"tokenizer.json": "{}"}, 8)
    request = Submit("r", [0], 1, 9, stop_token_ids=frozenset({END}), grammar='start: "once"')
    with pytest.raises(SchemaError, match="vocabulary cannot be read"):
        broken.guide(request)
    compiler_for("tiktoken").guide(request).follow(ord("o"))
    monkeypatch.delattr(compiler_module, "LLMatcher")
    assert allowed(compiler_for("tiktoken").guide(request)).tolist() == [ord("o")]


def test_the_cache_keeps_the_last_used_within_both_bounds():
    recent = Recent(most_entries=2, most_size=10)
    recent.put("a", 1, 4)
    recent.put("b", 2, 4)
    recent.get("a")
    recent.put("c", 3, 1)
    assert [recent.get(key) for key in "abc"] == [1, None, 3]
    recent.put("d", 4, 10)
    assert [recent.get(key) for key in "acd"] == [None, None, 4]


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def chained(length):
    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"uniqueItems": True}}}, "at #/properties/a: `uniqueItems`"),
        ({"not": {"type": "null"}}, "`not`"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "use `anyOf`"),
        ({"type": "text"}, "text"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 5, "maximum": 4}, "[Uu]nsatisfiable"),
        ({"minimum": "1"}, "must be a number"),
        ({"enum": [[2**63 + 1]]}, "past 2..53"),
        ({"multipleOf": 0}, "above 0"),
        ({"required": "a"}, "must be an array"),
        ({"$ref": "other.json"}, "is remote"),
        ({"$ref": "#/$defs/none"}, "points at nothing"),
        ({"$ref": "#"}, "satisf"),
        ({"enum": list(range(5000))}, "4096 parts"),
        ({"allOf": [{"patternProperties": {f"^{n}-": {}}} for n in range(17)]}, "16 patterns"),
        ({"description": "x" * 2**18}, "the limit is"),
        ({"const": "\ud800"}, "not JSON"),
        (nested(40), "32 levels"),
        (nested(5000), "32 levels"),
        (chained(1000), "distinct `.ref`s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    for _ in ("worked out", "remembered"):
        with pytest.raises(SchemaError, match=cause):
            json_rule(schema)


def test_annotations_and_a_clients_options_for_llguidance_change_nothing():
    extras = {"title": "x", "format": "colour", "uniqueItems": False, "x-guidance": {"lenient": True}}
    assert json_rule({"type": "string", **extras}) == json_rule({"type": "string"})


def test_a_grammar_is_checked_without_a_vocabulary():
    check_grammar(f"start: <[99999]> value\nvalue: {json_rule(chained(150))}")
    with pytest.raises(SchemaError, match="missing"):
        check_grammar("start: missing")
