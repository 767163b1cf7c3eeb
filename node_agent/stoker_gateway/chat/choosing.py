"""Which format a model's tool calls have. Its template says: a fine-tune keeps its base's name, not its habits."""

from collections.abc import Mapping

from stoker_gateway.chat.dialect import Dialect
from stoker_gateway.chat.kimi import SECTION, Kimi
from stoker_gateway.chat.llama import Llama3, Llama4
from stoker_gateway.chat.tagged import GRANITE_OPEN, OPEN, Granite, Hermes, Instructed

_XML_ARGUMENTS = ("<function=", "<arg_key>", "<invoke name=")  # inside the same tag as Hermes's JSON


def dialect_for(template: str, added_tokens: Mapping[str, int]) -> Dialect:
    return _family_of(template)(added_tokens, template)


def _family_of(template: str) -> type[Dialect]:
    if "tools" not in template or any(mark in template for mark in _XML_ARGUMENTS):
        return Instructed
    if SECTION in template:
        return Kimi
    if OPEN in template and "tool_calls" in template:
        return Hermes
    if GRANITE_OPEN in template:
        return Granite
    if "<|start_header_id|>" in template and '"parameters"' in template:  # fine-tunes keep the headers alone
        return Llama3
    return Llama4 if "<|header_start|>" in template else Instructed
