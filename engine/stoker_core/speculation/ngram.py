"""Guesses that a request goes on as it did the last time that it said the same."""

from collections.abc import Sequence

from stoker_core.speculation.proposer import Ask
from stoker_core.speculation.settings import MAX_DRAFT_TOKENS, NGRAM

WINDOW_TOKENS = 2**16  # searched, back from a request's end
_DRAFT_BY_MATCH = {2: 1, 3: 3, 5: 6, 8: MAX_DRAFT_TOKENS}  # a longer match is trusted further
_CHARACTERS = 0x110000


class NgramLookup:
    """Each token is kept as one character, so that `str.rfind` does the search."""

    name = NGRAM

    def __init__(self) -> None:
        self._texts: dict[int, tuple[Sequence[int], int, str]] = {}  # by slot: tokens, first one kept, text

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        return [self._draft(ask) for ask in asks]

    def _draft(self, ask: Ask) -> list[int]:
        text, source, count = self._text(ask), 0, 0
        for size, trusted in _DRAFT_BY_MATCH.items():
            found = text.rfind(text[-size:], max(0, len(text) - WINDOW_TOKENS), len(text) - 1)
            if found < 0:
                break
            source, count = found + size, min(trusted, ask.count)
        period = len(text) - source  # a match near the end runs into its own draft
        return [ask.token_ids[index % period - period] for index in range(count)]

    def _text(self, ask: Ask) -> str:
        """Of the request's end. What lay before the window when it was first asked about is left out."""
        known, first, text = self._texts.pop(ask.slot, ((), 0, ""))  # with no other reference, it grows in place
        if known is not ask.token_ids:
            first, text = max(0, len(ask.token_ids) - WINDOW_TOKENS), ""
        text += "".join([chr(token_id % _CHARACTERS) for token_id in ask.token_ids[first + len(text) :]])
        self._texts[ask.slot] = (ask.token_ids, first, text)
        return text
