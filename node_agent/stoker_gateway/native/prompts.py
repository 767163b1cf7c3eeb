"""Tokenizes and hashes prompts, away from the event loop that relays every stream."""

from collections.abc import Iterable, Mapping

from stoker_core.images import Image
from stoker_core.kv_format import KvFormat
from stoker_gateway.backend import Chat, Prompt, RequestError
from stoker_gateway.native.lane import Lane
from stoker_gateway.native.models import ServedModel
from stoker_gateway.routing.index import PromptKeys

MAX_WAITING = 1024  # in each lane
MAX_WAITING_WITH_IMAGES = 64  # each may hold tens of megabytes
LONG_FROM = 32_768  # characters, or token ids


class PromptReader:
    """Long prompts and those with images have threads of their own, so that a short one never waits for them."""

    def __init__(self) -> None:
        waiters = "prompts are waiting to be tokenized"
        self._short = Lane("short-prompt", 2, MAX_WAITING, waiters)
        self._long = Lane("long-prompt", 4, MAX_WAITING, waiters)
        self._pictured = Lane("image-prompt", 4, MAX_WAITING_WITH_IMAGES, waiters)

    async def read(self, model: ServedModel, prompt: Prompt, tenant: str = "") -> PromptKeys:
        pictured = prompt if isinstance(prompt, Chat) and prompt.images else None
        lane = self._pictured if pictured else self._long if _length(prompt) >= LONG_FROM else self._short
        with lane.place():
            fetched = await model.images.fetch(pictured) if pictured else {}
            return await lane.run(_read, model, prompt, fetched, tenant, set(model.kv_formats.values()))


def _length(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        parts = [*prompt.messages, *(tool.declaration for tool in prompt.tools.offered)]
        return sum(len(str(part)) for part in parts)
    return len(prompt)


def _read(
    model: ServedModel, prompt: Prompt, fetched: Mapping[str, bytes], tenant: str, kv_formats: Iterable[KvFormat]
) -> PromptKeys:
    images: tuple[Image, ...] = ()
    if isinstance(prompt, Chat) and prompt.images:
        token_ids, images = model.images.encode(prompt, fetched, model.codec, tenant, model.limit_tokens)
    else:
        token_ids = prompt if isinstance(prompt, list) else model.codec.encode(prompt, model.limit_tokens)
    if not token_ids:
        raise RequestError(400, "The prompt is empty.", param="prompt")
    if min(token_ids) < 0 or max(token_ids) >= model.vocab_size:
        raise RequestError(400, f"The prompt's token ids must be from 0 to {model.vocab_size - 1}.", param="prompt")
    keys = PromptKeys(token_ids, tenant, images)
    if len(token_ids) < model.context_tokens:  # or it is about to be refused
        for kv_format in kv_formats:
            keys.under(kv_format)
    return keys
