"""Token ids for a trace's prompts, of which it has only the lengths and the ids of their blocks."""

import hashlib
import random

from stoker_console.load.trace_file import TraceRequest

NAME_TOKENS = 4  # at a block's start, which spell a number that no other block of the run has

# Ids 128 to 255 are in every vocabulary that can spell all bytes, and are past the special tokens that many put first.
_BITS = 7
_TO_TOKEN_ID = bytes(byte | 1 << _BITS for byte in range(256))
_NAMES = 1 << _BITS * NAME_TOKENS  # far more than a trace can have blocks


class PromptMaker:
    """Equal hash ids give equal tokens, and different ones differ within `NAME_TOKENS`. The seed changes them all."""

    def __init__(self, block_tokens: int, seed: int) -> None:
        self._block_tokens = block_tokens
        self._seed = seed
        chance = random.Random(f"names {seed}")
        self._factor, self._offset = chance.randrange(1, _NAMES, 2), chance.randrange(_NAMES)  # odd, so one to one
        self._numbers: dict[int, int] = {}  # by hash id
        self._count = 0

    def token_ids(self, request: TraceRequest) -> bytes:
        """Of a request whose lengths are already scaled; a byte is an id."""
        prompt = bytearray()
        for hash_id in request.hash_ids:
            if hash_id not in self._numbers:
                self._numbers[hash_id] = self._new_number()
            prompt += self._block(self._numbers[hash_id], min(self._block_tokens, request.prompt_tokens - len(prompt)))
        if rest := request.prompt_tokens - len(prompt):
            prompt += self._block(self._new_number(), rest)
        return bytes(prompt)

    def _new_number(self) -> int:
        self._count += 1
        return self._count

    def _block(self, number: int, tokens: int) -> bytes:
        """A shorter one is the start of a longer one."""
        name = (number * self._factor + self._offset) % _NAMES
        spelled = bytes(name >> _BITS * place & 0xFF for place in range(NAME_TOKENS))
        filling = hashlib.shake_128(f"{self._seed} {number}".encode()).digest(tokens)
        return (spelled + filling)[:tokens].translate(_TO_TOKEN_ID)
