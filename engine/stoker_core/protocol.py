"""What a worker and a gateway say to each other: token ids, or for another engine's server, its HTTP calls.

One WebSocket carries all of a gateway's requests as MessagePack. Structs travel as maps, so a field with a default can
be added freely. One that an older worker must not ignore (a grammar, an image) also raises `PROTOCOL_VERSION`.
"""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from stoker_core.cache_report import TierName
from stoker_core.images import Image, Patching
from stoker_core.kv_format import KvFormat

PROTOCOL_VERSION = 3
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_GRAMMAR_CHARACTERS = 2**20
TRIAL_TOKENS = 2  # one from a prompt step, and one from a decode step
KEY_BYTES = 8  # of a block's name, in a gateway's index; a collision there can cost a miss, and nothing worse
PLACES = {TierName.DEVICE: 1, TierName.HOST: 2, TierName.DISK: 4}  # bits


class Role(StrEnum):
    """A routing label. Every worker can do both jobs."""

    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


class Engine(StrEnum):
    """Other than ours."""

    VLLM = "vllm"
    SGLANG = "sglang"
    LLAMA_CPP = "llama.cpp"


class HandOff(StrEnum):
    """How another engine's prefill and decode servers pass KV."""

    NIXL = "nixl"  # vLLM
    MOONCAKE = "mooncake"  # vLLM
    SGLANG = "sglang"


class Availability(StrEnum):
    """What an operator lets a worker take. Listed from most to least."""

    OPEN = "open"
    CORDONED = "cordoned"  # no new requests
    DRAINING = "draining"  # and its streams move away
    RETIRING = "retiring"  # and each gateway hangs up once none of its requests could need this worker

    @property
    def sheds_streams(self) -> bool:
        return self in (Availability.DRAINING, Availability.RETIRING)


class Duty(Struct, frozen=True):
    """All that can change about a worker without a restart."""

    role: Role
    availability: Availability = Availability.OPEN


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are drawn. A draw depends only on the logits, `seed` and the position, not on the worker."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # a signed 64-bit integer
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, what is added to its logit)
    min_tokens: int = 0  # of output, before a stop token may be drawn; a grammar that has ended overrides it


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at one position, before penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, log-probability), likeliest first


class Ticket(Struct, frozen=True):
    """Where to pull the KV of a request's first `token_count` tokens, while the holder's lease lasts."""

    host: str
    port: int
    lease_id: str
    token_count: int


class Peer(Struct, frozen=True):
    """Another worker that, as far as the gateway knows, has a request's first `token_count` tokens cached."""

    worker_id: str
    host: str
    port: int
    token_count: int


class Submit(Struct, frozen=True, tag=True, omit_defaults=True):
    """Start or continue a request.

    token_ids  |------ prompt ------|-- output made elsewhere --|
               0               prompt_length
    """

    request_id: str
    token_ids: list[int]
    prompt_length: int
    max_tokens: int  # of output in all, including what `token_ids` already holds
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    tenant: str = ""  # requests of different tenants share no cache
    hand_off: bool = False  # stop after one token and lease the KV to another worker
    ticket: Ticket | None = None
    alone: bool = False  # share no step for the first `TRIAL_TOKENS`, so that a crash has one suspect
    peer: Peer | None = None
    grammar: str = ""  # in llguidance's Lark dialect; the whole output follows it, what was made elsewhere included
    images: tuple[Image, ...] = ()  # in the order of the prompt
    background: bool = False  # it gives way to every other request


class Move(Struct, frozen=True, tag=True):
    """Hand a running request off at its next token."""

    request_id: str


class Release(Struct, frozen=True, tag=True):
    """Stop a request and drop its lease. Safe to repeat, and for ids that the worker does not know."""

    request_id: str


class Welcome(Struct, frozen=True, tag=True):
    """The gateway has accepted the worker's offer, and may send requests until it hangs up."""


class Resync(Struct, frozen=True, tag=True):
    """The gateway has missed some `CacheChanges`, and wants them from the start."""


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    HANDED_OFF = "handed_off"


class Pull(Struct, frozen=True, omit_defaults=True):
    """How the pull of a ticket's KV went."""

    seconds: float
    moved_bytes: int  # what the worker had cached did not move
    error: str | None = None  # why it failed; the worker then computes what is missing


class Output(Struct, omit_defaults=True, gc=False):
    """What one step made for one request."""

    request_id: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    cached_tokens: int = 0  # in the first output: prompt tokens found in any tier or on a peer
    finish: Finish | None = None
    ticket: Ticket | None = None  # with HANDED_OFF
    queued_s: float | None = None  # in the first output: from the `Submit` until its pull or its first step began
    pull: Pull | None = None  # in the first output, unless there was no ticket or nothing to pull


class Outputs(Struct, frozen=True, tag=True, omit_defaults=True):
    outputs: list[Output]
    pulls: dict[str, Pull] = {}  # by request: sent alone as a pull ends, since the first output may be far off


class CacheChanges(Struct, frozen=True, tag=True):
    """Where some blocks are now. They follow a `Welcome` or a `Resync`, and begin with all that the worker holds."""

    serial: int  # rises by one; at 0, whatever was known of the worker's cache is void
    keys: bytes  # `KEY_BYTES` for each block
    places: bytes  # one for each block: its `PLACES`, or 0 if it is gone


class TrialBegins(Struct, frozen=True, tag=True):
    """From here until its trial ends, the worker computes nothing but this request."""

    request_id: str


class Refusal(StrEnum):
    BUSY = "busy"
    TOO_LONG = "too_long"
    INVALID = "invalid"
    GRAMMAR = "grammar"  # the client's fault, and the same on every worker; it may come in the middle of an answer
    LOST = "lost"  # an external worker's server cannot be reached, or broke off its answer


class Refused(Struct, frozen=True, tag=True):
    request_id: str
    reason: Refusal
    message: str


class Forward(Struct, frozen=True, tag=True):
    """A POST of JSON to an external worker's server. A `Release` closes its connection."""

    request_id: str
    path: str  # "/v1/chat/completions" or "/v1/completions"
    body: bytes
    headers: dict[str, str] = {}  # the adapter adds the content type and the server's key


class Relayed(Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    """A piece of the answer to a `Forward`, cut anywhere. If the server is lost, a `Refused` with LOST ends them."""

    request_id: str
    status: int
    data: bytes = b""
    last: bool = False


class ExternalOffer(Struct, frozen=True):
    engine: Engine
    served_name: str  # that the server wants as `model`
    hand_off: HandOff | None = None
    bootstrap: tuple[str, int] | None = None  # a prefill server's host and port, as a decode server reaches it
    engine_ids: tuple[str, ...] = ()  # of a vLLM prefill server with Mooncake, by data-parallel rank
    starts: int = 1  # when it changes, the server's cache is empty


class Offer(Struct, frozen=True, tag=True):
    """What a worker serves. It is the first message on a connection, and is sent again when anything in it changes."""

    protocol_version: int
    worker_id: str
    model: str
    version: str  # of the weights and the text files together
    role: Role
    kv_format: KvFormat
    vocab_size: int
    context_tokens: int
    kv_tokens: int
    max_running: int
    step_tokens: int
    availability: Availability = Availability.OPEN
    stalled: bool = False
    kv_address: tuple[str, int] | None = None  # where peers pull from
    patching: Patching | None = None  # None if it takes no images
    external: ExternalOffer | None = None  # then it takes `Forward`, and its `kv_format` is a `nominal_format`

    @property
    def needs_partner(self) -> bool:
        """It can do only the job of its role."""
        return self.external is not None and self.external.hand_off is HandOff.SGLANG


class TextFiles(Struct, frozen=True):
    """The files that a gateway needs to turn a model's text into tokens and back, by name."""

    files: dict[str, str]


ToWorker = Submit | Move | Release | Welcome | Resync | Forward
FromWorker = Offer | Outputs | Refused | TrialBegins | CacheChanges | Relayed
Client = Callable[[FromWorker], None]  # sends to one gateway, without waiting
