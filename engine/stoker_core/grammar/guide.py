"""One request's place in its grammar."""

from llguidance import LLMatcher

from stoker_core.grammar.schema import SchemaError, cause_of
from stoker_core.protocol import Submit


class Guide:
    """It follows tokens by position, so it loses nothing when its request is preempted. For one thread at a time."""

    def __init__(self, matcher: LLMatcher, request: Submit, vocab_size: int) -> None:
        """Blocks, to catch up with the output that was made elsewhere."""
        self._matcher, self._end_token_id = matcher, vocab_size
        self._stop_token_ids = [each for each in request.stop_token_ids if 0 <= each < vocab_size]
        self._may_stop_at = request.prompt_length + request.sampling.min_tokens
        self._position = len(request.token_ids)
        if not self._stop_token_ids:
            raise SchemaError("a grammar needs a stop token to end on, so it cannot go with `ignore_eos`")
        if output := request.token_ids[request.prompt_length :]:
            matcher.consume_tokens(output)
        self._raise_if_failed()

    def lags_behind(self, position: int) -> bool:
        """By the one token that was drawn with its last mask."""
        return self._position < position

    def follow(self, token_id: int) -> None:
        self._position += 1
        self._matcher.consume_token(token_id)

    def mask(self) -> bytes:
        """Never empty. A stop token is in it where the grammar may end, and is otherwise a last resort."""
        allowed = self._matcher.compute_bitmask()
        self._raise_if_failed()
        mask = bytearray(allowed)
        may_end = _take_bit(mask, self._end_token_id)
        wanted = [each for each in self._stop_token_ids if _take_bit(mask, each)]
        goes_on = mask != bytes(len(mask))
        if not goes_on or (may_end and self._position >= self._may_stop_at):
            if not (may_end or wanted):
                raise SchemaError("no token of this model can continue it")
            for each in self._stop_token_ids if may_end else wanted:
                mask[each >> 3] |= 1 << (each & 7)
        return bytes(mask)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise SchemaError(cause_of(self._matcher.get_error()))


def _take_bit(mask: bytearray, index: int) -> bool:
    bit = mask[index >> 3] & 1 << (index & 7)
    mask[index >> 3] ^= bit
    return bool(bit)
