"""An agent's copy of the named tokens, which it compares with the other agents' copies."""

import asyncio
import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import digest_of
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.saved import read_saved, save
from stoker_fleet.tokens import EXCHANGE_PATH, MAX_TOKENS, Exchange, NamedToken, TokenRole, merged

log = logging.getLogger(__name__)

FILE_NAME = "tokens.json"
FILE_VERSION = 1
COMPARE_S = 5.0
_PEERS_AT_ONCE = 3


class _Saved(msgspec.Struct):
    version: int
    tokens: list[NamedToken]


class TokenDesk:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._file = post.directory / FILE_NAME
        self._attending: dict[asyncio.Transport, str] = {}  # the digest of each request's token
        self._unsaved = False
        self._use(_read(self._file))

    def holder_of(self, secret: str) -> tuple[NamedToken, TokenRole] | None:
        return self._holders.get(digest_of(secret))  # a look-up's timing tells of the hash, not of the secret

    @contextmanager
    def attending(self, request: web.Request, token: NamedToken) -> Iterator[None]:
        """A revocation cuts the request short: a console's stream would otherwise last for days."""
        if (transport := request.transport) is None:
            raise ConnectionResetError("the client has left")
        self._attending[transport] = token.digest
        try:
            yield
        finally:
            self._attending.pop(transport, None)

    def journal(self, text: str, actor: str) -> None:
        self._post.node.store.journal(self._post.node.id, text, actor)
        self._post.node.announce()

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(EXCHANGE_PATH, Exchange, self._exchange)]

    async def run(self) -> None:
        """An agent that has none asks nobody: those that have some tell it."""
        while True:
            others = [node.id for node in self._post.client.config.nodes if node.id != self._post.node.id]
            if self._tokens:
                await asyncio.gather(*map(self._compare, random.sample(others, min(len(others), _PEERS_AT_ONCE))))
            await asyncio.sleep(COMPARE_S)

    async def _compare(self, node_id: str) -> None:
        try:
            link = self._post.client.link(node_id)
            self._add(await link.ask(EXCHANGE_PATH, Exchange(tuple(self._tokens)), list[NamedToken]))
        except (UnreachableError, KeyError):  # it is down, or has just been removed
            pass
        except StokerError as error:
            log.warning("comparing tokens with %s: %s", node_id, error)

    async def _exchange(self, exchange: Exchange) -> list[NamedToken]:
        self._add(exchange.tokens)
        for token in exchange.tokens if exchange.actor else ():
            change = "created" if token.revoked_at is None else "revoked"
            self.journal(f"{change} the {token.role} token {token.name}", exchange.actor)
        return self._tokens

    def _add(self, tokens: Iterable[NamedToken]) -> None:
        every = merged([*self._tokens, *tokens])
        if len(every) > MAX_TOKENS:
            raise StokerError(f"a fleet can have {MAX_TOKENS} named tokens, revoked ones included")
        if every != self._tokens or self._unsaved:
            self._use(every)  # first, so that a full disk does not keep a revoked token working
            self._unsaved = True
            save(self._file, msgspec.json.encode(_Saved(FILE_VERSION, every)))
            self._unsaved = False

    def _use(self, tokens: list[NamedToken]) -> None:
        self._tokens = tokens
        live = [token for token in tokens if token.revoked_at is None]
        self._holders = {token.readonly_digest: (token, TokenRole.VIEWER) for token in live}
        self._holders |= {token.digest: (token, token.role) for token in live}
        for transport, digest in list(self._attending.items()):
            if digest not in self._holders:
                transport.abort()


def _read(file: Path) -> list[NamedToken]:
    try:
        saved = read_saved(file, _Saved, FILE_VERSION)
    except StokerError as error:
        raise StokerError(f"{error}; move it away, and the other agents restore it") from error
    return saved.tokens if saved else []
