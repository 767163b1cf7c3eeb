"""One request's place in its grammar."""

from collections.abc import Callable
from copy import copy

from llguidance import LLMatcher

from stoker_core.grammar.schema import SchemaError, cause_of
from stoker_core.protocol import Submit

_MOST_SPELLINGS = 32  # first tokens of one fixed text


class Guide:
    """It follows tokens by position, so it loses nothing when its request is preempted. For one thread at a time."""

    def __init__(
        self, matcher: LLMatcher, request: Submit, vocab_size: int, spell: Callable[[list[int]], bytes] | None = None
    ) -> None:
        """Blocks, to catch up with the output that was made elsewhere."""
        self._matcher, self._end_token_id = matcher, vocab_size
        self._spell = spell
        self._draft: list[int] = []  # that began at `_position`
        self._stop_token_ids = [each for each in request.stop_token_ids if 0 <= each < vocab_size]
        self._may_stop_at = request.prompt_length + request.sampling.min_tokens
        self._position = len(request.token_ids)
        if not self._stop_token_ids:
            raise SchemaError("a grammar needs a stop token to end on, so it cannot go with `ignore_eos`")
        if output := request.token_ids[request.prompt_length :]:
            matcher.consume_tokens(output)
        self._raise_if_failed()

    def lags_behind(self, position: int) -> bool:
        """By what was drawn with its last masks."""
        return self._position < position

    def follow(self, token_id: int) -> None:
        self._position += 1
        self._matcher.consume_token(token_id)

    def catch_up(self, position: int, token_id: int) -> None:
        """`token_id` stands just before `position`. Any tokens before it that are new were the last draft's."""
        for each in [*self._draft[: position - self._position - 1], token_id]:
            self.follow(each)
        self._draft = []

    def fit(self, proposed: list[int], most_tokens: int) -> tuple[list[int], list[bytes]]:
        """A draft that the grammar allows, with a mask before each of its tokens and one after them.

        A copy walks it, so a guess can neither move this guide nor make it fail.
        """
        draft, masks, scout = list[int](), [self.mask()], None
        while len(draft) < most_tokens:
            mask = masks[-1]
            if proposed and mask[proposed[0] >> 3] & 1 << (proposed[0] & 7):
                token_id, proposed = proposed[0], proposed[1:]
            elif (forced := (scout or self)._forced(mask)) is not None:
                token_id, proposed = forced, []
            else:
                break
            if token_id in self._stop_token_ids:
                break
            scout = scout or self._copy()
            scout.follow(token_id)
            try:
                masks.append(scout.mask())
            except SchemaError:
                break
            draft.append(token_id)
        self._draft = draft
        return draft, masks

    def _copy(self) -> "Guide":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def _forced(self, mask: bytes) -> int | None:
        """Where all that is allowed begins one text, a model mostly takes the longest piece of it."""
        pieces = self._spellings(mask)
        if not pieces or not all(pieces[-1][0].startswith(text) for text, _ in pieces):
            return None
        # `":"` may be the only longer token than `":`, and yet a space may come between.
        return pieces[-1][1] if len(pieces) == 1 or self._leads_to(*pieces[-2], pieces[-1][0]) else None

    def _leads_to(self, text: bytes, token_id: int, longer: bytes) -> bool:
        scout, rest = self._copy(), longer[len(text) :]
        scout.follow(token_id)
        try:
            after = self._spellings(scout.mask())
        except SchemaError:
            return False
        return bool(after) and all(rest.startswith(each) or each.startswith(rest) for each, _ in after)

    def _spellings(self, mask: bytes) -> list[tuple[bytes, int]]:
        """The text and id of each allowed token, in the order of the texts; or nothing, if they are many."""
        bits, found = int.from_bytes(mask, "little"), []
        if self._spell is None or bits.bit_count() > _MOST_SPELLINGS:
            return []
        while bits:
            token_id = bits.bit_length() - 1
            found.append((self._spell([token_id]), token_id))
            bits ^= 1 << token_id
        return sorted(found)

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
