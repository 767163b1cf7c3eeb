"""Named tokens for people. Agents keep only their hashes, and each has all of them, so that none needs the lead."""

import secrets
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.auth import READONLY_PREFIX, readonly_token
from stoker_fleet.api_keys import Digest, digest_of
from stoker_fleet.operation import Actor

EXCHANGE_PATH = "/v1/tokens/exchange"
MAX_TOKENS = 2000  # revoked ones too
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,62}\Z"
OPERATOR_PREFIX = "operator-"

Time = Annotated[float, Meta(ge=0, le=2**35)]


class TokenRole(StrEnum):
    VIEWER = "viewer"
    OPERATOR = "operator"


class NamedToken(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    role: TokenRole
    digest: Digest
    readonly_digest: Digest  # of what `--readonly` derives from it
    created_at: Time
    revoked_at: Time | None = None


class Exchange(Struct, frozen=True):
    """An agent adds these to its own, and answers with all that it then has."""

    tokens: Annotated[tuple[NamedToken, ...], Meta(max_length=MAX_TOKENS)] = ()
    actor: Actor = ""  # given to one agent only, which journals the change


def new_token(name: str, role: TokenRole) -> tuple[NamedToken, str]:
    """And its secret."""
    secret = (READONLY_PREFIX if role is TokenRole.VIEWER else OPERATOR_PREFIX) + secrets.token_hex(32)
    return NamedToken(name, role, digest_of(secret), digest_of(readonly_token(secret)), time.time()), secret


def merged(tokens: Iterable[NamedToken]) -> list[NamedToken]:
    """The same in any order, and a revocation always wins, so that no stale copy can bring a token back."""
    by_preference = sorted(tokens, key=lambda token: (token.revoked_at is not None, -(token.revoked_at or 0)))
    unique = {token.digest: token for token in by_preference}
    return sorted(unique.values(), key=lambda token: (token.created_at, token.digest))
