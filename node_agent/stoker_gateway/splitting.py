"""Sends a share of one name's requests to another model, and tallies both sides."""

import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import chain
from typing import Protocol

from stoker_fleet.split import Split, latest_splits
from stoker_fleet.state import NodeStatus
from stoker_fleet.traffic import VersionTraffic
from stoker_gateway.backend import Backend, Chat, Delta, GenerationRequest, Vocabulary
from stoker_gateway.dispatch.versions import Versions, point_of
from stoker_gateway.side_meter import metered

_SALT = b"split"  # or the sessions that go over first would also be all of a canary's


class Agents(Protocol):
    @property
    def statuses(self) -> list[NodeStatus]:
        """Of those that answer."""

    async def settle(self, name: str) -> None:
        """Waits for a new gateway to meet the model's workers."""


class Splits:
    """The latest that any agent has had. While that agent is away, what it last said stands."""

    def __init__(self, node_id: str, models: Sequence[str], agents: Agents, versions: Versions) -> None:
        self._node_id, self._models, self._agents, self._versions = node_id, models, agents, versions
        self._heard: dict[str, list[Split]] = {}  # by node
        self._latest: dict[str, Split] = {}
        self._sides: dict[tuple[Split, str], VersionTraffic] = {}

    def of(self, model: str) -> Split | None:
        self._catch_up()
        split = self._latest.get(model)
        return split if split and split.to in self._models else None

    async def settled(self, model: str) -> Split | None:
        """A new gateway must not take a side that it has yet to meet for one with no worker."""
        await self._agents.settle(model)
        if split := self.of(model):
            await self._agents.settle(split.to)
        return split

    def choose(self, split: Split, key: bytes | None, tenant: str) -> str:
        """As the share grows, a key goes over once. With no key, the name's own model holds until it has no share."""
        goes_over = split.percent == 100 if key is None else point_of(key, _SALT) < split.percent / 100
        chosen = split.to if goes_over else split.model
        open_sides = self._open_sides(split, tenant)
        return chosen if chosen in open_sides else next(iter(open_sides), chosen)

    def room(self, model: str, room_of: Callable[[str], int]) -> int:
        """For a name's queued items. A side's room counts only as far as its share would fill it."""
        if (split := self.of(model)) is None:
            return room_of(model)
        shares = self._open_sides(split, "") or split.shares
        return sum(math.ceil(room_of(side) * share / max(shares.values())) for side, share in shares.items())

    def side(self, split: Split, model: str) -> VersionTraffic:
        return self._sides.setdefault((split, model), VersionTraffic(split.model, model, split.serial))

    def sides(self) -> list[VersionTraffic]:
        """Since each split last changed. A side's `version` is its model."""
        self._catch_up()
        self._sides = {key: side for key, side in self._sides.items() if self._latest.get(side.model) == key[0]}
        return list(self._sides.values())

    def _open_sides(self, split: Split, tenant: str) -> dict[str, float]:
        return {side: share for side, share in split.shares.items() if self._versions.choose(side, b"", tenant)}

    def _catch_up(self) -> None:
        heard = self._heard | {status.id: status.splits for status in self._agents.statuses}
        if heard != self._heard:
            self._heard = heard
            self._latest = latest_splits(chain.from_iterable(heard.values()), heard.get(self._node_id))


class SplitBackend:
    """It goes under all that bills, measures or traces, so they see the name that was asked for."""

    def __init__(self, inner: Backend, splits: Splits) -> None:
        self._inner, self._splits = inner, splits

    def models(self) -> list[str]:
        return self._inner.models()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        side = None
        if split := await self._split_for(request):
            model = self._splits.choose(split, request.affinity, request.cache_tenant)
            side = None if request.background else self._splits.side(split, model)
            request = replace(request, model=model)
        with metered(side) as meter:
            async with aclosing(self._inner.generate(request)) as deltas:
                async for delta in deltas:
                    meter.note(delta)
                    yield delta

    async def _split_for(self, request: GenerationRequest) -> Split | None:
        if request.version is not None:  # a probe of this very model
            return None
        if request.background or not request.waits:
            return self._splits.of(request.model)
        return await self._splits.settled(request.model)


class SplitVocabulary:
    """One side answers, so that ids from one call mean the same in the next."""

    def __init__(self, inner: Vocabulary, splits: Splits) -> None:
        self._inner, self._splits = inner, splits

    async def tokenize(self, model: str, prompt: Chat | str, cache_tenant: str) -> tuple[list[int], int]:
        return await self._inner.tokenize(await self._side(model, cache_tenant), prompt, cache_tenant)

    async def spell(self, model: str, token_ids: Sequence[int]) -> list[bytes]:
        return await self._inner.spell(await self._side(model, ""), token_ids)

    async def _side(self, model: str, tenant: str) -> str:
        split = await self._splits.settled(model)
        return self._splits.choose(split, None, tenant) if split else model
