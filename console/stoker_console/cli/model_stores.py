"""The model stores of a fleet, as `stoker models` reaches them and waits for them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rich.live import Live

from stoker_console.cli.common import unknown_name
from stoker_console.cli.output import Output, as_text
from stoker_console.ui.drawing.lines import text
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.inventory import Inventory

_ANSWER_WAIT_S = 75.0  # the agent may be waiting for a hub, or for its store's lock
_LIST_WAIT_S = 10.0
_POLL_S = 0.2
_MAX_SILENT_POLLS = 150  # a pull outlives a restart of its agent

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Store:
    inventories: dict[str, Inventory]  # by node; the agents of one host may share a store

    @property
    def node(self) -> str:
        return next(iter(self.inventories))

    @property
    def inventory(self) -> Inventory:
        return self.inventories[self.node]

    @property
    def name(self) -> str:
        return ", ".join(self.inventories)


@dataclass(frozen=True)
class Outcome:
    """How work on one node stands."""

    text: str
    progress: Progress | None = None  # while it runs
    failed: bool = False
    details: Mapping[str, object] | None = None  # for JSON


def read_stores(config: FleetConfig, nodes: list[str] | None) -> tuple[list[Store], dict[str, str]]:
    """Also why each silent node is silent."""
    known = [node.id for node in config.nodes]
    for node in nodes or ():
        if node not in known:
            raise unknown_name("node", node, known)
    shared: dict[str, dict[str, Inventory]] = {}
    silent = {}
    for node, answer in ask_each(config, "list", dict.fromkeys(nodes or known), Inventory).items():
        if isinstance(answer, StokerError):
            silent[node] = str(answer)
        else:
            shared.setdefault(answer.store_id, {})[node] = answer
    if not shared:
        raise StokerError(f"no node agent answers; {next(iter(silent.values()))}. Is the fleet running?")
    return [Store(inventories) for inventories in shared.values()], silent


def ask_each(
    config: FleetConfig, verb: str, bodies: Mapping[str, object], answer_type: type[Answer]
) -> dict[str, Answer | StokerError]:
    async def ask_all() -> dict[str, Answer | StokerError]:
        async with connect(config) as client:
            return await _for_each(bodies, lambda node: _ask(client, node, verb, bodies[node], answer_type))

    return asyncio.run(ask_all())


def wait_for(
    config: FleetConfig, nodes: Iterable[str], outcome_of: Callable[[str, Inventory], Outcome], output: Output
) -> dict[str, Outcome]:
    outcomes = {node: Outcome("starting", Progress("starting")) for node in nodes}

    async def follow(client: FleetClient, node: str, show: Callable[[], None]) -> None:
        silent_polls = 0
        while True:
            try:
                outcomes[node] = outcome_of(node, await _ask(client, node, "list", None, Inventory))
                silent_polls = 0
            except UnreachableError:
                if (silent_polls := silent_polls + 1) > _MAX_SILENT_POLLS:
                    raise
            if outcomes[node].progress is None:
                return
            show()
            await asyncio.sleep(_POLL_S)

    async def follow_all(show: Callable[[], None]) -> dict[str, StokerError | None]:
        async with connect(config) as client:
            return await _for_each(outcomes, lambda node: follow(client, node, show))

    with _display(outcomes, output) as show:
        errors = asyncio.run(follow_all(show))
    return outcomes | {node: Outcome(str(error), failed=True) for node, error in errors.items() if error}


async def _ask(client: FleetClient, node: str, verb: str, body: object, answer_type: type[Answer]) -> Answer:
    wait_s = _LIST_WAIT_S if verb == "list" else _ANSWER_WAIT_S
    return await client.link(node).ask(f"/v1/models/{verb}", body, answer_type, wait_s)


async def _for_each(nodes: Iterable[str], work: Callable[[str], Awaitable[Answer]]) -> dict[str, Answer | StokerError]:
    async def attempt(node: str) -> tuple[str, Answer | StokerError]:
        try:
            return node, await work(node)
        except StokerError as error:
            return node, error

    return dict(await asyncio.gather(*map(attempt, nodes)))


@contextmanager
def _display(outcomes: Mapping[str, Outcome], output: Output) -> Iterator[Callable[[], None]]:
    """A terminal is redrawn. Anything else gets a line at each quarter of a phase."""
    if output.console.is_interactive:
        with Live(console=output.console, transient=True, auto_refresh=False) as live:
            yield lambda: live.update(
                as_text(text(f"{node}: {outcome.text}") for node, outcome in outcomes.items()), refresh=True
            )
        return
    stages: dict[str, object] = {}

    def print_news() -> None:
        for node, outcome in outcomes.items():
            if progress := outcome.progress:
                stage = progress.phase, 4 * progress.done_bytes // max(progress.total_bytes, 1)
                if stages.get(node) != stage:
                    stages[node] = stage
                    output.say(f"{node}: {outcome.text}")

    yield print_news
