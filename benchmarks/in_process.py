"""Stoker's scheduler and runner in a bare loop, for comparison with a peer's library."""

import time
from collections import defaultdict
from itertools import count

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Output, Role, Sampling, Submit
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.scheduler import Scheduler
from stoker_engine.startup import start_engine

_GREEDY = Sampling(temperature=0)


class InProcess:
    """One mixed worker's engine."""

    def __init__(self, source: str, **settings: object) -> None:
        spec = WorkerSpec("bench", "model", source, Role.MIXED, "127.0.0.1", **settings)
        self._engine = engine = start_engine(spec, open_checkpoint(source), lambda _: None)
        self._cache = KvCache(engine.kv_format, engine.kv_blocks)
        self._scheduler = Scheduler(self._cache, engine.limits.max_running, lambda *_: None)
        self._serials = count()
        self._prompt: list[int] = []
        self._tenants: list[str] = []

    def features(self) -> str:
        return f"{self._engine.selection.kernels.name} kernels, {self._engine.kv_format.dtype} KV"

    def prefill_s(self, prompt: list[int]) -> float:
        return self._prefill_s(prompt, self._fresh_name())

    def hold(self, prompt: list[int], streams: int) -> None:
        """Compute a prompt of whole blocks once, and give each stream a copy of its KV to go on from."""
        self._prompt, self._tenants = prompt, [self._fresh_name() for _ in range(streams)]
        self._prefill_s(prompt, self._tenants[0])
        store, tables = self._engine.runner.store, [BlockTable(self._cache, tenant) for tenant in self._tenants]
        for table in tables:
            table.claim([*prompt, 0], spare_blocks=0)
        with store.copying():
            words = store.gather(tables[0].blocks)
            for table in tables[1:]:
                store.scatter(table.blocks, words)
        for table in tables:
            table.publish(prompt, len(prompt))
            table.release()

    def decode(self, firsts: list[int], steps: int) -> tuple[float, list[list[int]]]:
        """Streams go on from the held prompt, each with its first token. The first step is not timed."""
        for first, tenant in zip(firsts, self._tenants, strict=False):
            self._submit([*self._prompt, first], 1 + steps, tenant)
        outputs = self._step()
        assert [output.cached_tokens for output in outputs] == [len(self._prompt)] * len(firsts)
        began_s = time.perf_counter()
        for _ in range(steps):
            outputs += self._step()
        seconds, made = time.perf_counter() - began_s, defaultdict(list)
        for output in outputs:
            made[output.request_id] += output.token_ids
        return seconds, list(made.values())

    def _prefill_s(self, prompt: list[int], tenant: str) -> float:
        began_s = time.perf_counter()
        self._submit(prompt, 1, tenant)
        while not self._step():
            pass
        return time.perf_counter() - began_s

    def _fresh_name(self) -> str:
        return str(next(self._serials))

    def _submit(self, prompt: list[int], max_tokens: int, tenant: str) -> None:
        self._scheduler.add(Submit(self._fresh_name(), prompt, len(prompt), max_tokens, _GREEDY, tenant=tenant))

    def _step(self) -> list[Output]:
        plan = self._scheduler.schedule(self._engine.limits.step_tokens[Role.MIXED])
        return self._scheduler.update(plan, self._engine.runner.execute(plan))
