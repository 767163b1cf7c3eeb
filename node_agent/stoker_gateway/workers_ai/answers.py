"""The two shapes of an answer from `/ai/run`."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from aiohttp import web

from stoker_gateway.backend import CallPiece, Chat, Delta, RequestError, Usage, joined_calls
from stoker_gateway.chat.reply import json_object
from stoker_gateway.openai_api.answers import ChatAnswer, Json, usage_json
from stoker_gateway.openai_api.parsing import Call
from stoker_gateway.workers_ai.errors import envelope, failure, failure_response
from stoker_gateway.workers_ai.parsing import answers_as_openai


class RunAnswer(ChatAnswer):
    """A chat completion, in the envelope."""

    def result(self, choices: Sequence[Delta], usage: Usage) -> Json:
        return super().whole(choices, usage)

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        return envelope(self.result(choices, usage))

    def last_chunks(self, usage: Usage) -> list[Json]:
        return [*super().last_chunks(usage), {"response": "", "usage": usage_json(usage)}]

    def error_chunk(self, error: RequestError) -> Json:
        return super().error_chunk(error) | failure(error)  # readers of either shape see that it failed

    def error_response(self, error: RequestError) -> web.Response:
        return failure_response(error)


class ClassicAnswer(RunAnswer):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._pieces: list[CallPiece] = []  # this shape has no way to send part of a call

    def result(self, choices: Sequence[Delta], usage: Usage) -> Json:
        (delta,) = choices
        result = self.chunk(delta) | {"usage": usage_json(usage)}
        if self._call.generation.schema and delta.finish_reason == "stop":
            with suppress(msgspec.DecodeError, RecursionError):  # a stop string may have cut it short
                result["response"] = msgspec.json.decode(delta.text, type=msgspec.Raw)
        return result

    def chunk(self, delta: Delta) -> Json:
        chunk: Json = {"response": delta.text}
        if delta.reasoning:
            chunk["reasoning_content"] = delta.reasoning
        self._pieces += delta.calls
        if delta.finish_reason and self._pieces:
            chunk["tool_calls"] = list(map(_classic_call, joined_calls(self._pieces)))
        return chunk

    def last_chunks(self, usage: Usage) -> list[Json]:
        return super().last_chunks(usage)[-1:]


def answer_for(call: Call) -> RunAnswer:
    generation = call.generation
    as_openai = answers_as_openai(generation.model) and isinstance(generation.prompt, Chat)
    return RunAnswer(call) if as_openai else ClassicAnswer(call)


def _classic_call(call: CallPiece) -> Json:
    if json_object(call.arguments) is None:
        return {"name": call.name, "arguments": call.arguments}
    on_one_line = msgspec.json.format(call.arguments, indent=-1)  # a newline would end a stream's frame
    return {"name": call.name, "arguments": msgspec.Raw(on_one_line)}
