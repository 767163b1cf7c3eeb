"""Two ways through the model: operation by operation, or by replaying a graph."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from stoker_core.scheduling.plan import Plan
from stoker_engine.batch import Batch
from stoker_engine.models.decoder import Decoder
from stoker_engine.ranks.messages import Pulse
from stoker_kernels.interface import Graphs, LayerCache, Replay

log = logging.getLogger(__name__)

PLAIN_RUNS = 3  # of a bucket, before it is captured: so neither a start nor a first token waits for a capture


class _Shape(NamedTuple):
    """All that a padded step's launches depend on."""

    rows: int
    has_drafts: bool


class Forward:
    def __init__(self, model: Decoder, caches: Sequence[Sequence[LayerCache]]) -> None:
        self._model, self._caches = model, caches

    def padded_rows(self, plan: Plan) -> int | None:
        """For `BatchBuilder.build`."""
        return None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor | None:
        """As `Decoder.outputs`. The next call may overwrite the result."""
        return self._model.outputs(x, batch, self._caches)


class GraphedForward(Forward):
    """Steps that only decode are padded to a bucket of rows. Each in use gets a graph, and another for drafts.

    Padding follows from the plan alone, since a worker's ranks must agree on it even if a capture fails on one.
    """

    def __init__(
        self, model: Decoder, caches: Sequence[Sequence[LayerCache]], graphs: Graphs, most_rows: int, pulse: Pulse
    ) -> None:
        super().__init__(model, caches)
        self._graphs, self._most_rows, self._pulse = graphs, most_rows, pulse
        self._most_captured_rows = graphs.bucket(most_rows)
        self._runs = Counter[_Shape]()
        self._replays: dict[_Shape, Replay] = {}
        self._inputs: Tensor | None = None
        self._outputs: Tensor | None = None

    def padded_rows(self, plan: Plan) -> int | None:
        if not all(work.samples and len(work.token_ids) - work.drafted == 1 for work in plan.work):
            return None
        rows = len(plan.work) + sum(map(attrgetter("drafted"), plan.work))
        return self._graphs.bucket(rows) if rows <= self._most_rows else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor | None:
        if batch.sample_rows is not None:
            return super().__call__(x, batch)
        rows = len(x)
        shape = _Shape(rows, has_drafts=batch.groups[0].attention.max_query_length > 1)
        self._runs[shape] += 1
        if self._runs[shape] <= PLAIN_RUNS or (rows > self._most_captured_rows and shape not in self._replays):
            return self._run_plainly(x, batch)
        assert self._inputs is not None
        inputs, outputs = self._inputs[:rows].copy_(x), None if self._outputs is None else self._outputs[:rows]
        largest_bytes = 0 if self._outputs is None else self._outputs.nbytes
        if replay := self._replays.get(shape):
            for part in replay:
                part()
                self._pulse.layers += 1
        elif replay := self._graphs.capture(partial(self._run_into, inputs, batch, outputs), largest_bytes):
            self._replays[shape] = replay
        else:
            self._most_captured_rows = most = max((each.rows for each in self._replays if each.rows < rows), default=0)
            log.warning("decode steps of over %d rows get no more graphs here, and will be slower", most)
        return outputs

    def _run_plainly(self, x: Tensor, batch: Batch) -> Tensor | None:
        """It shows what the buffers of all graphs must look like."""
        outputs = super().__call__(x, batch)
        if self._inputs is None:
            most_rows = self._graphs.bucket(self._most_rows)
            self._inputs = x.new_empty(most_rows, x.shape[1])
            self._outputs = None if outputs is None else outputs.new_empty(most_rows, outputs.shape[1])
        return outputs

    def _run_into(self, x: Tensor, batch: Batch, outputs: Tensor | None) -> None:
        result = super().__call__(x, batch)
        if outputs is not None and result is not None:
            outputs.copy_(result)
