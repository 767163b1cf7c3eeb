"""The OpenAI routes. The application needs `errors.openai_errors` among its middleware."""

import time
from collections.abc import Callable, Mapping

from aiohttp import web

from stoker_core.launch import json_response
from stoker_gateway.backend import Backend, Caller, RequestError
from stoker_gateway.openai_api.answers import Answer, ChatAnswer, CompletionAnswer, Json
from stoker_gateway.openai_api.bodies import read_body
from stoker_gateway.openai_api.exchange import Exchange, addressed
from stoker_gateway.openai_api.headers import new_request_id, session_key
from stoker_gateway.openai_api.parsing import Call, parse_chat, parse_completion

MAX_BODY_BYTES = 32 * 2**20

CallerOf = Callable[[web.Request], Caller]


def add_openai_routes(
    app: web.Application,
    backend: Backend,
    caller_of: CallerOf = lambda _: Caller(),
    aliases: Mapping[str, str] | None = None,
    prefix: str = "",
) -> None:
    """`aliases` gives a model's name by each of its other names."""
    routes = _Routes(backend, caller_of, aliases or {})
    app.router.add_post(f"{prefix}/v1/chat/completions", routes.chat)
    app.router.add_post(f"{prefix}/v1/completions", routes.complete)
    app.router.add_get(f"{prefix}/v1/models", routes.list_models)
    app.router.add_get(f"{prefix}/v1/models/{{name:.+}}", routes.show_model)


class _Routes:
    def __init__(self, backend: Backend, caller_of: CallerOf, aliases: Mapping[str, str]) -> None:
        self._backend = backend
        self._caller_of = caller_of
        self._aliases = aliases
        self._started_unix_s = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, parse_chat, ChatAnswer)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, parse_completion, CompletionAnswer)

    async def list_models(self, request: web.Request) -> web.Response:
        names = [*self._backend.models(), *self._aliases]
        return json_response({"object": "list", "data": list(map(self._model, names))})

    async def show_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if self._aliases.get(name, name) not in self._backend.models():
            raise RequestError(404, f"The model `{name}` does not exist.", code="model_not_found", param="model")
        return json_response(self._model(name))

    def _model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started_unix_s, "owned_by": "stoker"}

    async def _generate(
        self, request: web.Request, parse: Callable[[bytes, str, str | None], Call], answer_type: type[Answer]
    ) -> web.StreamResponse:
        call = parse(await read_body(request), new_request_id(), session_key(request))
        generation = addressed(call.generation, self._caller_of(request), self._aliases)
        return await Exchange(self._backend, request, call, generation).run(answer_type(call))
