"""Reads a file of prompts or conversations into the token ids that a draft head is trained on."""

import codecs
import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from stoker_core.errors import StokerError
from stoker_core.training import Example
from stoker_core.words import counted
from stoker_gateway.backend import Chat, RequestError
from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.openai_api.parsing import read_chat
from stoker_gateway.openai_api.schema import ChatBody
from stoker_gateway.text.codec import TextCodec

MAX_LINE_CHARACTERS = 2**20
MAX_LINES = 1_000_000
MAX_TOKENS = 50_000_000
MOST_HELD_OUT = 200  # by default

_OBJECT, _CHAT = msgspec.json.Decoder(dict[str, Any]), msgspec.json.Decoder(ChatBody)
_CHAT_FIELDS = ("messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "thinking")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class ExamplesError(StokerError):
    """The file cannot be trained on."""


class _Turn(msgspec.Struct):
    role: str = msgspec.field(name="from")
    value: str


@dataclass(frozen=True)
class Examples:
    kept: list[Example]  # in the file's order, each once
    too_long_lines: list[int]

    def split(self, held_out: int | None, seed: int) -> tuple[list[Example], list[Example]]:
        """Those to train on, and the held-out prompts, none of which is among the first."""
        prompts = sorted(
            {example.prompt for example in self.kept},
            key=lambda prompt: hashlib.sha256(msgspec.json.encode([seed, prompt])).digest(),
        )
        count = held_out or min(MOST_HELD_OUT, max(1, len(prompts) // 20))
        if len(prompts) <= count:
            why = (
                f", and --max-tokens leaves out {counted(len(self.too_long_lines), 'line')}"
                if self.too_long_lines
                else ""
            )
            raise ExamplesError(
                f"holding {count:,} out takes at least {count + 1:,} different prompts; there are {len(prompts):,}{why}"
            )
        aside = set(prompts[:count])
        return [each for each in self.kept if each.prompt not in aside], [Example(each) for each in prompts[:count]]


class ExampleReader:
    def __init__(self, codec: TextCodec, vocab_size: int, max_tokens: int, raw: bool) -> None:
        """With `raw`, or with no chat template, a bare prompt is text to continue. Else it is a user's message."""
        self._codec, self._vocab_size, self._max_tokens = codec, vocab_size, max_tokens
        self._raw = raw or not codec.takes_chats

    def read(self, path: Path) -> Examples:
        """Raises `ExamplesError`."""
        kept, too_long_lines, tokens = dict[Example, None](), list[int](), 0
        is_json = True if path.suffix.lower() in _JSON_SUFFIXES else None
        for number, line in _lines(path):
            try:
                is_json = _is_json(line, is_json)
                example = self._tokenized(_of_json(line) if is_json else line)
                if example and (tokens := tokens + len(example.prompt) + len(example.answer)) > MAX_TOKENS:
                    raise ValueError(f"the file has over {MAX_TOKENS:,} tokens; train on the lines before this one")
            except (ValueError, RequestError) as error:
                raise ExamplesError(f"{path}, line {number}: {error}") from None
            if example:
                kept[example] = None
            else:
                too_long_lines.append(number)
        return Examples(list(kept), too_long_lines)

    def _tokenized(self, given: Chat | str) -> Example | None:
        """None if the prompt leaves no room for an answer."""
        if isinstance(given, str) and not self._raw:
            given = Chat([{"role": "user", "content": given}])
        asked, answer = given, list[int]()
        if isinstance(given, Chat) and given.messages[-1]["role"] == "assistant":
            if len(given.messages) == 1:
                raise ValueError("nothing comes before the assistant's message")
            asked = replace(given, messages=given.messages[:-1])
            if given.messages[-1]["content"] or given.messages[-1].get("tool_calls"):
                answer = self._last_answer(asked, given)
        prompt = self._codec.encode(asked)
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if (highest := max(prompt + answer)) >= self._vocab_size:
            raise ValueError(f"it has token {highest}, which the tokenizer knows and the model does not")
        room = self._max_tokens - len(prompt)
        return Example(tuple(prompt), tuple(answer[:room])) if room >= 2 else None

    def _last_answer(self, asked: Chat, answered: Chat) -> list[int]:
        """As the template spells it, calls and reasoning included, up to the token that ends the turn."""
        before, whole = self._codec.render(asked), self._codec.render(answered)
        shared = os.path.commonprefix([before, whole])  # noqa: RUF071 (they are texts, not paths)
        tokens = self._codec.encode_rendered(whole[len(shared) :])
        ends = (index + 1 for index, token in enumerate(tokens) if token in self._codec.eos_token_ids)
        return tokens[: next(ends, None)]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    number = 0
    try:
        with path.open("rb") as file:
            wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8", errors="surrogateescape")
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if number > MAX_LINES or len(line) > MAX_LINE_CHARACTERS:
                    limits = f"{MAX_LINES:,} lines of {MAX_LINE_CHARACTERS:,} characters"
                    raise ExamplesError(f"{path}, line {number}: a file may have at most {limits}")
                if b"\0" in line.encode():
                    raise UnicodeError
                if line := line.lstrip("\ufeff").rstrip():  # files that were joined each bring their own mark
                    yield number, line
    except UnicodeError:
        raise ExamplesError(f"{path}, line {max(1, number)}: it is not text in UTF-8; save the file as that") from None
    except OSError as error:
        raise ExamplesError(f"cannot read {path}: {error.strerror}") from None


def _is_json(line: str, so_far: bool | None) -> bool:
    """The first line decides, if the file's name has not. JSON that was taken for prompts would train in silence."""
    packed = "".join(line[:200].split())
    looks_so = packed in ("{", "[", "[{") or packed.startswith(('{"', '[{"'))
    if looks_so and so_far is False:
        raise ValueError("it looks like JSON, but the first line does not; use JSON on every line or on none")
    return looks_so if so_far is None else so_far


def _of_json(line: str) -> Chat | str:
    try:
        fields = _OBJECT.decode(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"each line must be one whole JSON object ({str(error)[:200]})") from None
    if fields.get("messages") is None and (turns := fields.get("conversations")) is not None:
        try:
            turns = msgspec.convert(turns, list[_Turn])
        except ValueError as error:
            raise ValueError(f"each of `conversations` needs the strings `from` and `value` ({error})") from None
        fields["messages"] = [
            {"role": _SHAREGPT_ROLES.get(each.role, each.role), "content": each.value} for each in turns
        ]
    if fields.get("messages") is not None:
        body = {name: fields[name] for name in _CHAT_FIELDS if name in fields}
        chat = read_chat(decode_body(msgspec.json.encode(body | {"model": ""}), _CHAT))
        if chat.images:
            raise ValueError("it has an image, and a head is trained on text only")
        return chat
    if not isinstance(prompt := fields.get("prompt"), str) or not prompt.strip():
        raise ValueError("it needs `messages`, `conversations`, or some text in `prompt`")
    return prompt
