"""One model's tokenizer and chat template, built from the contents of its files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer

from stoker_core.errors import StokerError
from stoker_core.spelling import read_spelling
from stoker_gateway.backend import BareText, Chat
from stoker_gateway.chat.choosing import dialect_for
from stoker_gateway.chat.thinking import SWITCHES, Thinking, without_thinking
from stoker_gateway.refusals import invalid, too_long
from stoker_gateway.text.template import ChatTemplate
from stoker_gateway.text.tiktoken_model import END_OF_TURN, KIMI_MODEL_TYPES, tokenizer_from

_SLICE_CHARACTERS = 65_536
_USUAL_CHARACTERS_PER_TOKEN = 5
_TOKENS_ADDED_BY_A_CUT = 32  # at most
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TextCodec:
    """Safe to share between threads."""

    def __init__(self, files: Mapping[str, str]) -> None:
        tokenizer_config = _json_object(files, "tokenizer_config.json")
        self._tokenizer = _load_tokenizer(files, tokenizer_config)
        self.spelling = read_spelling(_decoder_section(self._tokenizer))
        special_tokens = _named_special_tokens(tokenizer_config, _json_object(files, "special_tokens_map.json"))
        _add_declared_tokens(self._tokenizer, tokenizer_config, special_tokens)
        self._template = ChatTemplate(files, tokenizer_config, special_tokens)
        self.takes_chats = self._template.usable

        added_tokens = self._tokenizer.get_added_tokens_decoder()
        self._added_token_ids = frozenset(added_tokens)
        self.special_token_ids = frozenset(token_id for token_id, token in added_tokens.items() if token.special)
        self._bytes_by_token_id: dict[int, bytes] = {}
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        self.dialect = dialect_for(self._template.tool_source, added_ids)
        self.thinking = Thinking.of_model(self._template.tool_source, added_ids)

        eos_token_ids = set(_configured_eos_token_ids(files))
        if "eos_token" in special_tokens:
            eos_token_id = self._tokenizer.token_to_id(special_tokens["eos_token"])
            assert eos_token_id is not None, "named tokens were added above"
            eos_token_ids.add(eos_token_id)
        if _is_kimi(files) and (end_of_turn := self._tokenizer.token_to_id(END_OF_TURN)) is not None:
            eos_token_ids.add(end_of_turn)
        self.eos_token_ids: frozenset[int] = frozenset(eos_token_ids)

    def encode(self, prompt: Chat | str, limit_tokens: int | None = None) -> list[int]:
        """Blocks, but lets other threads run.

        Raises `RequestError` if the chat template cannot render `prompt`, or if it is far over `limit_tokens`.
        """
        if isinstance(prompt, Chat):
            return self.encode_rendered(self.render(prompt), limit_tokens)
        return self._encode(prompt, limit_tokens, adds_tokens=not isinstance(prompt, BareText))

    def encode_rendered(self, text: str, limit_tokens: int | None = None) -> list[int]:
        """A template writes its own BOS, so the tokenizer must not add a second."""
        return self._encode(text, limit_tokens, adds_tokens=False)

    def _encode(self, text: str, limit_tokens: int | None, *, adds_tokens: bool) -> list[int]:
        if limit_tokens is not None and len(text) > max(_SLICE_CHARACTERS, _USUAL_CHARACTERS_PER_TOKEN * limit_tokens):
            self._refuse_if_far_over(text, limit_tokens)
        # The batch call releases the GIL, and its fast form skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=adds_tokens)
        return list(encoding.ids)

    def render(self, chat: Chat) -> str:
        if chat.thinking is not None:
            chat = replace(chat, template_variables=dict.fromkeys(SWITCHES, chat.thinking) | chat.template_variables)
        try:
            chat = self.dialect.prepare(chat)
        except RecursionError:
            raise invalid("messages", "the arguments of a call are nested too deeply") from None
        text = self._template.render(chat)
        return without_thinking(text) if self.thinking and chat.thinking is False else text

    def _refuse_if_far_over(self, text: str, limit_tokens: int) -> None:
        """Count slice by slice: tokenizing megabytes at once takes minutes and gigabytes, only to refuse them."""
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            (encoding,) = self._tokenizer.encode_batch_fast([text[start : start + _SLICE_CHARACTERS]])
            tokens += len(encoding) - _TOKENS_ADDED_BY_A_CUT
            if tokens > limit_tokens:
                raise too_long(f"the prompt has more than the {limit_tokens} tokens that fit")

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary beyond the tokenizer's."""
        data = self._bytes_by_token_id.get(token_id)
        if data is None:
            token = self._tokenizer.id_to_token(token_id) if 0 <= token_id < 2**32 else None
            if token is None:
                return b""
            data = self.spelling.to_bytes(token, added=token_id in self._added_token_ids)
            self._bytes_by_token_id[token_id] = data
        return data


def _is_kimi(files: Mapping[str, str]) -> bool:
    """K2 calls itself DeepSeek-V3 in some configs, but only Kimi has such a vocabulary."""
    model_type = _json_object(files, "config.json").get("model_type")
    return model_type in KIMI_MODEL_TYPES or (model_type == "deepseek_v3" and "tiktoken.model" in files)


def _load_tokenizer(files: Mapping[str, str], tokenizer_config: Mapping[str, Any]) -> Tokenizer:
    if "tokenizer.json" not in files:
        if "tiktoken.model" not in files or not _is_kimi(files):
            raise StokerError("the model has no tokenizer.json")
        with _reading_declared_tokens():
            return tokenizer_from(files["tiktoken.model"], _declared_tokens(tokenizer_config))
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(files["tokenizer.json"])
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise StokerError(f"tokenizer.json cannot be read: {error}") from error
    # Left over from training in some checkpoints; either would change prompts silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _decoder_section(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """The pickled state is that section as JSON, which spares parsing megabytes of vocabulary a second time."""
    decoder: Any = tokenizer.decoder
    return None if decoder is None else dict(json.loads(decoder.__getstate__()))


def _json_object(files: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        content = json.loads(files.get(name, "{}"))
    except ValueError as error:
        raise StokerError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StokerError(f"{name} does not hold a JSON object")
    return content


def _named_special_tokens(tokenizer_config: Mapping[str, Any], tokens_map: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like. The map is the older file, and wins only beside an old config."""
    is_current = "added_tokens_decoder" in tokenizer_config
    entries = {**tokens_map, **tokenizer_config} if is_current else {**tokenizer_config, **tokens_map}
    named = {}
    for name, entry in entries.items():
        match entry:
            case str(content) | {"content": str(content)} if content and name.endswith("_token"):
                named[name] = content
    return named


def _declared_tokens(tokenizer_config: Mapping[str, Any]) -> dict[int, Any]:
    declared = {int(key): entry for key, entry in (tokenizer_config.get("added_tokens_decoder") or {}).items()}
    return dict(sorted(declared.items()))


@contextmanager
def _reading_declared_tokens() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise StokerError(f"tokenizer_config.json has a malformed `added_tokens_decoder`: {error!r}") from error


def _add_declared_tokens(
    tokenizer: Tokenizer, tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> None:
    """Fine-tunes often declare their new tokens in tokenizer_config.json alone."""
    with _reading_declared_tokens():
        for entry in _declared_tokens(tokenizer_config).values():
            if tokenizer.token_to_id(entry["content"]) is None:
                flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
                tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([content for content in special_tokens.values() if content not in added])


def _configured_eos_token_ids(files: Mapping[str, str]) -> Iterator[int]:
    config = _json_object(files, "config.json")
    for section in (_json_object(files, "generation_config.json"), config, config.get("text_config")):
        match section:
            case {"eos_token_id": int(token_id)}:
                yield token_id
            case {"eos_token_id": list(token_ids)}:
                yield from (token_id for token_id in token_ids if isinstance(token_id, int))
