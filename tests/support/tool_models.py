"""Byte-level vocabularies with each family's markers, and short templates that print calls as that family's do."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stoker_core.protocol import Finish
from stoker_gateway.backend import Placement, joined
from stoker_gateway.dispatch.flight import Tokens
from stoker_gateway.native.answer import Answer
from stoker_gateway.openai_api.parsing import parse_chat
from stoker_gateway.text.codec import TextCodec
from support.checkpoints import END_OF_TURN

SECTION, SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS, CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}"
_LLAMA_CALL = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
FAMILIES = {
    "kimi": (
        [SECTION, SECTION_END, CALL, ARGUMENTS, CALL_END, "<think>", "</think>"],
        "{% if tools %}tool_declare: {{ tools_ts_str }}<|end|>{% endif %}"
        "{% for m in messages %}{{ m.name or m.role }}: "
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{SECTION}{{% for c in m.tool_calls %}}"
        f"{CALL}{{{{ c.id }}}}{ARGUMENTS}{{{{ c.function.arguments }}}}{CALL_END}"
        f"{{% endfor %}}{SECTION_END}{{% endif %}}<|end|>{{% endfor %}}"
        "assistant: <think>{% if thinking is false %}</think>{% endif %}",
    ),
    "hermes": (
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        _TOOLS + "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
        "{{ '\n' if m.content or not loop.first }}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
        "{% endfor %}<|end|>{% endfor %}assistant: {{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
    ),
    "granite": (
        ["<|tool_call|>"],
        _TOOLS
        + "{# <|tool_call|> #}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: ",
    ),
    "llama3": (
        ["<|python_tag|>"],
        _TOOLS + "{# <|start_header_id|> #}{% for m in messages %}{{ m.role }}: {% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}{% set c = m.tool_calls[0] %}"
        + _LLAMA_CALL
        + "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}assistant: ",
    ),
    "llama4": (
        ["<|python_start|>", "<|python_end|>"],
        _TOOLS + "{# <|header_start|> #}{% for m in messages %}{{ m.role }}: "
        "{{ '<|python_start|>' ~ m.content ~ '<|python_end|>' if m.tool_calls else m.content }}"
        "{% for c in m.tool_calls %}" + _LLAMA_CALL + "{% endfor %}<|end|>{% endfor %}assistant: ",
    ),
    "plain": ([], "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "),
}


def function(name, properties, **fields):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


TOOLS = [
    function("weather", {"city": {"type": "string", "maxLength": 12}}),
    function("add", {"a": {"type": "integer", "minimum": 0, "maximum": 99}, "exact": {"type": "boolean"}}),
]


@cache
def files_of(family):
    """They fit a tiny checkpoint."""
    markers, template = FAMILIES[family]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", *markers])
    config = {"eos_token": "<|end|>", "chat_template": template}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}


@cache
def codec_of(family):
    return TextCodec(files_of(family))


def asking(**fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": TOOLS} | fields
    return parse_chat(json.dumps(body).encode(), "id", None).generation


def deltas_of(family, request, pieces, finish=Finish.STOP):
    """What a gateway makes of an answer that a worker sends as these lists of token ids."""
    codec = codec_of(family)
    answer, deltas = Answer(codec, request, codec.encode(request.prompt)), []
    last = [END_OF_TURN] if finish is Finish.STOP else []
    for token_ids, ending in [*((piece, None) for piece in pieces[:-1]), (pieces[-1] + last, finish)]:
        deltas.append(answer.extend(Tokens(token_ids, None, ending, 0, Placement("p", "d"))))
        if deltas[-1].finish_reason:
            break
    return deltas


def answer_to(family, request, text, finish=Finish.STOP):
    return joined(deltas_of(family, request, [codec_of(family).encode_rendered(text)], finish))
