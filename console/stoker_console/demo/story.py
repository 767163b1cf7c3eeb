"""The demo's chapters. It chooses only the traffic: a chapter ends when the fleet is seen to have done its part."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from stoker_console.demo import figures
from stoker_console.demo.captions import Audience, Caption
from stoker_console.demo.crowd import AWAY, CHATTING, READING, WRITING, Crowd
from stoker_console.formatting import duration, size
from stoker_console.load.reply import Reply
from stoker_console.load.schedule import Request
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.incident import Remedy
from stoker_fleet.view import FleetSource, FleetView

Check = Callable[[FleetView], bool]
Words = Callable[[FleetView], Caption]

_PATIENCE_S = 120.0  # for each thing that the fleet should do
_REPORT_S = 10.0  # for a worker's counts to reach the view
_LOOK_S = 0.25
_READ_S = 6.0  # a caption that could end at once stays this long
_CALM_S = 8.0  # the rules need some traffic to compare the next with
_LEAST_TIMED = 5  # first tokens, before their p90 is believed
_FLEET_KEYS, _CACHE_KEYS = (("1", "shows the fleet"),), (("5", "shows the cache"),)
_FIX_KEYS = (("6", "opens the incident"), ("A", "previews its fix"), ("y", "applies it"))
_LAST_KEYS = ((":try", "talks to the model"), (":replay -1m", "goes back in time"), ("?", "lists all keys"))


class _MissedError(Exception):
    """A chapter did not happen."""


@dataclass(frozen=True)
class _Document:
    """A prompt that was computed once."""

    request: Request
    reply: Reply
    gone_at_bytes: int  # once its worker has written this much to RAM, newer blocks have taken its place there

    def bytes_to_go(self, view: FleetView) -> int:
        return self.gone_at_bytes - figures.tier(view, TierName.HOST, self.reply.prefill_worker).written_bytes


class Story:
    def __init__(self, fleet: FleetSource, crowd: Crowd, audience: Audience) -> None:
        self.missed: list[str] = []  # why, for each chapter that did not happen
        self._fleet, self._crowd, self._audience = fleet, crowd, audience
        self._now_s = asyncio.get_running_loop().time
        self._chapter = 1
        self._first_decoders = figures.pool_size(fleet.view(), Role.DECODE)
        self._documents: list[_Document] = []
        self._queued_at: float | None = None  # when writers began to wait
        self._worst_s = 0.0  # their p90 since then
        self._outcomes: list[str] = []

    async def tell(self) -> None:
        """The crowd must be running, and is left chatting."""
        for act in (self._shift_and_recovery, self._to_disk_and_back):
            try:
                await act()
            except _MissedError as error:
                await self._admit(str(error))
        self._crowd.habit = CHATTING
        headline = "The story is over" + (", but not all of it happened" if self.missed else "")
        self._audience.tell(Caption(None, headline, " ".join([*self.missed, *self._outcomes]), _LAST_KEYS))

    async def _shift_and_recovery(self) -> None:
        await self._calm()
        while not self._is_fixed(self._fleet.view()):  # an incident that is left alone may close, and open again
            await self._shift()
            await self._fix()
        await self._recovery()

    async def _calm(self) -> None:
        def words(view: FleetView) -> Caption:
            detail = f"{figures.pools(view)} workers run the real model on this CPU. {figures.latency(view)}"
            return Caption(1, "Clients send long documents, and get short summaries", detail)

        await self._remember(figures.pool_size(self._fleet.view(), Role.PREFILL), words)
        self._crowd.habit = READING
        await self._stay(_CALM_S, words)
        await self._until(
            lambda view: sum(each.completed for each in view.traffic) >= _LEAST_TIMED, words, "too few answers came"
        )

    async def _shift(self) -> None:
        def words(view: FleetView) -> Caption:
            detail = f"{figures.waiting(view)} of {WRITING.clients} clients wait for room in the decode pool."
            return Caption(2, "Traffic shifts to short prompts and long answers", f"{detail} {self._suffer(view)}")

        def is_named(view: FleetView) -> bool:
            """On a slow machine, the first chapter's documents can open it before any writer has waited."""
            return bool(figures.shift_incident(view)) and self._worst_s > figures.target_s(view)

        self._chapter, self._crowd.habit = 2, WRITING
        await self._until(lambda view: is_named(view) or self._is_fixed(view), words, "no incident named a fix")

    async def _fix(self) -> None:
        """It waits for as long as a person is at the keys."""
        self._chapter, asked_s = 3, self._now_s()
        while (incident := figures.shift_incident(view := self._fleet.view())) and not self._is_fixed(view):
            left_s = self._audience.time_to_act_s(self._now_s() - asked_s)
            headline = f"An incident names the fix: {incident.remedy.text}"
            latency = self._suffer(view)
            aside = f"If you press nothing, the demo applies it in {left_s:.0f} s." if left_s > 0 else latency
            detail = f"{incident.cause}. {aside}"
            self._audience.tell(Caption(3, headline, detail, _FIX_KEYS, "Incidents", incident.id))
            if left_s <= 0:
                await self._apply(incident.remedy)
                return
            await asyncio.sleep(_LOOK_S)

    async def _apply(self, remedy: Remedy) -> None:
        assert remedy.change
        caption = Caption(3, "The demo applies the fix", f"It does what `{remedy.command}` would.")
        self._audience.tell(caption)
        try:
            await self._fleet.submit(remedy.change)
        except StokerError as error:
            raise _MissedError(f"the fix was refused: {error}") from error
        await self._until(self._is_fixed, lambda _: caption, "the decode pool did not grow")

    async def _recovery(self) -> None:
        def words(view: FleetView) -> Caption:
            detail = f"A worker changed role in place; the incident closes by itself. {self._suffer(view)}"
            return Caption(4, f"The fleet is now {figures.pools(view)}", detail, _FLEET_KEYS)

        def has_recovered(view: FleetView) -> bool:
            return figures.recent_ttft(view).total >= _LEAST_TIMED and figures.meets_target(view)

        self._chapter, self._crowd.habit = 4, WRITING
        await self._until(has_recovered, words, "latency did not come back within its target")
        now_s = figures.recent_ttft(self._fleet.view()).percentile_s(90) or 0
        change = f"went from {duration(self._worst_s)} to" if self._worst_s > now_s else "is"  # if fixed early
        outcome = f"p90 time to first token {change} {duration(now_s)}."
        self._outcomes.append(outcome)
        detail = f"Under the same clients, {outcome} The TTFT tile covers a whole minute, so it follows later."
        await self._stay(_READ_S, lambda _: Caption(4, "Latency has recovered", detail, _FLEET_KEYS))

    async def _to_disk_and_back(self) -> None:
        """The document's worker must still take prompts: from a peer's disk, it would count as a peer's hit."""
        self._chapter = 5
        prefilling = {worker.id for worker in self._fleet.view().workers if worker.role is not Role.DECODE}
        early = next((each for each in self._documents if each.reply.prefill_worker in prefilling), None)
        if early and await self._comes_back(early):
            return
        # A reload, or a long wait at the fix, has lost it.
        caption = Caption(5, "A new document is read", "Its KV will be followed to disk.", _CACHE_KEYS, "Cache")
        await self._quieten(lambda _: caption)
        await self._remember(1, lambda _: caption)
        if not await self._comes_back(self._documents[-1]):
            raise _MissedError("the document was not read back from disk")

    async def _comes_back(self, document: _Document) -> bool:
        def words(view: FleetView) -> Caption:
            left_bytes = document.bytes_to_go(view)
            fate = f"is pushed out of memory after {size(left_bytes)} more" if left_bytes > 0 else "is now only on disk"
            written = size(figures.tier(view, TierName.DISK).written_bytes)
            detail = f"New KV goes down to RAM and disk: {written} so far. An early document {fate}."
            return Caption(5, "The KV cache spills to disk", detail, _CACHE_KEYS, "Cache")

        self._crowd.habit = READING
        await self._stay(_READ_S, words)
        await self._until(lambda view: document.bytes_to_go(view) <= 0, words, "the cache in RAM did not fill")
        await self._quieten(words)
        earlier_tokens = figures.tier(self._fleet.view(), TierName.DISK).hit_tokens
        reply = await self._crowd.ask(document.request)

        def from_disk(view: FleetView) -> int:
            return figures.tier(view, TierName.DISK).hit_tokens - earlier_tokens

        if not (reply.cached_tokens and await self._watch(lambda view: from_disk(view) > 0, words, _REPORT_S)):
            return False
        outcome = (
            f"{counted(from_disk(self._fleet.view()), 'token')} came from disk, and the answer began in "
            f"{duration(reply.first_token_s)} instead of {duration(document.reply.first_token_s)}."
        )
        self._outcomes.append(outcome)
        caption = Caption(5, "That document is sent again, and its KV comes back", outcome, _CACHE_KEYS, "Cache")
        await self._stay(_READ_S, lambda _: caption)
        return True

    async def _remember(self, count: int, words: Words) -> None:
        """Sent together, they go to different workers."""
        self._audience.tell(words(self._fleet.view()))
        requests = [self._crowd.new_document() for _ in range(count)]
        replies = await asyncio.gather(*map(self._crowd.ask, requests))
        view = self._fleet.view()
        for request, reply in zip(requests, replies, strict=True):
            if reply.failure:
                raise _MissedError("a document got no answer")
            host = figures.tier(view, TierName.HOST, reply.prefill_worker)
            own_bytes = (reply.prompt_tokens or 0) * figures.token_bytes(view)  # which the view may not count yet
            self._documents.append(_Document(request, reply, host.written_bytes + own_bytes + host.capacity_bytes))

    async def _quieten(self, words: Words) -> None:
        """So that the next request is timed alone."""
        self._crowd.habit = AWAY
        await self._until(lambda _: not self._crowd.in_flight, words, "the clients got no answers")

    async def _admit(self, reason: str) -> None:
        if failure := self._crowd.last_failure:
            reason += f" (the last error: {failure.message})"
        self.missed.append(f"Chapter {self._chapter} did not happen: {reason}.")
        caption = Caption(self._chapter, "This chapter did not happen", f"Cause: {reason}.")
        await self._stay(_READ_S, lambda _: caption)

    def _is_fixed(self, view: FleetView) -> bool:
        """By whichever key or command."""
        return figures.pool_size(view, Role.DECODE) > self._first_decoders

    def _suffer(self, view: FleetView) -> str:
        """The latency in words. The worst is kept, to compare the recovery with."""
        if self._queued_at is None and figures.waiting(view) > READING.clients:
            self._queued_at = view.at
        if self._queued_at is not None:
            self._worst_s = max(self._worst_s, figures.recent_ttft(view, self._queued_at).percentile_s(90) or 0)
        return figures.latency(view)

    async def _until(self, has_happened: Check, words: Words, if_not: str) -> None:
        if not await self._watch(has_happened, words, _PATIENCE_S):
            raise _MissedError(f"after {_PATIENCE_S:g} s, {if_not}")

    async def _stay(self, span_s: float, words: Words) -> None:
        await self._watch(lambda _: False, words, span_s)

    async def _watch(self, has_happened: Check, words: Words, longest_s: float) -> bool:
        deadline_s = self._now_s() + longest_s
        while not has_happened(view := self._fleet.view()):
            if self._now_s() >= deadline_s:
                return False
            self._audience.tell(words(view))
            await asyncio.sleep(_LOOK_S)
        return True
