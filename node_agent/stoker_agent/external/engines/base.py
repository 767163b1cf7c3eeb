"""What the adapter needs to know of an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from stoker_agent.external.metrics import Page
from stoker_agent.external.server import Server, ServerError
from stoker_core.errors import StokerError
from stoker_core.external import Figure
from stoker_core.protocol import Engine, Role


@dataclass(frozen=True)
class Profile:
    """What a server says of itself. None is what it does not say."""

    engine: Engine
    served_name: str
    version: str | None = None
    source: str | None = None
    role: Role | None = None
    context_tokens: int | None = None
    kv_tokens: int | None = None
    max_running: int | None = None
    listens_on: str | None = None
    bootstrap_port: int | None = None
    switches_role: bool = False


@dataclass(frozen=True)
class Levels:
    """A page's gauges."""

    running: float | None = None
    queued: float | None = None
    kv_share: float | None = None
    kv_tokens: int | None = None
    host_bytes: tuple[int, int] | None = None  # used, and in all
    tokens_per_step: float | None = None  # of one stream, with speculation


@dataclass(frozen=True)
class Growth:
    """What happened between two pages."""

    prompt_tokens: float | None = None  # `cached_tokens` are among them
    cached_tokens: float | None = None
    generated_tokens: float | None = None
    preemptions: float | None = None
    completed: float | None = None
    cancelled: float | None = None
    failed: float | None = None
    rejected: float | None = None
    drafts: float | None = None
    drafted_tokens: float | None = None
    accepted_tokens: float | None = None
    ttft: dict[float, float] | None = None
    inter_token: dict[float, float] | None = None
    work: float | None = None  # in any unit; it moves in the middle of a request


@dataclass(frozen=True)
class Switch:
    """How an attempt to change a running server's role went."""

    refusal: str | None = None
    try_again: bool = False
    safe_to_restore: bool = True


class Driver(ABC):
    """It keeps no state. A call to the server may raise `ServerError`."""

    engine: ClassVar[Engine]
    prefix: ClassVar[str]  # of its metrics, and the `owned_by` of its models
    metric_names: ClassVar[frozenset[str]]
    metrics_advice: ClassVar[str]
    patience_s: ClassVar[float]  # the longest that it may work with nothing to show
    published_late: ClassVar[frozenset[Figure]] = frozenset()  # absent from the page while they are zero
    batch_flags: ClassVar[tuple[str, ...]] = ()  # that set the tokens in a step, where routing needs them
    updates_weights: ClassVar[bool] = False

    @abstractmethod
    async def describe(self, server: Server, card: object, name: str) -> Profile:
        """`card` is the first entry of `/v1/models`, and `name` its id."""

    @abstractmethod
    def levels(self, page: Page) -> Levels: ...

    @abstractmethod
    def growth(self, page: Page) -> Growth:
        """Of a page that holds differences."""

    async def check(self, server: Server) -> None:
        """Raises unless it is up. It must not make the server compute."""
        if (answer := await server.ask("/health")).status != 200:
            raise ServerError(server.complaint("/health", answer))

    async def has_changed(self, server: Server, profile: Profile) -> bool:
        """Whether it has taken other weights or another role without a restart."""
        return False

    async def switch_role(self, server: Server, role: Role) -> Switch:
        return Switch(f"{self.engine} cannot change its role while it runs")

    async def update_weights(self, server: Server, source: str) -> None:
        raise StokerError(f"{self.engine} cannot take other weights while it runs; restart {server.url} with {source}")


DRAFT_NAMES = tuple(f"spec_decode_num_{each}_total" for each in ("drafts", "draft_tokens", "accepted_tokens"))
