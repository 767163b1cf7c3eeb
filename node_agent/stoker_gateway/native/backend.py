"""Text in, text out, over workers that know only token ids."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Literal

from stoker_core.protocol import Finish, Logprobs
from stoker_gateway.backend import Chat, Delta, GenerationRequest, RequestError, TokenLogprob, Usage, too_long
from stoker_gateway.native.admission import SupersededError, unavailable
from stoker_gateway.native.directory import Directory, ServedModel
from stoker_gateway.native.dispatcher import Dispatcher
from stoker_gateway.native.flight import Job, Tokens
from stoker_gateway.native.prompts import PromptReader
from stoker_gateway.native.tally import Tally
from stoker_gateway.routing.index import PromptKeys
from stoker_gateway.text.stream import TextStream

_MAX_VERSIONS_TRIED = 8


class NativeBackend:
    def __init__(self, names: Sequence[str], directory: Directory, dispatcher: Dispatcher, tally: Tally) -> None:
        self._names = list(names)
        self._directory = directory
        self._dispatcher = dispatcher
        self._tally = tally
        self._prompts = PromptReader()

    def models(self) -> list[str]:
        return self._names

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        shape = None
        for _ in range(_MAX_VERSIONS_TRIED):
            model = await self._find(request)
            prompt = request.prompt
            if isinstance(prompt, Chat) and prompt.plain_text and not model.codec.takes_chats:
                prompt = prompt.plain_text
            job = _job(request, model, await self._prompts.read(model, prompt, request.cache_tenant))
            request.trace.prompt_tokens = len(job.prompt)
            shape = shape or self._tally.arrival(job)
            # A chat's answer starts afresh; a plain prompt's continues it, leading space included.
            text = TextStream(model.codec, [] if isinstance(prompt, Chat) else job.prompt, request.stop)
            answer = _Answer(model, text, len(job.prompt))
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

    async def _find(self, request: GenerationRequest) -> ServedModel:
        name = request.model
        if name not in self._names:
            message = f"The model {name[:200]!r} does not exist. This fleet serves: {', '.join(self._names)}."
            raise RequestError(404, message, code="model_not_found", param="model")
        if request.version is not None:
            if pinned := self._directory.version(name, request.version):
                return pinned
            raise unavailable(f"no worker takes requests for version {request.version}")
        key = (request.session or request.id).encode(errors="replace")
        if (model := self._directory.choose(name, key)) is None:
            await self._dispatcher.admission.hold(name)
            model = self._directory.choose(name, key)
        if model is None:
            raise unavailable("no worker has loaded it yet")
        return model


def _job(request: GenerationRequest, model: ServedModel, prompt: PromptKeys) -> Job:
    return Job(
        id=request.id,
        model=request.model,
        version=model.version,
        prompt=prompt.token_ids,
        keys=prompt,
        max_tokens=_output_budget(model, len(prompt.token_ids), request.max_tokens),
        sampling=request.sampling,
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


class _Answer:
    def __init__(self, model: ServedModel, text: TextStream, prompt_tokens: int) -> None:
        self._codec = model.codec
        self._text = text
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0

    def extend(self, tokens: Tokens) -> Delta:
        text, piece, taken = self._text, "", 0
        for token_id in tokens.token_ids:
            taken += 1
            if tokens.finish is Finish.STOP and taken == len(tokens.token_ids):
                break  # the end-of-turn token counts, but is no text
            piece += text.push(token_id)
            if text.stopped:
                break
        self._completion_tokens += taken

        finish_reason: Literal["stop", "length"] | None = None
        if tokens.finish and not text.stopped:
            piece += text.flush()
        if tokens.finish or text.stopped:
            finish_reason = "length" if tokens.finish is Finish.LENGTH and not text.stopped else "stop"
        logprobs = tuple(map(self._describe, tokens.token_ids[:taken], tokens.logprobs or ()))
        usage = Usage(self._prompt_tokens, tokens.cached_tokens, self._completion_tokens)
        return Delta(piece, usage, tokens.placement, logprobs, finish_reason)

    def _describe(self, token_id: int, logprobs: Logprobs) -> TokenLogprob:
        token_bytes = self._codec.token_bytes
        top = tuple((token_bytes(other), logprob) for other, logprob in logprobs.top)
        return TokenLogprob(token_bytes(token_id), logprobs.chosen, top)
