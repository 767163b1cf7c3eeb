"""Which engine is behind a URL."""

import re

from stoker_agent.external.engines.base import Driver, Profile
from stoker_agent.external.engines.llama_cpp import LlamaCpp
from stoker_agent.external.engines.sglang import Sglang
from stoker_agent.external.engines.vllm import Vllm
from stoker_agent.external.server import Loading, Server, ServerError, Unfit, dig, exact_name, open_session, read_key
from stoker_core.protocol import Engine

DRIVERS: dict[Engine, Driver] = {driver.engine: driver for driver in (Vllm(), Sglang(), LlamaCpp())}


async def recognise(url: str, api_key_file: str | None = None) -> Profile:
    """It only reads. A `StokerError` names the cause; a `Loading` one is worth another try."""
    async with open_session() as session:
        return await identify(Server(session, url, read_key(api_key_file)))


async def identify(server: Server, expected: Engine | None = None) -> Profile:
    answer = await server.ask("/v1/models")
    if answer.status == 503 and server.message(answer) == "Loading model":
        raise Loading(f"{server.url} is still loading its model")
    if answer.status >= 500:
        raise ServerError(server.complaint("/v1/models", answer))
    card = dig(answer.json, "data", 0) if answer.status == 200 else None
    name = exact_name(dig(card, "id"))
    driver = await _driver_of(server, card) if name else None
    if name is None or driver is None:
        clue = "neither /v1/models nor /metrics names one" if name else "/v1/models lists no model"
        raise Unfit(f"{server.url} is no known engine (vLLM, SGLang or llama.cpp): {clue}")
    if expected and driver.engine is not expected:
        raise Unfit(f"{server.url} is {driver.engine}, but its model's `engine` is {expected}")
    return await driver.describe(server, card, name)


async def _driver_of(server: Server, card: object) -> Driver | None:
    if owner := next((each for each in DRIVERS.values() if each.prefix == dig(card, "owned_by")), None):
        return owner
    page = (await server.ask("/metrics")).body
    return next((each for each in DRIVERS.values() if re.search(f"(?m)^{each.prefix}:".encode(), page)), None)
