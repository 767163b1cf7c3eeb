"""What each token spells, read from a model's text files without building its tokenizer."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

from stoker_core.spelling import read_spelling

_NO_TEXT = b"\xff"  # llguidance's mark for a token that only `<[id]>` matches; no UTF-8 text has this byte


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # the second is a unigram model's


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []
    decoder: dict[str, Any] | None = None


class _Spellings:
    """As `TokenizerWrapper` wants them."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance encodes text only to force tokens, which is turned off


def grammar_tokenizer(files: Mapping[str, str], vocab_size: int) -> LLTokenizer:
    """Its end token is `vocab_size`, which no model draws: each request has its own stop tokens to put in its place."""
    texts = {token_id: text for token_id, text in token_texts(files).items() if not text.startswith(_NO_TEXT)}
    tokens = [texts.get(token_id) or _NO_TEXT + b"[%d]" % token_id for token_id in range(vocab_size + 1)]
    tokens[vocab_size] = _NO_TEXT + b"[end]"
    return LLTokenizer(TokenizerWrapper(_Spellings(tokens)))


def token_texts(files: Mapping[str, str]) -> dict[int, bytes]:
    """By id, without the added tokens."""
    if "tokenizer.json" not in files:
        lines = (line.split() for line in files["tiktoken.model"].splitlines() if line.strip())
        return {int(rank): b64decode(token) for token, rank in lines}
    file = msgspec.json.decode(files["tokenizer.json"], type=_TokenizerFile)
    vocab, spelling = file.model.vocab, read_spelling(file.decoder)
    ids = vocab if isinstance(vocab, dict) else {token: token_id for token_id, (token, _) in enumerate(vocab)}
    added = {each["content"] for each in file.added_tokens} | _named_tokens(files)
    return {token_id: spelling.to_bytes(token, added=False) for token, token_id in ids.items() if token not in added}


def _named_tokens(files: Mapping[str, str]) -> set[str]:
    """`unk_token` and the like, which a gateway leaves out of an answer even if tokenizer.json does not add them."""
    named = set()
    for file_name in ("tokenizer_config.json", "special_tokens_map.json"):
        for name, entry in msgspec.json.decode(files.get(file_name, "{}"), type=dict).items():
            match entry:
                case str(content) | {"content": str(content)} if name.endswith("_token"):
                    named.add(content)
    return named
