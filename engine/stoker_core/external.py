"""Another engine's server, as a worker: how its adapter is started, and what that says of it.

The adapter is a small process that stands where our engine would. It answers the agent and the gateways as any worker
does, and passes HTTP calls through to the server.
"""

import hashlib
from enum import StrEnum

from msgspec import Struct

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.protocol import Availability, Engine, HandOff, Role

ADAPTER_MODULE = "stoker_agent.external"


class Figure(StrEnum):
    """What an engine may or may not report."""

    RUNNING = "running"
    QUEUED = "queued"
    KV_USE = "kv_use"
    PROMPT_TOKENS = "prompt_tokens"
    CACHED_TOKENS = "cached_tokens"
    GENERATED_TOKENS = "generated_tokens"
    PREEMPTIONS = "preemptions"
    HOST_TIER = "host_tier"
    SPECULATION = "speculation"
    TTFT = "ttft"
    INTER_TOKEN = "inter_token"
    ENDINGS = "endings"  # how many requests have ended


class Ability(StrEnum):
    """What can be done to an external worker. Any can be cordoned and drained."""

    RESTART = "restart"
    ROLE = "role"
    RELOAD = "reload"


class ExternalReport(Struct, frozen=True):
    """In a `WorkerReport`, only the figures that are `known` mean anything."""

    url: str  # the server's own, without any credentials
    launched: bool  # by its adapter, and not adopted
    engine: Engine | None = None  # None until it is recognised
    engine_version: str | None = None
    served_name: str | None = None
    hand_off: HandOff | None = None
    known: frozenset[Figure] = frozenset()
    abilities: frozenset[Ability] = frozenset()
    outage: str | None = None  # why the server cannot serve: it is unreachable, unhealthy or no known engine
    kv_share: float | None = None  # in use, from 0 to 1
    starts: int = 1  # of the server, as far as its counters and its process show
    pid: int | None = None  # of a launched one
    role_refusal: str | None = None  # why it keeps another role than the one that it is told to have
    weights: str | None = None  # the path that a server which can update them has loaded
    unfit: bool = False  # it answers, so no restart ends its outage: it is the wrong server, or wants another key


class AdapterSpec(Struct, frozen=True):
    """An adapter's one command-line argument, as JSON. It has a `url` or a `command`."""

    id: str
    model: str
    source: str  # fills `{source}`
    role: Role
    host: str  # its node's
    engine: Engine | None = None  # None takes whichever answers
    hand_off: HandOff | None = None
    url: str | None = None
    command: tuple[str, ...] = ()  # with `{source}`, `{port}`, `{role}`, `{kv_role}` and `{bootstrap_port}`
    environment: dict[str, str] = {}  # for the command; its values are filled in likewise
    device: str = "auto"  # "cuda:N,M" sets the command's CUDA_VISIBLE_DEVICES
    api_key_file: str | None = None
    bootstrap_port: int | None = None
    max_running: int | None = None  # else the server's own figure, or a default
    availability: Availability = Availability.OPEN
    waits_to_load: bool = False  # launch nothing, and update no weights, until `POST /v1/load`
    updates_weights: bool = False  # `source` is a reload's, so an adopted server that has other weights must take it
    watch_only: bool = False  # only read the server: never switch its role or weights, and send it no request


def external_version(source: str) -> str:
    """The files are not ours to read, so a version is only the name of its source."""
    return "x" + hashlib.blake2b(source.encode(errors="replace"), digest_size=8).hexdigest()[:11]


def nominal_format(source: str) -> KvFormat:
    """Enough for routing: who can pair, and how finely prefixes are matched."""
    return KvFormat(external_version(source), "float16", 16, (CacheGroup("external", 1, 1, 1),))
