"""What each model's workers draft with, and how far."""

from collections.abc import Callable

from msgspec.structs import replace

from stoker_agent.store import ChosenLength, NodeStore
from stoker_core.launch import WorkerSpec
from stoker_core.speculation.settings import AUTO, DraftLength
from stoker_fleet.config import FleetConfig
from stoker_fleet.speculation import no_proposer


class Drafts:
    def __init__(self, fleet: FleetConfig, store: NodeStore) -> None:
        """An operator's length holds until the fleet file gives that model another."""
        self._store = store
        self._models = {model.name: model for model in fleet.models if model.speculate}
        for name, chosen in list(store.drafts.items()):
            if name not in self._models or self._models[name].speculate_tokens != chosen.configured:
                store.forget_draft_length(name)
        for source in store.draft_copies.keys() - {model.speculate for model in self._models.values()}:
            store.forget_draft_copy(source)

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
        self._store.save_draft_length(model, ChosenLength(self._models[model].speculate_tokens, tokens))

    def applied(self, spec: WorkerSpec, model: str, folder_of: Callable[[str], str | None]) -> WorkerSpec:
        """They go by the model, since a worker may be moved to another. `folder_of` finds a stored version."""
        source, tokens = self.source(model), self.length(model)
        if source is None or tokens is None:
            return spec
        return replace(spec, speculate=self.copy_of(source, folder_of) or source, speculate_tokens=tokens)

    def copy_of(self, source: str, folder_of: Callable[[str], str | None]) -> str | None:
        """Its folder in the model store, if that is whole."""
        copy = self._store.draft_copies.get(source)
        return folder_of(copy.id) if copy else None
