"""What a request asks of the sampler, in one model's tokens: a grammar, biases and a least length."""

from collections.abc import Sequence

from msgspec.structs import replace

from stoker_core.protocol import Sampling
from stoker_core.words import counted
from stoker_gateway.backend import Chat, GenerationRequest, Tools
from stoker_gateway.chat.grammar import answer_grammar, needs_grammar
from stoker_gateway.native.answer import thinking_of
from stoker_gateway.native.lane import Lane
from stoker_gateway.native.models import ServedModel
from stoker_gateway.refusals import invalid

MAX_WAITING = 1024
_BAN = -100.0


class GrammarWriter:
    """Schemas are checked on threads of their own, so that no prompt waits for one."""

    def __init__(self) -> None:
        self._lane = Lane("grammar", 2, MAX_WAITING, "schemas are waiting to be checked")

    async def write(self, request: GenerationRequest, model: ServedModel, prompt: Sequence[int]) -> str:
        tools = _tools_of(request)
        if not needs_grammar(tools, request.schema):
            return ""
        if request.ignore_eos:
            raise invalid("ignore_eos", "an answer that follows a schema or must call a tool ends when it is whole")
        thinking = thinking_of(model.codec, request, prompt)
        with self._lane.place():
            return await self._lane.run(answer_grammar, model.codec.dialect, tools, request.schema, thinking)


def sampling_for(request: GenerationRequest, model: ServedModel, max_tokens: int) -> Sampling:
    sampling, tools, call_token_id = request.sampling, _tools_of(request), model.codec.dialect.call_token_id
    if any(token_id >= model.vocab_size for token_id, _ in sampling.logit_bias):
        raise invalid("logit_bias", f"token ids must be from 0 to {model.vocab_size - 1}")
    if sampling.min_tokens > max_tokens:
        raise invalid("min_tokens", f"the answer can have at most {counted(max_tokens, 'token')}")
    if tools.offered and not tools.allowed and call_token_id is not None:
        return replace(sampling, logit_bias=tuple((dict(sampling.logit_bias) | {call_token_id: _BAN}).items()))
    return sampling


def _tools_of(request: GenerationRequest) -> Tools:
    return request.prompt.tools if isinstance(request.prompt, Chat) else Tools()
