"""What gateways and the lead's queue say to each other.

Clients' JSON travels as opaque bytes, so that no item can make a whole message unreadable.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.queue import BatchId, BatchState
from stoker_fleet.usage import Count, Label

SUBMIT_PATH = "/v1/queue/submit"
LOOK_UP_PATH = "/v1/queue/look-up"
PULL_PATH = "/v1/queue/pull"
MAX_BATCH_ITEMS = 100_000
MAX_REFERENCE_CHARS = 1024
MAX_RESULT_BYTES = 4 * 2**20
MAX_HELD_ITEMS = 16_384  # by one gateway
CARRIED_BYTES = 8 * 2**20  # of items or results in one message, before the last is added
MAX_MESSAGE_BYTES = 64 * 2**20
LEASE_S = 20.0  # a gateway that has not pulled for so long has lost its items

LeaseId = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Origin(Struct, frozen=True):
    """Who sent a batch, and for what."""

    tenant: Label
    key: Label
    account: Label
    model: Label
    asked_as: Label
    session: str | None = None


class NewItem(Struct, frozen=True, array_like=True):
    body: bytes
    reference: str | None = None


class NewBatch(Struct, frozen=True):
    id: BatchId  # chosen by the gateway, so that it can send a batch again after a lost answer
    origin: Origin
    items: Annotated[list[NewItem], Meta(min_length=1, max_length=MAX_BATCH_ITEMS)]


class BatchLookUp(Struct, frozen=True):
    id: BatchId
    tenant: Label
    cancel: bool = False


class Tokens(Struct, frozen=True, array_like=True):
    input: Count = 0  # the cached ones included
    cached: Count = 0
    output: Count = 0


class Response(Struct, frozen=True, array_like=True):
    reference: str | None
    succeeded: bool
    content: bytes | None  # JSON: its result or its error; None if it was cancelled first


class BatchAnswer(Struct, frozen=True):
    state: BatchState
    asked_as: str
    items: int
    done: int
    tokens: Tokens
    responses: list[Response] = []  # in the order of the requests, once it has ended


class Ending(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # it would fail again
    FAULTED = "faulted"  # it may or may not be to blame, so it gets a few attempts
    RETURNED = "returned"  # the fleet could not run it, which is never held against it


class Outcome(Struct, frozen=True, array_like=True):
    lease: LeaseId
    ending: Ending
    content: bytes = b""
    tokens: Tokens = Tokens()


class Pull(Struct, frozen=True):
    """Safe to send again. Any lease of this gateway that it does not name is over."""

    gateway: Label  # its node's id
    outcomes: list[Outcome] = []
    holding: list[LeaseId] = []  # this renews them
    wanted: dict[str, Annotated[int, Meta(ge=0, le=MAX_HELD_ITEMS)]] = {}  # items, by model
    missed_grant: bool = False  # its last pull had no answer, so it never had the items that it does not name


class LeasedItem(Struct, frozen=True, array_like=True):
    lease: int
    batch: str
    position: int
    body: bytes


class Grant(Struct, frozen=True):
    items: list[LeasedItem] = []
    origins: dict[str, Origin] = {}  # by batch
    revoked: list[int] = []  # leases whose work should stop
