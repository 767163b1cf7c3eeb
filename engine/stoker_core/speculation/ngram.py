"""Guesses that a request goes on as it did when it last said the same, or as its tenant's earlier answers did.

Those hold what no prompt does, such as the frame of a tool call. Each token is kept as one character, so that
`str.rfind` does the search.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker_core.speculation.proposer import Ask
from stoker_core.speculation.settings import NGRAM

WINDOW_TOKENS = 2**16  # searched, back from a request's end
REMEMBERED_TOKENS = 2**14  # of each tenant's latest answers
REMEMBERED_TENANTS = 64
_ANSWER_TOKENS = 1024  # the most that one answer adds, from its start
_MATCH_TOKENS = (1, 2, 3, 5, 8)
_MOST_PRECEDENTS = 4
_LEAST_ODDS = 0.4  # of a draft being right to its end
_LEAST_DOUBT_OF_OTHERS = 0.5  # however long the match: answers that share a frame fill it differently
_END = "\0"  # of an answer; no token is spelt so
_CHARACTERS = 0x10FFFF


class _Precedent(NamedTuple):
    """An earlier occurrence of a request's last tokens."""

    sequel: str
    is_own: bool


@dataclass
class _Stream:
    ask: Ask  # its first; the tokens grow in place
    first: int  # of the tokens that `text` spells
    text: str = ""


class NgramLookup:
    name = NGRAM

    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}  # by slot
        self._answers: dict[str, str] = {}  # by tenant, the one that added last at the end

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        return [self._draft(ask) for ask in asks]

    def _draft(self, ask: Ask) -> list[int]:
        text = self._text(ask)
        matched, precedents = _precedents(text, self._answers.get(ask.tenant, ""), ask.count)
        return [ord(each) - 1 for each in _consensus(precedents, matched)]

    def _text(self, ask: Ask) -> str:
        """Of the request's end. What lay before the window when it was first asked about is left out."""
        stream = self._streams.get(ask.slot)
        if stream is None or stream.ask.token_ids is not ask.token_ids:
            if stream:
                self._remember(stream.ask)
            stream = self._streams[ask.slot] = _Stream(ask, max(0, len(ask.token_ids) - WINDOW_TOKENS))
        text, stream.text = stream.text, ""  # with no other reference, it grows in place
        text += _spell(ask.token_ids[stream.first + len(text) :])
        stream.text = text
        return text

    def _remember(self, ended: Ask) -> None:
        """With the prompt's end, which an answer's start follows. Its last token needs no guess, since no step does."""
        start = max(0, ended.prompt_length - _MATCH_TOKENS[-1])
        answer = _spell(ended.token_ids[start : min(start + _ANSWER_TOKENS, len(ended.token_ids) - 1)])
        self._answers[ended.tenant] = (self._answers.pop(ended.tenant, "") + answer + _END)[-REMEMBERED_TOKENS:]
        if len(self._answers) > REMEMBERED_TENANTS:
            del self._answers[next(iter(self._answers))]


def _spell(token_ids: Sequence[int]) -> str:
    return "".join([chr(token_id % _CHARACTERS + 1) for token_id in token_ids])


def _precedents(text: str, answers: str, count: int) -> tuple[int, list[_Precedent]]:
    """The length of the longest match, and its latest occurrences: the request's own first."""
    window_start, match = max(0, len(text) - WINDOW_TOKENS), ""
    for size in _MATCH_TOKENS:
        if size > len(text) or (text.rfind(text[-size:], window_start, -1) < 0 and text[-size:] not in answers):
            break
        match = text[-size:]
    if not match:
        return 0, []
    # A match near the end runs into its own draft.
    own = [(text[end : end + count] * count)[:count] for end in _ends(match, text, window_start)]
    others = [answers[end : end + count].partition(_END)[0] for end in _ends(match, answers, 0)]
    precedents = [_Precedent(each, True) for each in own] + [_Precedent(each, False) for each in others]
    return len(match), precedents[:_MOST_PRECEDENTS]


def _ends(match: str, text: str, start: int) -> list[int]:
    """Of the latest occurrences that something follows."""
    ends, end = list[int](), len(text)
    while len(ends) < _MOST_PRECEDENTS and (found := text.rfind(match, start, end - 1)) >= 0:
        ends.append(end := found + len(match))
    return ends


def _consensus(precedents: list[_Precedent], matched: int) -> str:
    """What most precedents go on with, for as long as that is likely. A longer match and more of them leave less doubt.

    The constants are fitted to tool calls and edits, on a model whose drafted token costs a quarter of a step.
    """
    draft, odds = "", 1.0
    while votes := [each.sequel[len(draft)] for each in precedents if len(each.sequel) > len(draft)]:
        longer = draft + max(votes, key=votes.count)
        agreeing = [each for each in precedents if each.sequel.startswith(longer)]
        doubt = 3 / (matched + len(draft)) ** 1.5
        if not agreeing[0].is_own:
            doubt = max(doubt, _LEAST_DOUBT_OF_OTHERS)
        odds *= len(agreeing) / (len(precedents) + doubt / len(agreeing))
        if odds < _LEAST_ODDS:
            break
        draft, precedents = longer, agreeing
    return draft
