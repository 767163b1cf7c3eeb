import json
import random

import pytest

from stoker_console import examples
from stoker_console.examples import ExampleReader, ExamplesError
from stoker_core.training import Example
from stoker_gateway.text.codec import TextCodec
from support.text_models import sentencepiece_files

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>\n{% endfor %}assistant:"
CODEC = TextCodec(sentencepiece_files(chat_template=TEMPLATE))
ASKED = Example(tuple(CODEC.encode_rendered("user:thé cat</s>\nassistant:")))
ANSWERED = Example(ASKED.prompt, tuple(CODEC.encode_rendered("a hat</s>")))
USER, ASSISTANT = {"role": "user", "content": "thé cat"}, {"role": "assistant", "content": "a hat"}


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts", codec=CODEC, vocab_size=1000, max_tokens=100, raw=False):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return ExampleReader(codec, vocab_size, max_tokens, raw).read(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "thé cat", "id": 4}, ASKED),
        ({"messages": [USER], "model": None, "temperature": 9}, ASKED),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "thé cat"}]}]}, ASKED),
        ({"messages": [USER, {"role": "assistant", "content": ""}]}, ASKED),
        ({"messages": [USER, ASSISTANT]}, ANSWERED),
        ({"conversations": [{"from": "human", "value": "thé cat"}, {"from": "gpt", "value": "a hat"}]}, ANSWERED),
    ],
)
def test_each_form_of_a_line(read, fields, expected):
    assert read(json.dumps(fields)).kept == [expected]


def test_tools_are_in_the_prompt_and_calls_in_the_answer(read):
    tools, call = [{"function": {"name": "feed"}}], {"function": {"name": "feed", "arguments": {"what": "fish"}}}
    line = {"messages": [USER, {"role": "assistant", "tool_calls": [call]}], "tools": tools}
    (example,) = read(json.dumps(line), max_tokens=2000).kept
    prompt, answer = (b"".join(map(CODEC.token_bytes, each)) for each in (example.prompt, example.answer))
    assert b"feed" in prompt and b"fish" not in prompt
    assert b"fish" in answer and answer.endswith(b"</s>")


@pytest.mark.parametrize("line", ["thé cat", '{"prompt": "thé cat"}'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_blank_lines_and_repeats_change_nothing(read, line, encoding, ending):
    assert read(ending.join(["", line + " ", " ", line]).encode(encoding)).kept == [ASKED]


def test_a_prompt_is_continued_as_it_is_if_asked_or_with_no_template(read):
    expected = [Example(tuple(CODEC.encode("  the cat")))]
    assert read("  the cat\n", raw=True).kept == expected
    assert read("  the cat\n", codec=TextCodec(sentencepiece_files())).kept == expected


def test_long_prompts_are_left_out_by_line_and_long_answers_cut(read):
    lines = [{"prompt": "x" * 200}, {"messages": [USER, ASSISTANT]}, {"prompt": "y" * 200}]
    got = read("\n".join(map(json.dumps, lines)), max_tokens=len(ASKED.prompt) + 2)
    assert (got.kept, got.too_long_lines) == ([Example(ASKED.prompt, ANSWERED.answer[:2])], [1, 3])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "one whole JSON object"),
        (b"a sentence", "one whole JSON object"),
        (b'[{"prompt": "a"}]', "one whole JSON object"),
        (b'{"a": ' + b"[" * 100_000, "one whole JSON object"),
        (b'{"question": "a"}', "needs `messages`"),
        (b'{"prompt": " "}', "needs `messages`"),
        (b'{"messages": []}', "Invalid `messages`"),
        (b'{"messages": [{"role": "robot"}]}', r"messages\[0\].role"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "nothing comes before"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}]}', "an image"),
        (b'{"conversations": [{"from": "human"}]}', "`from` and `value`"),
        (b'{"prompt": "th\xe9"}', "not text in UTF-8"),
        (b"a\0b\0", "not text in UTF-8"),
        (b"x" * (2**20 + 1), "at most"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(ExamplesError, match=f"prompts, line 3: .*{cause}"):
        read(b'{"prompt": "a"}\n\n' + line + b"\n")


def test_json_is_never_taken_for_prompts(read):
    with pytest.raises(ExamplesError, match="line 2: it looks like JSON"):
        read('My prompts\n{"prompt": "a"}')
    with pytest.raises(ExamplesError, match="line 1: each line must be one whole JSON object"):
        read(json.dumps([{"prompt": "a"}], indent=2))
    with pytest.raises(ExamplesError, match="line 1: each line must be one whole JSON object"):
        read("{'prompt': 'a'}", name="prompts.jsonl")


def test_bounds_and_missing_files(read, monkeypatch, tmp_path):
    with pytest.raises(ExamplesError, match=r"line 1: it has token \d+"):
        read("a", vocab_size=100)
    with pytest.raises(ExamplesError, match=r"cannot read .*: Is a directory"):
        ExampleReader(CODEC, 1000, 100, raw=False).read(tmp_path)
    with pytest.raises(ExamplesError, match="at least 2 different prompts; there are 0"):
        read("\n").split(None, 0)
    monkeypatch.setattr(examples, "MAX_TOKENS", 2 * len(ASKED.prompt))
    with pytest.raises(ExamplesError, match="line 3: the file has over"):
        read("thé cat\n" * 3)


def test_no_held_out_prompt_is_trained_on(read):
    turns = [[{"role": "user", "content": str(n % 40)}, {"role": "assistant", "content": str(n)}] for n in range(120)]
    got = read("\n".join(json.dumps({"messages": each}) for each in turns))
    training, held_out = got.split(None, 0)
    assert (len(training), len(held_out)) == (114, 2)
    assert not any(each.answer for each in held_out)
    assert {each.prompt for each in training}.isdisjoint(each.prompt for each in held_out)
    assert got.split(None, 0)[1] == held_out != got.split(None, 1)[1]


def test_a_damaged_file_is_read_or_refused_by_line(read):
    chance, whole = random.Random(0), json.dumps({"messages": [USER, ASSISTANT], "tools": []}).encode()
    refused = 0
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(chance.randrange(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(b'{}[]",:\\\n\0\xff a1')
        try:
            assert all(each.prompt for each in read(bytes(data), name="chats.jsonl").kept)
        except ExamplesError as error:
            assert ", line " in str(error)
            refused += 1
    assert 0 < refused < 300
