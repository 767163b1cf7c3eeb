import json
import subprocess
import sys
import threading

import pytest
from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stoker_core.errors import StokerError
from stoker_gateway.backend import Chat, RequestError
from stoker_gateway.text.codec import TextCodec
from support.text_models import sentencepiece_files, sentencepiece_tokenizer, smollm_files

TEXTS = ["", "the cat", "  two  spaces\n\ttab ", "中文 and 👩‍👩‍👧", "<|im_start|>user</s> 1234", "é\x00"]
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Is 中 <b> & 'c'?", "name": "ann"},
    {"role": "assistant", "content": "<think>hm</think>\nYes."},
    {"role": "user", "content": "Why?"},
]
TEMPLATES = {
    "headers": """{{- bos_token }}
{%- if date is not defined %}{% set date = strftime_now("%C") %}{% endif %}
{%- if messages[0].role == "system" %}
    {%- set system = messages[0].content | trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
[{{ date }}] {{ system }} {{ "tools" if tools is not none }}
{% for message in messages %}
    {% if message.role == "user" %}
{{ message | tojson }}{{ message | tojson(indent=2, sort_keys=true) }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
""",
    "thinking": """{%- set state = namespace(last_user=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role != "user" %}{% continue %}{% endif %}
    {%- set state.last_user = messages | length - loop.index %}
    {%- break %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == "assistant" and loop.index0 < state.last_user %}
        {%- generation %}{{ message.content.split("</think>")[-1].lstrip("\\n") }}{% endgeneration %}
    {%- else %}{{ dict(text=message.content) | tojson(ensure_ascii=true, separators=(",", ":")) }}{% endif %}
{%- endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}""",
}


def load_reference(files, folder, loader=PreTrainedTokenizerFast):
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    return loader.from_pretrained(folder)


def reference_chat_ids(reference, messages, **variables):
    return reference.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]


def rendered(files, chat):
    return sentencepiece_tokenizer().decode(TextCodec(files).encode(chat))


@pytest.fixture(scope="module")
def smollm():
    return TextCodec(smollm_files())


def test_smollm_prompts_get_the_ids_that_transformers_gives(smollm, tmp_path):
    reference = load_reference(smollm_files(), tmp_path, AutoTokenizer)
    assert [smollm.encode(text) for text in TEXTS] == [reference(text).input_ids for text in TEXTS]
    for messages in (CONVERSATION, CONVERSATION[1:2]):
        assert smollm.encode(Chat(messages)) == reference_chat_ids(reference, messages)
    assert smollm.eos_token_ids == {2}


def test_the_pre_tokenizer_is_the_one_in_tokenizer_json(smollm, tmp_path):
    # AutoTokenizer swaps in GPT-2's, which splits white space before a digit differently from the model's own.
    text = "steps:\n\n1.  2"
    assert smollm.encode(text) == load_reference(smollm_files(), tmp_path)(text).input_ids


def test_sentencepiece_prompts_get_the_ids_that_transformers_gives(tmp_path):
    files = sentencepiece_files()
    codec, reference = TextCodec(files), load_reference(files, tmp_path)
    assert [codec.encode(text) for text in TEXTS] == [reference(text).input_ids for text in TEXTS]


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False, "date": "today"}])
@pytest.mark.parametrize("template", TEMPLATES)
def test_templates_render_as_in_transformers(template, variables, tmp_path):
    files = sentencepiece_files(chat_template=TEMPLATES[template], bos_token={"content": "<s>", "__type": "AddedToken"})
    expected = reference_chat_ids(load_reference(files, tmp_path), CONVERSATION, **variables)
    assert TextCodec(files).encode(Chat(CONVERSATION, variables)) == expected


def test_tokens_declared_outside_tokenizer_json_get_the_ids_that_transformers_gives(tmp_path):
    next_id = sentencepiece_tokenizer().get_vocab_size()
    declared = {str(next_id): {"content": "<turn>", "special": True, "normalized": False}}
    files = sentencepiece_files(added_tokens_decoder=declared, eos_token="<turn>")
    codec = TextCodec(files)
    assert codec.encode("the<turn>cat") == load_reference(files, tmp_path)("the<turn>cat").input_ids
    assert codec.eos_token_ids == {next_id}


@pytest.mark.parametrize(
    "files",
    [
        sentencepiece_files(chat_template="wrong") | {"chat_template.jinja": "right"},
        sentencepiece_files() | {"chat_template.json": '{"chat_template": "right"}'},
        sentencepiece_files(
            chat_template=[{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": "right"}]
        ),
        sentencepiece_files(chat_template="{{ 'right' if pad_token == '<unk>' }}")
        | {"special_tokens_map.json": '{"pad_token": {"content": "<unk>"}}'},
    ],
)
def test_the_template_and_its_tokens_are_found_wherever_checkpoints_keep_them(files):
    assert rendered(files, Chat(CONVERSATION)) == "right"


def test_template_variables_cannot_replace_the_messages():
    files = sentencepiece_files(chat_template="{{ messages[-1].content }}")
    assert rendered(files, Chat(CONVERSATION, {"messages": [{"content": "other"}], "self": 1})) == "Why?"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (sentencepiece_files(), "no chat template"),
        (sentencepiece_files(chat_template="{% for %}"), "broken"),
        (sentencepiece_files(chat_template="{% break %}"), "broken"),
        (sentencepiece_files(chat_template=[{"name": "rag", "template": "x"}]), "default"),
        (sentencepiece_files() | {"chat_template.json": "{"}, "broken"),
        (sentencepiece_files(chat_template="{{ raise_exception('Roles must alternate') }}"), "Roles must alternate"),
        (sentencepiece_files(chat_template="{{ messages[0].content + 1 }}"), "rejected"),
        (sentencepiece_files(chat_template="{{ messages.append(1) }}"), "unsafe"),
        (sentencepiece_files(chat_template="{{ messages.__class__.__name__ }}"), "unsafe"),
    ],
)
def test_a_template_that_cannot_render_fails_chat_requests_only(files, reason):
    codec = TextCodec(files)
    with pytest.raises(RequestError, match=reason) as raised:
        codec.encode(Chat(CONVERSATION))
    assert (raised.value.status, raised.value.param) == (400, "messages")
    assert codec.encode("the") == sentencepiece_tokenizer().encode("the").ids


def test_missing_broken_or_unsupported_files_are_named():
    word_piece = sentencepiece_tokenizer()
    word_piece.decoder = decoders.WordPiece()
    good = sentencepiece_files()
    for files, name in [
        ({}, "tokenizer.json"),
        ({"tokenizer.json": good["tokenizer.json"][:500]}, "tokenizer.json"),
        ({"tokenizer.json": word_piece.to_str()}, "tokenizer.json has a WordPiece"),
        (good | {"generation_config.json": "{"}, "generation_config.json"),
        (good | {"tokenizer_config.json": "[]"}, "tokenizer_config.json"),
        (sentencepiece_files(added_tokens_decoder={"7": {}}), "tokenizer_config.json"),
    ]:
        with pytest.raises(StokerError, match=name):
            TextCodec(files)


def test_end_tokens_are_gathered_from_every_file():
    files = sentencepiece_files() | {
        "generation_config.json": json.dumps({"eos_token_id": [10, 11]}),
        "config.json": json.dumps({"eos_token_id": 0, "text_config": {"eos_token_id": 12}}),
    }
    assert TextCodec(files).eos_token_ids == {0, 2, 10, 11, 12}


def test_saved_truncation_and_padding_are_ignored():
    tokenizer = sentencepiece_tokenizer()
    expected = tokenizer.encode("the cat " * 5).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    assert TextCodec({"tokenizer.json": tokenizer.to_str()}).encode("the cat " * 5) == expected


def test_token_bytes_join_to_the_text(smollm):
    text = "naïve 中文\n👩‍👩‍👧 \xad\x7f<|im_end|>"
    assert b"".join(map(smollm.token_bytes, smollm.encode(text))) == text.encode()
    codec = TextCodec(sentencepiece_files())
    assert b"".join(map(codec.token_bytes, codec.encode(text))) == b"<s> " + text.encode()
    assert [smollm.token_bytes(token_id) for token_id in (49152, 2**40, -1)] == [b"", b"", b""]


def test_other_threads_run_while_a_long_prompt_is_encoded(smollm):
    # With forced switches off, this thread can resume before the encoder ends only if the encoder gives up the GIL.
    results = []
    encoder = threading.Thread(target=lambda: results.append(smollm.encode("the cat sat " * 50_000)))
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        encoder.start()
        resumed_early = not results
        encoder.join()
    finally:
        sys.setswitchinterval(interval_s)
    assert resumed_early
    assert len(results[0]) == 150_001


def test_the_text_package_loads_neither_torch_nor_transformers():
    code = "import sys, stoker_gateway.text.stream; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
