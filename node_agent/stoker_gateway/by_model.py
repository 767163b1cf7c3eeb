"""One backend out of several, each with models of its own."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from stoker_gateway.backend import Backend, Chat, Delta, GenerationRequest, Vocabulary
from stoker_gateway.refusals import unknown_model


class _Whole(Backend, Vocabulary, Protocol):
    pass


class ByModel:
    def __init__(self, names: Sequence[str], backends: Sequence[_Whole]) -> None:
        self._names = list(names)
        self._backends = {name: backend for backend in backends for name in backend.models()}

    def models(self) -> list[str]:
        return self._names

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        backend = self._backends.get(request.model)
        return backend.generate(request) if backend else self._refuse(request.model)

    async def tokenize(self, model: str, prompt: Chat | str, cache_tenant: str) -> tuple[list[int], int]:
        return await self._serving(model).tokenize(model, prompt, cache_tenant)

    async def spell(self, model: str, token_ids: Sequence[int]) -> list[bytes]:
        return await self._serving(model).spell(model, token_ids)

    def _serving(self, model: str) -> _Whole:
        if model not in self._backends:
            raise unknown_model(model, self._names)
        return self._backends[model]

    async def _refuse(self, model: str) -> AsyncGenerator[Delta, None]:
        """Callers count a refusal only once they read."""
        raise unknown_model(model, self._names)
        yield
