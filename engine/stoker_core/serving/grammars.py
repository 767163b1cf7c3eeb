"""A worker's requests that have a grammar. Each is compiled beside the steps, and is scheduled only afterwards."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker_core.grammar.compiler import Compiler
from stoker_core.grammar.guide import Guide
from stoker_core.grammar.schema import SchemaError
from stoker_core.protocol import Refusal, Refused, Submit
from stoker_core.scheduling.plan import AWAITED, Masks, Plan, Work, mask_key


@dataclass
class StepGuidance:
    """The guided rows of one plan. A row whose grammar fails gets no mask, and its token must be thrown away."""

    rows: list[tuple[Work, str, Guide]]
    failures: list[tuple[str, Guide, str]] = field(default_factory=list)
    _fitted: Masks = field(default_factory=dict)

    def fit(self, work: Work, draft: list[int], most_tokens: int) -> list[int]:
        guide = next((guide for row, _, guide in self.rows if row is work), None)
        if guide is None:
            return draft
        _catch_up(guide, work, None)
        try:
            draft, masks = guide.fit(draft, most_tokens)
        except SchemaError:
            return []  # `masks` meets the same failure
        self._fitted |= {mask_key(work.slot, guesses): mask for guesses, mask in enumerate(masks)}
        return draft

    def masks(self, awaited_token: Callable[[int], int] | None = None) -> Masks:
        masks = dict(self._fitted)
        for work, request_id, guide in self.rows:
            if work.slot in masks:
                continue
            _catch_up(guide, work, awaited_token)
            try:
                masks[work.slot] = guide.mask()
            except SchemaError as error:
                self.failures.append((request_id, guide, str(error)))
        return masks


def _catch_up(guide: Guide, work: Work, awaited_token: Callable[[int], int] | None) -> None:
    if guide.lags_behind(end := work.start + len(work.token_ids)):
        last = work.token_ids[-1]
        guide.catch_up(end, awaited_token(work.slot) if awaited_token and last == AWAITED else last)


class Grammars:
    def __init__(
        self, compiler: Compiler | None, on_ready: Callable[[Submit], None], on_refusal: Callable[[Refused], None]
    ) -> None:
        self._compiler, self._on_ready, self._on_refusal = compiler, on_ready, on_refusal
        # Background requests have their own, so that no other waits behind them. A thread starts with its first task.
        self._threads = {False: ThreadPoolExecutor(2, "grammar"), True: ThreadPoolExecutor(1, "background-grammar")}
        self._compiling: dict[str, tuple[Submit, asyncio.Future[Guide]]] = {}
        self._guides: dict[str, Guide] = {}
        self._in_slot: dict[int, tuple[str, Guide]] = {}

    def compiling(self, *, background: bool) -> int:
        return sum(request.background == background for request, _ in self._compiling.values())

    def compile(self, request: Submit) -> None:
        if self._compiler is None:
            self._on_refusal(Refused(request.request_id, Refusal.GRAMMAR, "this worker cannot follow a grammar"))
            return
        future = asyncio.wrap_future(self._threads[request.background].submit(self._compiler.guide, request))
        self._compiling[request.request_id] = (request, future)
        future.add_done_callback(lambda _: self._on_compiled(request.request_id, future))

    def hand_off(self, request_id: str) -> None:
        if request_id in self._compiling:
            request, future = self._compiling[request_id]
            self._compiling[request_id] = (replace(request, hand_off=True), future)

    def forget(self, request_id: str) -> None:
        self._guides.pop(request_id, None)
        self._in_slot = {slot: entry for slot, entry in self._in_slot.items() if entry[0] != request_id}
        if compiling := self._compiling.pop(request_id, None):
            compiling[1].cancel()

    def guide(self, plan: Plan) -> None:
        """Call it for each plan in turn."""
        if not self._guides:
            return
        in_slot = self._in_slot
        for joined in plan.joined:
            in_slot.pop(joined.slot, None)
            if guide := self._guides.get(joined.request_id):
                in_slot[joined.slot] = (joined.request_id, guide)
        guidance = StepGuidance([(row, *in_slot[row.slot]) for row in plan.work if row.samples and row.slot in in_slot])
        plan.guidance = guidance if guidance.rows else None

    def refuse_failed(self, plan: Plan) -> None:
        """Once it has been executed, and before its tokens are booked."""
        for request_id, guide, cause in plan.guidance.failures if isinstance(plan.guidance, StepGuidance) else ():
            if self._guides.get(request_id) is guide:  # under overlap, its request may have ended a step ago
                self._on_refusal(Refused(request_id, Refusal.GRAMMAR, f"the grammar failed in mid-answer: {cause}"))

    def _on_compiled(self, request_id: str, future: asyncio.Future[Guide]) -> None:
        error = None if future.cancelled() else future.exception()
        if request_id not in self._compiling or self._compiling[request_id][1] is not future:
            return
        request, _ = self._compiling.pop(request_id)
        if error:
            self._on_refusal(Refused(request_id, Refusal.GRAMMAR, f"the grammar cannot be followed: {error}"))
        else:
            self._guides[request_id] = future.result()
            self._on_ready(request)
