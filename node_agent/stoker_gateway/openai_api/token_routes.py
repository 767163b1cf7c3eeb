"""`/tokenize` and `/detokenize`, in the shape that vLLM's clients use."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from stoker_core.launch import json_response
from stoker_gateway.backend import BareText, Chat, Vocabulary
from stoker_gateway.openai_api.bodies import read_body
from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.openai_api.parsing import read_chat
from stoker_gateway.openai_api.routes import CallerOf
from stoker_gateway.openai_api.schema import ChatBody, TokenId
from stoker_gateway.openai_api.unsupported import refuse_unsupported_fields
from stoker_gateway.refusals import invalid

MAX_SPELLED_TOKENS = 2**20


class _Tokenize(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: msgspec.Raw = msgspec.Raw(b"null")
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _TokenizedChat(ChatBody, kw_only=True):
    model: str | None = None  # type: ignore[assignment]


class _Detokenize(Struct):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_SPELLED_TOKENS)]
    model: str | None = None


_TOKENIZE, _CHAT = msgspec.json.Decoder(_Tokenize), msgspec.json.Decoder(_TokenizedChat)
_DETOKENIZE = msgspec.json.Decoder(_Detokenize)


def add_token_routes(
    app: web.Application, vocabulary: Vocabulary, caller_of: CallerOf, models: Sequence[str], aliases: Mapping[str, str]
) -> None:
    def model_named(name: str | None) -> str:
        if name is None and len(models) > 1:
            raise invalid("model", "it is required, since this fleet serves several")
        return models[0] if name is None else aliases.get(name, name)

    async def tokenize(request: web.Request) -> web.Response:
        raw_body = await read_body(request)
        body = decode_body(raw_body, _TOKENIZE)
        model = model_named(body.model)
        token_ids, limit_tokens = await vocabulary.tokenize(
            model, _prompt_of(body, raw_body), caller_of(request).cache_tenant
        )
        pieces = None
        if body.return_token_strs:
            pieces = [piece.decode(errors="replace") for piece in await vocabulary.spell(model, token_ids)]
        answer = {"count": len(token_ids), "max_model_len": limit_tokens, "tokens": token_ids, "token_strs": pieces}
        return json_response(answer)

    async def detokenize(request: web.Request) -> web.Response:
        body = decode_body(await read_body(request), _DETOKENIZE)
        pieces = await vocabulary.spell(model_named(body.model), body.tokens)
        return json_response({"prompt": b"".join(pieces).decode(errors="replace")})

    for prefix in ("", "/v1"):
        app.router.add_post(f"{prefix}/tokenize", tokenize)
        app.router.add_post(f"{prefix}/detokenize", detokenize)


def _prompt_of(body: _Tokenize, raw_body: bytes) -> Chat | str:
    if (body.prompt is None) == (body.messages == msgspec.Raw(b"null")):
        raise invalid("prompt", "send either it or `messages`")
    if body.prompt is not None:
        return BareText(body.prompt) if body.add_special_tokens is False else body.prompt
    refuse_unsupported_fields(raw_body, is_chat=True)
    return read_chat(decode_body(raw_body, _CHAT))
