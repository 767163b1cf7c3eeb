"""A prompt as routing sees it, with no tokenizer: every four bytes of its text stand for a token."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

import msgspec

from stoker_core.kv_format import KvFormat
from stoker_gateway.backend import Chat, Prompt
from stoker_gateway.routing.index import PromptKeys

_BYTES_PER_TOKEN = 4


def outline(prompt: Prompt, tenant: str, most_tokens: int, kv_format: KvFormat | None) -> PromptKeys:
    """Blocks. It is cut to `most_tokens`, since only the server can say that a prompt is too long."""
    if isinstance(prompt, list):
        token_ids = [token_id % 2**32 for token_id in prompt[:most_tokens]]
    else:
        text = b"\0".join(_parts(prompt)) if isinstance(prompt, Chat) else prompt.encode(errors="replace")
        token_ids = array("I", text[: min(most_tokens, len(text) // _BYTES_PER_TOKEN) * _BYTES_PER_TOKEN]).tolist()
    keys = PromptKeys(token_ids or [0], tenant)
    if kv_format:
        keys.under(kv_format)
    return keys


def _parts(chat: Chat) -> Iterator[bytes]:
    """In the order of most templates, so that a conversation's next turn begins as this one does."""
    images = iter(chat.images)
    for tool in chat.tools.offered:
        yield msgspec.json.encode(tool.declaration)
    for message in chat.messages:
        yield message["role"].encode()
        content = message["content"]
        for part in content if isinstance(content, list) else [{"text": content}]:
            if "text" in part:
                yield part["text"].encode(errors="replace")
            else:
                yield blake2b(next(images).url.encode(errors="replace")).digest()
        if calls := message.get("tool_calls"):
            yield msgspec.json.encode(calls)
