"""Which prefixes requests keep coming back to."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from stoker_gateway.routing.index import Keys

MAX_PREFIXES = 2048
SHARED_AFTER_BRANCHES = 2
_HALF_LIFE_S = 300.0
_BRANCH_TOKENS = 64  # that tell one continuation from another


@dataclass
class Prefix:
    """Known by the key of its last block, which is where some request's cache hit ended."""

    key: int
    model: str
    tokens: int
    own_tokens: int  # beyond the longest shorter prefix, so that one conversation's turns do not each count its start
    hits: int = 0
    last_hit_at: float = 0.0
    heat: float = 0.0  # hits, fading, as of the last
    branches: int = 0  # different continuations of it
    last_branch: int | None = None

    def heat_at(self, at: float) -> float:
        return self.heat * float(0.5 ** (max(0.0, at - self.last_hit_at) / _HALF_LIFE_S))


class Popularity:
    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, Prefix] = OrderedDict()  # least recently hit first
        self._hottest: list[Prefix] | None = None

    def shared_tokens(self, keys: Keys) -> int:
        """The part that unrelated prompts have in common, such as a system prompt; not one conversation's history."""
        return max((each.tokens for each in self._along(keys) if each.branches >= SHARED_AFTER_BRANCHES), default=0)

    def note_hit(self, model: str, keys: Keys, tokens: int, token_ids: Sequence[int], at: float) -> None:
        """`keys` and `tokens` are of the part of the prompt that was cached."""
        along = self._along(keys)
        if (last := self._prefixes.get(keys[-1])) is None:
            own_tokens = tokens - max((each.tokens for each in along), default=0)
            last = self._prefixes[keys[-1]] = Prefix(keys[-1], model, tokens, own_tokens)
            along.append(last)
        branch = hash(tuple(token_ids[tokens : tokens + _BRANCH_TOKENS]))
        last.branches += branch != last.last_branch
        last.last_branch = branch
        for prefix in along:
            prefix.hits, prefix.heat, prefix.last_hit_at = prefix.hits + 1, prefix.heat_at(at) + 1, at
            self._prefixes.move_to_end(prefix.key)
        if len(self._prefixes) > MAX_PREFIXES:
            self._prefixes.popitem(last=False)
        self._hottest = None

    def hottest(self, count: int, at: float) -> list[Prefix]:
        """By the tokens that each has lately saved. All fade alike, so the order holds until the next hit."""
        if self._hottest is None:
            self._hottest = heapq.nlargest(count, self._prefixes.values(), lambda p: p.heat_at(at) * p.own_tokens)
        return self._hottest

    def _along(self, keys: Keys) -> list[Prefix]:
        return [self._prefixes[key] for key in filter(self._prefixes.__contains__, keys)]
