"""What each model's workers draft with, and how far."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stoker_agent.host.machine import ModelStore
from stoker_agent.models.sources import is_hub_id
from stoker_agent.store import ChosenLength, NodeStore
from stoker_core.checkpoint.hub import cached_snapshot, split_revision
from stoker_core.errors import StokerError
from stoker_core.launch import WorkerSpec
from stoker_core.report import Progress
from stoker_core.speculation.settings import AUTO, NGRAM, DraftLength
from stoker_fleet.config import FleetConfig
from stoker_fleet.speculation import no_proposer

KEY_PREFIX = "ahead-"  # the keeper ends these pulls, once it has claimed what they brought


class Drafts:
    def __init__(self, fleet: FleetConfig, store: NodeStore) -> None:
        """An operator's length holds until the fleet file gives that model another."""
        self._store = store
        self._left_to_workers: set[str] = {NGRAM}
        self._models = {model.name: model for model in fleet.models if model.speculate}
        for name, chosen in list(store.drafts.items()):
            if name not in self._models or self._models[name].speculate_tokens != chosen.configured:
                store.drafts.forget(name)
        for source in store.draft_copies.keys() - {model.speculate for model in self._models.values()}:
            store.draft_copies.forget(source)

    def source(self, model: str) -> str | None:
        """As the fleet file gives it."""
        return self._models[model].speculate if model in self._models else None

    def length(self, model: str) -> DraftLength | None:
        """None if it has no proposer."""
        if (entry := self._models.get(model)) is None:
            return None
        if chosen := self._store.drafts.get(model):
            return chosen.tokens
        return AUTO if entry.speculate_tokens is None else entry.speculate_tokens

    def set_length(self, model: str, tokens: DraftLength) -> None:
        if model not in self._models:
            raise no_proposer(model)
        self._store.drafts.save(model, ChosenLength(self._models[model].speculate_tokens, tokens))

    def applied(self, spec: WorkerSpec, model: str, folder_of: Callable[[str], str | None]) -> WorkerSpec:
        """They go by the model, since a worker may be moved to another. `folder_of` finds a stored version."""
        source, tokens = self.source(model), self.length(model)
        if source is None or tokens is None:
            return spec
        return replace(spec, speculate=self.copy_of(source, folder_of) or source, speculate_tokens=tokens)

    async def awaited(self, model: str, models: ModelStore) -> Progress | None:
        """Among several hosts, the store fetches a hub's draft ahead of its workers. Ask until this gives None."""
        source = self.source(model)
        if source is None or not models.status().has_peers or not self._is_missing(source):
            return None
        if not await asyncio.to_thread(_needs_download, source) or not self._is_missing(source):
            return None
        key = KEY_PREFIX + hashlib.sha256(source.encode()).hexdigest()[:12]
        models.start_pull(key, source)
        pull = next(each for each in models.status().pulls if each.key == key)
        if not (pull.version or pull.error):
            return pull.progress
        with suppress(StokerError):  # a full disk must not keep a worker from being started
            if pull.version:
                self._store.draft_copies.save(source, pull.version)
            else:
                self._left_to_workers.add(source)
                models.stop_pull(key)
                self._store.journal(model, f"cannot fetch the draft {source}, so workers try it: {pull.error}")
        return None

    def _is_missing(self, source: str) -> bool:
        return source not in self._left_to_workers and source not in self._store.draft_copies

    def copy_of(self, source: str, folder_of: Callable[[str], str | None]) -> str | None:
        """Its folder in the model store, if that is whole."""
        copy = self._store.draft_copies.get(source)
        return folder_of(copy.id) if copy else None


def _needs_download(source: str) -> bool:
    try:
        return is_hub_id(source) and cached_snapshot(*split_revision(source), is_draft=True) is None
    except (StokerError, OSError, ValueError):  # a spoilt cache is no copy
        return True
