"""Kimi's vocabulary, which comes as a `tiktoken.model`, turned into the byte-level BPE that it amounts to."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from stoker_core.errors import StokerError
from stoker_core.spelling import BYTE_BY_CHARACTER

KIMI_MODEL_TYPES = ("kimi_k25", "kimi_k2")
END_OF_TURN = "<|im_end|>"  # which its configs leave out of their end tokens

# How text is split is not in the file, but in the Python that is published with it.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def tokenizer_from(ranks_text: str, declared: Mapping[int, Mapping[str, Any]]) -> Tokenizer:
    """`declared` are the special tokens, by id."""
    ranks = _read_ranks(ranks_text)
    # tiktoken joins whichever two neighbours make the token of lowest rank, however that token was first made.
    merges = sorted(
        (rank, ranks[token[:cut]], token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    )
    vocabulary = ranks | {entry["content"]: token_id for token_id, entry in declared.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, [merge[2:] for merge in merges], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(entry["content"], normalized=False, special=bool(entry.get("special")))
            for entry in declared.values()
        ]
    )
    return tokenizer


def _read_ranks(text: str) -> dict[str, int]:
    spelling = {byte: character for character, byte in BYTE_BY_CHARACTER.items()}
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[b64decode(token, validate=True).decode("latin-1").translate(spelling)] = int(rank)
        except ValueError:
            raise StokerError(f"line {number} of tiktoken.model is not a token in base64 and its rank") from None
    if not ranks.keys() >= BYTE_BY_CHARACTER.keys() or sorted(ranks.values()) != list(range(len(ranks))):
        raise StokerError("tiktoken.model is incomplete: it must rank every byte, and skip no rank")
    return ranks
