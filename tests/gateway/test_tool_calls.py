"""Answers in each family's format, taken apart into reasoning, text and calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_core.protocol import Finish
from stoker_gateway.backend import joined, joined_calls
from stoker_gateway.chat.parser import CallParser
from support.tool_models import (
    ARGUMENTS,
    CALL,
    CALL_END,
    FAMILIES,
    SECTION,
    SECTION_END,
    answer_to,
    asking,
    codec_of,
    deltas_of,
)

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
AWKWARD = {"city": f'a"}}]\\ </tool_call> {CALL_END} 中', "more": [{"x": None}, 1.5]}
OSLO, SUM = ("weather", {"city": "Oslo"}), ("add", {"a": 1, "exact": True})


def as_json(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def tagged(call):
    return f"<tool_call>\n{as_json(call)}\n</tool_call>"


def kimi(*calls):
    written = (
        f"{CALL}functions.{name}:{n}{ARGUMENTS}{json.dumps(args)}{CALL_END}" for n, (name, args) in enumerate(calls)
    )
    return SECTION + "".join(written) + SECTION_END


# The family, what the model wrote, and the text and calls in it.
SAMPLES = [
    ("hermes", f"Let me see.\n{tagged(OSLO)}\n{tagged(SUM)}", "Let me see.", [OSLO, SUM]),
    ("hermes", tagged(("weather", AWKWARD)) + "\nDone. ", "Done. ", [("weather", AWKWARD)]),
    ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', "", [OSLO]),
    ("hermes", tagged(("weather", '{"city": "Oslo"}')), "", [OSLO]),
    ("hermes", '<tool_call>{"name": "new"}</tool_call>' + tagged(("add", None)), "", [("new", {}), ("add", {})]),
    ("hermes", '<tool_call>{"a": 1, "name": "add", "type": "function", "exact": true}</tool_call>', "", [SUM]),
    ("hermes", " 1 < 2 <tool_cal \n", " 1 < 2 <tool_cal \n", []),
    ("plain", f"<tool_call>[{as_json(OSLO)}, {as_json(SUM)}]</tool_call>", "", [OSLO, SUM]),
    ("plain", "No need.<tool_call>[]</tool_call>", "No need.", []),
    ("granite", f"<|tool_call|>[{as_json(('weather', AWKWARD))}, {as_json(SUM)}]", "", [("weather", AWKWARD), SUM]),
    ("granite", f"<tool_call>[{as_json(OSLO)}]", "", [OSLO]),
    ("granite", f"[{as_json(OSLO)}]", "", [OSLO]),
    ("granite", '[{"name": "Ann"}]', '[{"name": "Ann"}]', []),
    ("kimi", "Sure. " + kimi(OSLO, SUM), "Sure. ", [OSLO, SUM]),
    ("kimi", kimi(("weather", AWKWARD)).replace("\\u4e2d", "中") + "Next", "Next", [("weather", AWKWARD)]),
    ("kimi", f"{SECTION}\n{CALL} add:3 {ARGUMENTS} {CALL_END}\n{SECTION_END}", "", [("add", {})]),
    ("llama3", as_json(("weather", AWKWARD), "parameters"), "", [("weather", AWKWARD)]),
    ("llama3", f"<|python_tag|>{as_json(OSLO, 'parameters')}; {as_json(SUM)}", "", [OSLO, SUM]),
    ("llama3", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
    ("llama3", '{"name": "Ann", "parameters": {}}', '{"name": "Ann", "parameters": {}}', []),
    ("llama3", '{"name": "weather", "mood": "fine"}', '{"name": "weather", "mood": "fine"}', []),
    ("llama4", "[weather(city='Oslo'), add(a=1, exact=true)]", "", [OSLO, SUM]),
    ("llama4", f"[weather(city={AWKWARD['city']!r}, more=({{'x': None}}, 1.5))]", "", [("weather", AWKWARD)]),
    (
        "llama4",
        'So<|python_start|>[new(s="""a"b\n""",), add()]<|python_end|>',
        "So",
        [("new", {"s": 'a"b\n'}), ("add", {})],
    ),
    ("llama4", f"<|python_start|>So.<|python_end|>{as_json(OSLO)}{as_json(SUM)}", "So.", [OSLO, SUM]),
    ("llama4", "[a link](there) and [print(1)]", "[a link](there) and [print(1)]", []),
]
BROKEN = [
    ("hermes", "<tool_call>\nweather Oslo\n</tool_call>", "weather Oslo"),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": Oslo}}</tool_call>', "Oslo"),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"</tool_call>', "Oslo"),
    ("granite", '<|tool_call|>[{"arguments": {"city": "Oslo"}}]', "Oslo"),
    ("kimi", f"{SECTION}{CALL}functions.weather:0 Oslo{CALL_END}{SECTION_END}", "Oslo"),
    ("kimi", f"{SECTION}{CALL}functions.weather:0{ARGUMENTS}{{}} Oslo{CALL_END}{SECTION_END}", "Oslo"),
    ("llama4", "<|python_start|>print(1)<|python_end|>", "print(1)"),
    ("llama3", "<|python_tag|>import os", "import os"),
    ("llama4", "[weather(city=open('/x').read())]", "open('/x').read()"),
]
WRITTEN = [(family, written) for family, written, *_ in SAMPLES + BROKEN]


def parsed(family, pieces):
    parser = CallParser(codec_of(family).dialect, PROMPT)
    outputs = [parser.feed(piece, ended=place == len(pieces)) for place, piece in enumerate(pieces, 1)]
    calls = joined_calls([piece for _, pieces in outputs for piece in pieces])
    return "".join(text for text, _ in outputs), [(c.name, c.arguments) for c in calls], parser.reply.malformed


PROMPT = asking().prompt


@pytest.mark.parametrize(("family", "written", "text", "calls"), SAMPLES)
def test_what_each_family_writes(family, written, text, calls):
    answer = answer_to(family, asking(reasoning_effort="none"), written)
    assert (answer.text, [(call.name, json.loads(call.arguments)) for call in answer.calls]) == (text, calls)
    assert (answer.finish_reason, answer.malformed_call) == ("tool_calls" if calls else "stop", False)
    assert len({call.id for call in answer.calls} - {""}) == len(calls)


@pytest.mark.parametrize(("family", "written", "kept"), BROKEN)
def test_a_broken_call_is_counted_and_what_was_written_reaches_the_client(family, written, kept):
    request = asking(reasoning_effort="none")
    answer = answer_to(family, request, written)
    assert answer.malformed_call
    assert kept in answer.text + "".join(call.arguments for call in answer.calls)
    cut_short = answer_to(family, request, written, Finish.LENGTH)
    assert (cut_short.finish_reason, cut_short.malformed_call) == ("length", False)


@pytest.mark.parametrize(("family", "written"), WRITTEN)
def test_however_it_is_split_and_wherever_it_is_cut_a_stream_adds_up_to_the_whole(family, written):
    whole = parsed(family, [written])
    for offset in range(len(written) + 1):
        head = written[:offset]
        assert parsed(family, [head, written[offset:]]) == whole
        assert parsed(family, [*head, ""]) == parsed(family, [head])


@pytest.mark.parametrize("family", FAMILIES)
@quick
@given(st.data())
def test_so_does_any_jumble_of_calls(family, data):
    samples = [written for each, written in WRITTEN if each[:4] == family[:4]]
    slices = st.builds(
        lambda text, start, n: text[start : start + n], st.sampled_from(samples), *[st.integers(0, 90)] * 2
    )
    pieces = data.draw(st.lists(slices | st.sampled_from([*samples, *FAMILIES[family][0]]), min_size=1, max_size=5))
    assert parsed(family, pieces) == parsed(family, ["".join(pieces)]) == parsed(family, [*"".join(pieces), ""])


@pytest.mark.parametrize("family", ["hermes", "kimi", "llama3"])
def test_arguments_are_streamed_as_they_are_written(family):
    written = {"hermes": tagged(OSLO), "kimi": kimi(OSLO), "llama3": as_json(OSLO)}[family]
    token_ids = codec_of(family).encode_rendered(written)
    deltas = deltas_of(family, asking(reasoning_effort="none"), [[token_id] for token_id in token_ids])
    first, *rest = [piece for delta in deltas for piece in delta.calls]
    assert (first.name, {piece.id for piece in rest}) == ("weather", {""})
    assert [piece.arguments for piece in (first, *rest) if piece.arguments] == list('{"city": "Oslo"}')


def test_without_parallel_calls_the_answer_ends_with_the_first():
    token_ids = codec_of("hermes").encode_rendered(f"{tagged(OSLO)}\n{tagged(SUM)} and more")
    for pieces in ([token_ids], [[token_id] for token_id in token_ids]):
        answer = joined(deltas_of("hermes", asking(parallel_tool_calls=False), pieces))
        assert (answer.text, [call.name for call in answer.calls], answer.finish_reason) == (
            "",
            ["weather"],
            "tool_calls",
        )
    assert answer.usage.completion_tokens < len(token_ids) * 0.6


def test_nothing_is_parsed_when_no_call_is_allowed_or_inside_a_json_answer():
    for request in (asking(tools=[]), asking(tool_choice="none")):
        assert answer_to("plain", request, tagged(OSLO)).text == tagged(OSLO)
    quoted = json.dumps({"example": tagged(OSLO)})
    assert answer_to("plain", asking(response_format={"type": "json_object"}), quoted).text == quoted


@pytest.mark.parametrize(
    ("family", "written", "reasoning", "text", "reasoning_tokens"),
    [
        ("hermes", "<think>\nHm.\n\nSTOP é\n</think>\n\nYes.STOP no", "Hm.\n\nSTOP é", "Yes.", 16),
        ("hermes", "\nYes.", "", "\nYes.", 0),
        ("hermes", "<think>\nHm", "Hm", "", 4),
        ("hermes", "<think>In <tool_call>.</think>Yes.", "In <tool_call>.", "Yes.", 7),
        ("hermes", "<think>Hm.\n" + tagged(OSLO), "Hm.", "", 5),
        ("kimi", " Hm.\n</think>\nYes.", " Hm.\n", "\nYes.", 6),
        ("kimi", "Hm." + kimi(OSLO), "Hm.", "", 3),
    ],
)
def test_reasoning_comes_apart(family, written, reasoning, text, reasoning_tokens):
    token_ids = codec_of(family).encode_rendered(written)
    for offset in range(len(token_ids)):
        answer = joined(deltas_of(family, asking(stop="STOP"), [token_ids[:offset], token_ids[offset:]]))
        assert (answer.reasoning, answer.text, answer.usage.reasoning_tokens) == (reasoning, text, reasoning_tokens)
        assert len(answer.calls) == written.count("Oslo")


def test_stop_strings_wait_for_min_tokens():
    assert answer_to("plain", asking(stop=".", min_tokens=3), "a.b.c.").text == "a.b"
