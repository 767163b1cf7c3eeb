"""What can be learned of a server before a run: its workers, how long a request may be, and what load suits it."""

import re
from dataclasses import dataclass

from stoker_console.load.bench import Server, choose_model
from stoker_console.load.endpoint import Dialect, open_endpoint
from stoker_console.load.schedule import Request
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.config import FleetConfig
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView

ASSUMED_LIMIT_TOKENS = 4096
_SLOW_MEAN_PROMPT_TOKENS = 400  # under a second's work for two cores, or for a simulated worker
_CPU_RATE_PER_S = 0.4
_MOST_SIMULATED_RATE_PER_S = 16.0  # every token passes through one real gateway, and this process
_FAR_TOO_LONG = Request((), max_tokens=2**30, token_ids=b"\x80")
_LIMIT_IN_REFUSAL = re.compile(r"exceed (the [\w' ]{1,40}) of (\d{1,9}) tokens")


@dataclass(frozen=True)
class Limit:
    """On a prompt and its answer together."""

    tokens: int
    source: str


@dataclass(frozen=True)
class Workers:
    """Those that serve one model. None are known of a server that is not the fleet's."""

    ready: tuple[WorkerStatus, ...] = ()
    simulated: bool = False

    def pool(self, role: Role) -> list[str]:
        """Those that do a job. With none of their own, the other pool does it."""
        fitting = [worker for worker in self.ready if worker.role in (role, Role.MIXED)]
        return [worker.id for worker in fitting or self.ready]

    @property
    def mean_prompt_tokens(self) -> int | None:
        return _SLOW_MEAN_PROMPT_TOKENS if self.simulated or self._on_cpu else None

    @property
    def rate_per_s(self) -> float:
        """CPU workers share their host's cores, so more of them are no faster."""
        rate_per_s = _CPU_RATE_PER_S if self._on_cpu else max(1.0, len(self.pool(Role.PREFILL)))
        return min(rate_per_s, _MOST_SIMULATED_RATE_PER_S) if self.simulated else rate_per_s

    @property
    def smallest_pool(self) -> Limit | None:
        sizes = [worker.report.capacity.kv_tokens for worker in self.ready if worker.report and worker.report.capacity]
        return Limit(min(sizes), "the smallest KV pool") if sizes else None

    @property
    def _on_cpu(self) -> bool:
        return any(worker.report and worker.report.device == "cpu" for worker in self.ready)


@dataclass(frozen=True)
class Target:
    model: str
    workers: Workers
    limit: Limit


async def find_workers(config: FleetConfig | None, model: str) -> Workers:
    """A benchmark needs only the gateway, so agents that cannot be asked are no error."""
    try:
        view: FleetView | None = await read_fleet(config) if config else None
    except StokerError:
        view = None
    if view is None:
        return Workers()
    ready = [w for w in view.workers if w.model == model and w.state is State.READY and not w.cordoned]
    return Workers(tuple(ready), any(node.status and node.status.host.simulated for node in view.nodes))


async def find_target(server: Server, config: FleetConfig | None, context_tokens: int | None) -> Target:
    """`config` is of the fleet behind `server`, if one is. `context_tokens` overrides whatever they would say."""
    if context_tokens:
        async with open_endpoint(server.url, server.api_key, server.timeout_s, server.ca_file) as endpoint:
            model = await choose_model(endpoint, server)
        return Target(model, await find_workers(config, model), Limit(context_tokens, "--context"))
    model, stated = await _stated_limit(server)
    workers = await find_workers(config, model)
    limits = [stated or Limit(ASSUMED_LIMIT_TOKENS, "a guess, which --context replaces"), workers.smallest_pool]
    return Target(model, workers, min(filter(None, limits), key=lambda limit: limit.tokens))


async def _stated_limit(server: Server) -> tuple[str, Limit | None]:
    async with open_endpoint(server.url, server.api_key, server.timeout_s, server.ca_file) as endpoint:
        model = await choose_model(endpoint, server)
        try:
            card = next((card for card in await endpoint.model_cards() if card.id == model), None)
        except StokerError:  # with --model, a server need have no list
            card = None
        if card and isinstance(card.max_model_len, int) and card.max_model_len > 1:
            return model, Limit(card.max_model_len, "the server's max_model_len")
        if card and card.owned_by == "stoker":  # which refuses this at once; another server might start on it
            reply, _ = await endpoint.ask(_FAR_TOO_LONG, Dialect(model, chat=False))
            if reply.failure and (match := _LIMIT_IN_REFUSAL.search(reply.failure.message)):
                return model, Limit(int(match[2]), match[1])
    return model, None
