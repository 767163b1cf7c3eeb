"""Text in, text out, over workers that know only token ids."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from stoker_gateway.backend import Chat, Delta, GenerationRequest, Memo
from stoker_gateway.dispatch.backend import Attempt, WorkerBackend
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.native.answer import Answer
from stoker_gateway.native.models import ServedModel, ServedModels
from stoker_gateway.native.prompts import PromptReader
from stoker_gateway.native.steering import GrammarWriter, sampling_for
from stoker_gateway.refusals import invalid, overloaded, too_long, unavailable
from stoker_gateway.routing.index import PromptKeys


class NativeBackend(WorkerBackend):
    def __init__(
        self, names: Sequence[str], directory: Directory, dispatcher: Dispatcher, tally: Tally, served: ServedModels
    ) -> None:
        super().__init__(names, directory, dispatcher, tally)
        self._served = served
        # Queued work has threads of its own, so that a batch neither delays nor crowds out a client's prompt.
        self._prompts, self._queued_prompts = PromptReader(), PromptReader()
        self._grammars, self._queued_grammars = GrammarWriter(), GrammarWriter()

    async def tokenize(self, model: str, prompt: Chat | str, cache_tenant: str) -> tuple[list[int], int]:
        served = await self._find(model, tenant=cache_tenant)
        return (await self._prompts.read(served, prompt, cache_tenant)).token_ids if prompt else [], served.limit_tokens

    async def spell(self, model: str, token_ids: Sequence[int]) -> list[bytes]:
        served = await self._find(model)
        if max(token_ids, default=0) >= served.vocab_size:
            raise invalid("tokens", f"token ids must be from 0 to {served.vocab_size - 1}")
        pieces = await asyncio.to_thread(list, map(served.codec.token_bytes, token_ids))
        if pieces and served.codec.spelling.drops_first_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        return pieces

    async def _prepare(self, request: GenerationRequest, memo: Memo) -> Attempt:
        model = await self._version_for(request)
        request = _as_taken_by(model, request)
        prompt, grammar = await memo.once(model.version, partial(self._read, request, model))
        max_tokens = _output_budget(model, len(prompt.token_ids), request.max_tokens)
        job = replace(
            Job.of(request, model.version, prompt, max_tokens),
            sampling=sampling_for(request, model, max_tokens),
            grammar=grammar,
            stop_token_ids=frozenset() if request.ignore_eos else model.codec.eos_token_ids,
        )
        request.trace.prompt_tokens = len(job.prompt)
        return Attempt(job, self._run(job, Answer(model.codec, request, job.prompt)))

    async def _read(self, request: GenerationRequest, model: ServedModel) -> tuple[PromptKeys, str]:
        """The prompt, and the answer's grammar."""
        prompts = self._queued_prompts if request.background else self._prompts
        grammars = self._queued_grammars if request.background else self._grammars
        prompt = await prompts.read(model, request.prompt, request.cache_tenant)
        return prompt, await grammars.write(request, model, prompt.token_ids)

    async def _run(self, job: Job, answer: Answer) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._dispatcher.run(job)) as stream:
            async for tokens in stream:
                yield answer.extend(tokens)

    async def _version_for(self, request: GenerationRequest) -> ServedModel:
        name, tenant = request.model, request.cache_tenant
        if request.version is None:
            return await self._find(name, request.affinity, tenant, waits=request.waits and not request.background)
        if pinned := self._served.version(name, request.version, tenant):
            return pinned
        raise unavailable(f"no worker takes requests for version {request.version}")

    async def _find(self, name: str, key: bytes = b"", tenant: str = "", *, waits: bool = True) -> ServedModel:
        if model := self._served.choose(name, key, tenant):
            return model
        if not waits:
            raise overloaded("no worker has loaded the model yet")
        await self._directory.settle(name)
        await self._dispatcher.admission.hold(name)
        if model := self._served.choose(name, key, tenant):
            return model
        raise unavailable("no worker has loaded it yet")


def _as_taken_by(model: ServedModel, request: GenerationRequest) -> GenerationRequest:
    prompt = request.prompt
    if isinstance(prompt, Chat) and prompt.plain_text and not model.codec.takes_chats:
        return replace(request, prompt=prompt.plain_text)
    return request


def _output_budget(model: ServedModel, prompt_tokens: int, max_tokens: int | None) -> int:
    limit = model.limit_tokens
    holder = "the model's context" if limit == model.context_tokens else "the largest KV pool"
    if prompt_tokens >= limit:
        raise too_long(f"the prompt has {prompt_tokens} tokens, and {holder} holds {limit}, answer included")
    if max_tokens is not None and prompt_tokens + max_tokens > limit:
        detail = f"{prompt_tokens} prompt tokens and `max_tokens` of {max_tokens} exceed {holder} of {limit} tokens"
        raise too_long(detail, "max_tokens")
    return max_tokens or limit - prompt_tokens
