"""Text in, text out, over workers that know only token ids."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from stoker_gateway.backend import Chat, Delta, GenerationRequest
from stoker_gateway.dispatch.admission import SupersededError
from stoker_gateway.dispatch.directory import Directory, ServedModel
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.native.answer import Answer
from stoker_gateway.native.prompts import PromptReader
from stoker_gateway.native.steering import GrammarWriter, sampling_for
from stoker_gateway.refusals import invalid, overloaded, too_long, unavailable, unknown_model
from stoker_gateway.routing.index import PromptKeys

_MAX_VERSIONS_TRIED = 8


class NativeBackend:
    def __init__(self, names: Sequence[str], directory: Directory, dispatcher: Dispatcher, tally: Tally) -> None:
        self._names = list(names)
        self._directory = directory
        self._dispatcher = dispatcher
        self._tally = tally
        # Queued work has threads of its own, so that a batch neither delays nor crowds out a client's prompt.
        self._prompts, self._queued_prompts = PromptReader(), PromptReader()
        self._grammars, self._queued_grammars = GrammarWriter(), GrammarWriter()

    def models(self) -> list[str]:
        return self._names

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        shape = None
        prompts = self._queued_prompts if request.background else self._prompts
        grammars = self._queued_grammars if request.background else self._grammars
        for _ in range(_MAX_VERSIONS_TRIED):
            model = await self._find(request.model, request)
            asked = _as_taken_by(model, request)
            prompt = await prompts.read(model, asked.prompt, request.cache_tenant)
            job = _job(asked, model, prompt, await grammars.write(asked, model, prompt.token_ids))
            request.trace.prompt_tokens = len(job.prompt)
            shape = shape or self._tally.arrival(job)
            answer = Answer(model.codec, asked, job.prompt)
            with (
                suppress(SupersededError),
                self._tally.attempt(job, shape, in_canary=request.version is None) as progress,
            ):
                async with aclosing(self._dispatcher.run(job)) as stream:
                    async for tokens in stream:
                        delta = answer.extend(tokens)
                        progress.note(delta)
                        if delta.finish_reason:
                            break
                        yield delta
                yield delta  # after the workers are released, so that a stop string ends their work at once
                return
        raise unavailable(f"its version changed {_MAX_VERSIONS_TRIED} times while this request waited")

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

    async def _find(self, name: str, request: GenerationRequest | None = None, tenant: str = "") -> ServedModel:
        if name not in self._names:
            raise unknown_model(name, self._names)
        tenant = request.cache_tenant if request else tenant
        if request:
            self._directory.require_open_to(name, tenant)
        if request and request.version is not None:
            if pinned := self._directory.version(name, request.version, tenant):
                return pinned
            raise unavailable(f"no worker takes requests for version {request.version}")
        key = (request.session or request.id).encode(errors="replace") if request else b""
        if (model := self._directory.choose(name, key, tenant)) is None:
            if request and (request.background or not request.waits):
                raise overloaded("no worker has loaded the model yet")
            await self._directory.settle(name)
            await self._dispatcher.admission.hold(name)
            model = self._directory.choose(name, key, tenant)
        if model is None:
            raise unavailable("no worker has loaded it yet")
        return model


def _as_taken_by(model: ServedModel, request: GenerationRequest) -> GenerationRequest:
    prompt = request.prompt
    if isinstance(prompt, Chat) and prompt.plain_text and not model.codec.takes_chats:
        return replace(request, prompt=prompt.plain_text)
    return request


def _job(request: GenerationRequest, model: ServedModel, prompt: PromptKeys, grammar: str) -> Job:
    max_tokens = _output_budget(model, len(prompt.token_ids), request.max_tokens)
    return Job(
        id=request.id,
        model=request.model,
        version=model.version,
        prompt=prompt.token_ids,
        keys=prompt,
        max_tokens=max_tokens,
        sampling=sampling_for(request, model, max_tokens),
        grammar=grammar,
        stop_token_ids=frozenset() if request.ignore_eos else model.codec.eos_token_ids,
        session=request.session.encode(errors="replace") if request.session else None,
        public_id=request.public_id,
        open_ended=request.max_tokens is None,
        trace=request.trace,
        background=request.background,
        waits=request.waits,
    )


def _output_budget(model: ServedModel, prompt_tokens: int, max_tokens: int | None) -> int:
    limit = model.limit_tokens
    holder = "the model's context" if limit == model.context_tokens else "the largest KV pool"
    if prompt_tokens >= limit:
        raise too_long(f"the prompt has {prompt_tokens} tokens, and {holder} holds {limit}, answer included")
    if max_tokens is not None and prompt_tokens + max_tokens > limit:
        detail = f"{prompt_tokens} prompt tokens and `max_tokens` of {max_tokens} exceed {holder} of {limit} tokens"
        raise too_long(detail, "max_tokens")
    return max_tokens or limit - prompt_tokens
