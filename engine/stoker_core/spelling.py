"""How a vocabulary writes bytes, read from the `decoder` section of tokenizer.json.

`tokenizers` only decodes to whole strings, with replacement characters already in place. Streams and log-probabilities
need the bytes of a single token, which may be part of a character.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stoker_core.errors import StokerError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Visible Latin-1 bytes stand for themselves; the rest take the code points from 256 up, in order."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    stand_ins = {byte: 256 + rank for rank, byte in enumerate(hidden)}
    return {chr(stand_ins.get(byte, byte)): byte for byte in range(256)}


BYTE_BY_CHARACTER = _byte_level_alphabet()


@dataclass(frozen=True)
class Spelling:
    byte_level: bool = False  # every character of a token stands for one byte
    byte_fallback: bool = False  # tokens such as <0xE4> stand for one byte
    replacements: tuple[tuple[str, str], ...] = ()
    separator: str = ""  # goes before every token
    drops_first_space: bool = False  # the encoder puts a space before the text, and the decoder takes it off

    def to_bytes(self, token: str, *, added: bool) -> bytes:
        """Added tokens are stored as plain text, even in a byte-level vocabulary."""
        if self.byte_level and not added and all(character in BYTE_BY_CHARACTER for character in token):
            return bytes(BYTE_BY_CHARACTER[character] for character in token)
        if self.byte_fallback and (byte_token := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte_token[1])
        for written, meant in self.replacements:
            token = token.replace(written, meant)
        return (self.separator + token).encode()


def read_spelling(decoder: Mapping[str, Any] | None) -> Spelling:
    if decoder is None:
        return Spelling(separator=" ", drops_first_space=True)
    spelling = Spelling()
    for step in _steps(decoder):
        match step:
            case {"type": "ByteLevel"}:
                spelling = replace(spelling, byte_level=True)
            case {"type": "ByteFallback"}:
                spelling = replace(spelling, byte_fallback=True)
            case {"type": "Replace", "pattern": {"String": written}, "content": meant}:
                spelling = replace(spelling, replacements=(*spelling.replacements, (written, meant)))
            case {"type": "Metaspace", "replacement": written}:
                spelling = replace(
                    spelling,
                    replacements=(*spelling.replacements, (written, " ")),
                    drops_first_space=step.get("prepend_scheme") != "never",
                )
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                spelling = replace(spelling, drops_first_space=count == 1)
            case {"type": "Fuse"}:
                pass
            case _:
                raise StokerError(
                    f"tokenizer.json has a {step.get('type')} decoder that is not supported; "
                    "byte-level BPE and sentencepiece vocabularies are"
                )
    return spelling


def _steps(decoder: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if decoder.get("type") == "Sequence":
        for inner in decoder["decoders"]:
            yield from _steps(inner)
    else:
        yield decoder
