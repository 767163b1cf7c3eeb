"""Clients' API keys. A secret is made where it is asked for, and only its hash goes to the lead."""

import hashlib
import re
import secrets
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.words import counted
from stoker_fleet.operation import Actor

KEYS_VERSION = 1
SECRET_PREFIX = "stk_"
MAX_KEYS = 10_000
MAX_LIMIT = 10**12
RING_WAIT_S = 20.0  # for a change, before the lead answers a gateway with none
SPREAD_WAIT_S = 3.0  # for the gateways to take a change

_MAX_NAME_CHARS = 64
_TENANT = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_RESERVED_TENANT = re.compile(r"anonymous|operator|key-[0-9]+")

KeyId = Annotated[str, Meta(pattern=r"^k[0-9a-f]{8}\Z")]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Limit = Annotated[int, Meta(ge=1, le=MAX_LIMIT)]


def checked_tenant(typed: str) -> str:
    """Raises `ValueError`. Letter case carries no meaning, so that a slip does not split a tenant's cache and bill."""
    tenant = typed.strip().lower()
    if not _TENANT.fullmatch(tenant):
        raise ValueError("a tenant is 1 to 63 letters, digits, dots, dashes or underscores, from a letter or digit")
    if _RESERVED_TENANT.fullmatch(tenant):
        raise ValueError(f"the tenant {tenant!r} is reserved")
    return tenant


def checked_name(typed: str) -> str:
    """Raises `ValueError`."""
    name = typed.strip()
    if len(name) > _MAX_NAME_CHARS or not name.isprintable():
        raise ValueError(f"a key's name is at most {_MAX_NAME_CHARS} printable characters")
    return name


class KeyTerms(Struct, frozen=True, forbid_unknown_fields=True):
    tenant: str
    name: str = ""  # for people
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None

    def __post_init__(self) -> None:
        if (checked_tenant(self.tenant), checked_name(self.name)) != (self.tenant, self.name):
            raise ValueError("a tenant is in lower case, and neither it nor a name has spaces around it")


class ApiKey(Struct, frozen=True):
    id: KeyId
    terms: KeyTerms
    created_at: float  # Unix time
    created_by: str
    revoked_at: float | None = None
    revoked_by: str | None = None


class KeyRing(Struct, frozen=True):
    """As the lead stores it, and each gateway its copy."""

    version: int = KEYS_VERSION
    stamp: str = ""  # new at each change; "" from a lead that has never had a key
    required: bool = False  # from the first key on, even once all are revoked
    keys: dict[Digest, ApiKey] = {}  # by the hash of each secret, oldest first


class KeyList(Struct, frozen=True):
    required: bool
    keys: list[ApiKey]  # oldest first


class RingQuery(Struct, frozen=True, forbid_unknown_fields=True):
    node: str  # the gateway's
    stamp: str | None  # of the ring that it last got


class KeyCreation(Struct, frozen=True, forbid_unknown_fields=True):
    id: KeyId
    digest: Digest
    terms: KeyTerms
    actor: Actor


class KeyRevocation(Struct, frozen=True, forbid_unknown_fields=True):
    id: KeyId
    actor: Actor


class Opening(Struct, frozen=True, forbid_unknown_fields=True):
    actor: Actor


class KeyChange(Struct, frozen=True):
    key: ApiKey | None
    behind: list[str]  # the nodes whose gateways have not taken it yet


def new_key() -> tuple[str, str]:
    """Its id, and its secret. The id is part of the secret, so that a key that has leaked can be named."""
    key_id = f"k{secrets.token_hex(4)}"
    return key_id, f"{SECRET_PREFIX}{key_id}_{secrets.token_hex(24)}"


def id_of(secret_or_id: str) -> str:
    return secret_or_id.strip().lower().removeprefix(SECRET_PREFIX).partition("_")[0]


def digest_of(secret: str) -> str:
    """A key or a named token has at least 192 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def limit_words(terms: KeyTerms) -> str:
    limits = ((terms.requests_per_minute, "request"), (terms.tokens_per_minute, "token"))
    words = " and ".join(counted(limit, unit) for limit, unit in limits if limit)
    return f"{words} a minute" if words else "no limits"


def key_words(key: ApiKey) -> str:
    return f"{key.id}{f' ({key.terms.name})' if key.terms.name else ''} of tenant {key.terms.tenant}"
