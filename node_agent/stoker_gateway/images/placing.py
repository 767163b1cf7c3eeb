"""Gives each image its tokens in the prompt."""

import secrets
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec

from stoker_core.images import Image
from stoker_gateway.backend import Chat, RequestError
from stoker_gateway.refusals import too_long
from stoker_gateway.text.codec import TextCodec

if TYPE_CHECKING:
    from stoker_gateway.images.preparing import Prepared


def place(
    chat: Chat, prepared: Sequence["Prepared"], codec: TextCodec, token_id: int, limit_tokens: int
) -> tuple[list[int], tuple[Image, ...]]:
    """A placeholder that the client typed stays text: it is cut in two, and the halves are tokenized apart."""
    placeholder, cut = codec.token_bytes(token_id).decode(), secrets.token_hex(8)
    text = codec.render(_replaced(chat, placeholder, placeholder[:1] + cut + placeholder[1:]))
    first, *rests = text.split(placeholder)
    if rests and not rests[-1]:
        raise RequestError(400, "The chat template ended the prompt with an image.", param="messages")
    if len(rests) != len(prepared):
        message = f"The chat template left {len(rests)} places for the {len(prepared)} images of `messages`."
        raise RequestError(400, message, param="messages")
    text = first + "".join(placeholder.join(each.texts) + rest for each, rest in zip(prepared, rests, strict=True))

    frames = (frame for each in prepared for frame in each.frames)
    token_ids, images = list[int](), list[Image]()
    for piece in text.split(cut):
        for each in codec.encode_rendered(piece, limit_tokens):
            if each == token_id and (frame := next(frames, None)):
                images.append(msgspec.structs.replace(frame, start=len(token_ids)))
                token_ids += [token_id] * frame.token_count
            else:
                token_ids.append(each)
        if len(token_ids) > limit_tokens:
            raise too_long(f"the prompt has more than the {limit_tokens} tokens that fit")
    return token_ids, tuple(images)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str):
        return value.replace(old, new)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_replaced(vars(value), old, new))
    if isinstance(value, dict):
        return {_replaced(key, old, new): _replaced(each, old, new) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, old, new) for each in value)
    return value
