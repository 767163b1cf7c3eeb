"""The lead's keys and a gateway's door, over HTTP."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import msgspec
import pytest
from aiohttp import web

from stoker_agent.accounts import key_keeper
from stoker_agent.accounts.key_keeper import KeyKeeper
from stoker_agent.database.files import KEYS_FILE
from stoker_agent.endpoint import endpoint
from stoker_core.auth import bearer
from stoker_core.errors import StokerError
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.api_keys import (
    KeyCreation,
    KeyRevocation,
    KeyTerms,
    Opening,
    RingQuery,
    digest_of,
    new_key,
)
from stoker_fleet.client.account_client import RING_PATH
from stoker_fleet.client.agent_link import AgentLink
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.tenants import keys as gateway_keys
from stoker_gateway.tenants.door import Door, caller_of
from stoker_gateway.tenants.keys import COPY_FILE, KnownKeys
from support.backends import BACKENDS, new_store

TOKEN, FILE_KEY = "the-token-of-this-test", "a-key-from-the-keys-file"


class Site:
    def __init__(self, folder, stack, session, store):
        self.store = store
        self.folder, self._stack, self._session = folder, stack, session
        self.journal, self._following, self.lead_is_up = [], None, True
        self.start_lead()

    def start_lead(self):
        self.keeper = KeyKeeper(self.store, ["node"], lambda *entry: self.journal.append(entry))

    async def serve(self, app):
        listener = self._stack.enter_context(listen("127.0.0.1"))
        await self._stack.enter_async_context(serving(app, listener, grace_s=0.01))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def next_ring(self, query):
        if not self.lead_is_up:
            raise StokerError("down")
        return await self.keeper.next_ring(query)

    async def start_gateway(self, file_keys=(), require_key=False):
        async def who(request):
            return web.Response(text=f"{caller_of(request).tenant}/{caller_of(request).key}")

        await self.stop_following()
        self.known = KnownKeys("node", self.folder, AgentLink("lead", self.lead_url, self._session))
        await self.known.catch_up()
        self._following = asyncio.create_task(self.known.follow())
        door = Door(TOKEN, file_keys, require_key, self.known)
        app = web.Application(middlewares=[openai_errors, door.middleware(["/agent"])])
        app.router.add_get("/who", who)
        self.url = await self.serve(app)

    async def stop_following(self):
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    async def who(self, secret=None, path="/who"):
        async with self._session.get(self.url + path, headers=bearer(secret) if secret else {}) as response:
            return await response.text() if response.ok else response.status

    async def create(self, tenant="acme"):
        key_id, secret = new_key()
        change = await self.keeper.create(KeyCreation(key_id, digest_of(secret), KeyTerms(tenant), "op"))
        self.behind = change.behind
        return key_id, secret

    async def revoke(self, key_id):
        return (await self.keeper.revoke(KeyRevocation(key_id, "op"))).behind


@pytest.fixture(params=BACKENDS)
async def site(request, tmp_path, monkeypatch):
    monkeypatch.setattr(key_keeper, "SPREAD_WAIT_S", 60)
    monkeypatch.setattr(gateway_keys, "_FIRST_ANSWER_S", 60)
    async with AsyncExitStack() as stack, aiohttp.ClientSession() as session:
        site, lead = Site(tmp_path, stack, session, new_store(request.param, tmp_path)), web.Application()
        lead.add_routes([endpoint(RING_PATH, RingQuery, site.next_ring)])
        site.lead_url = await site.serve(lead)
        await site.start_gateway()
        yield site
        await site.stop_following()


async def test_the_first_key_locks_the_gateway_and_revoking_the_last_does_not_open_it(site):
    assert [await site.who(each) for each in (None, "anything", TOKEN)] == ["anonymous/"] * 3
    key_id, secret = await site.create()
    assert (site.behind, await site.who(secret), await site.who(TOKEN)) == ([], f"acme/{key_id}", "operator/")
    assert [await site.who(each) for each in (None, key_id, secret[:-1], digest_of(secret), "ü")] == [401] * 5
    assert (await site.who(secret, "/agent"), await site.who(TOKEN, "/agent")) == (401, 404)
    with pytest.raises(StokerError, match=f"{key_id} is still in force"):
        await site.keeper.stop_requiring(Opening("op"))
    assert await site.revoke(key_id) == await site.revoke(key_id) == []
    assert (await site.who(secret), await site.who()) == (401, 401)
    await site.keeper.stop_requiring(Opening("op"))
    assert (await site.who(secret), await site.who()) == (401, "anonymous/")
    assert [text.replace(key_id, "K") for text, _ in site.journal] == [
        "key K of tenant acme created, with no limits",
        "key K of tenant acme revoked",
        "keys no longer required",
    ]
    assert site.store.read_keys() == site.keeper.ring
    for file in [site.folder / COPY_FILE] + [site.folder / KEYS_FILE] * (not site.store.is_remote):
        assert secret[-48:] not in file.read_text() and file.stat().st_mode & 0o077 == 0


async def test_a_gateway_restarts_with_its_keys_and_no_lead(site):
    (kept, good), (lost, bad) = await site.create(), await site.create("other")
    await site.revoke(lost)
    site.lead_is_up = False
    await site.start_gateway()
    assert [await site.who(each) for each in (good, bad, None)] == [f"acme/{kept}", 401, 401]


async def test_a_key_revoked_while_a_gateway_was_down_is_reported_and_never_let_in(site, monkeypatch):
    key_id, secret = await site.create()
    await site.stop_following()
    monkeypatch.setattr(key_keeper, "SPREAD_WAIT_S", 0.01)
    assert await site.revoke(key_id) == ["node"]
    await site.start_gateway()
    assert await site.who(secret) == 401


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
@pytest.mark.parametrize("content", [None, b"{", b'{"version": 2}'])
async def test_a_gateway_that_cannot_know_the_keys_admits_only_those_of_its_file(site, content):
    _, secret = await site.create()
    copy, site.lead_is_up = site.folder / COPY_FILE, False
    copy.write_bytes(content) if content else copy.unlink()
    await site.start_gateway()
    assert (await site.who(), await site.who(secret)) == (503, 503)
    await site.start_gateway([FILE_KEY])
    assert [await site.who(each) for each in (FILE_KEY, secret, None)] == ["key-1/key-1", 503, 401]


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
async def test_a_lead_that_has_lost_its_keys_or_cannot_read_them_opens_nothing(site):
    key_id, secret = await site.create()
    for content, reason in ((b'{"version": 2}', "format 2, from a newer"), (b"", "is damaged")):
        (site.folder / KEYS_FILE).write_bytes(content)
        site.start_lead()
        with pytest.raises(StokerError, match=reason):
            await site.create()
        await site.start_gateway()
        assert (await site.who(), await site.who(secret)) == (401, f"acme/{key_id}")
    (site.folder / KEYS_FILE).unlink()
    await site.start_gateway()
    assert (await site.who(), await site.who(secret)) == (401, f"acme/{key_id}")
    assert "the lead has no API keys" in site.known.warnings[0]
    (site.folder / KEYS_FILE).write_bytes((site.folder / COPY_FILE).read_bytes())
    site.start_lead()
    await site.start_gateway()
    assert (await site.revoke(key_id), await site.who(secret), site.known.warnings) == ([], 401, [])


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
async def test_a_copy_that_cannot_be_replaced_does_not_bring_a_revoked_key_back(site):
    key_id, secret = await site.create()
    (site.folder / COPY_FILE).with_suffix(".tmp").mkdir()
    await site.revoke(key_id)
    assert "will need the lead" in site.known.warnings[0]
    site.lead_is_up = False
    await site.start_gateway()
    assert await site.who(secret) == 503


async def test_a_gateway_s_own_settings_lock_it_before_there_is_any_key(site):
    await site.start_gateway(require_key=True)
    assert await site.who() == 401
    await site.start_gateway(["the-first-key-of-the-file", FILE_KEY])
    key_id, secret = await site.create()
    assert [await site.who(each) for each in (None, FILE_KEY, secret)] == [401, "key-2/key-2", f"acme/{key_id}"]


async def test_keys_are_bounded_and_the_oldest_revoked_one_makes_room(site, monkeypatch):
    monkeypatch.setattr(key_keeper, "MAX_KEYS", 2)
    (first, _), (second, _) = await site.create(), await site.create()
    with pytest.raises(StokerError, match="at most 2 keys"):
        await site.create()
    await site.revoke(second)
    third, _ = await site.create()
    assert [key.id for key in (await site.keeper.listed(None)).keys] == [first, third]


@pytest.mark.parametrize(
    "terms",
    [{"tenant": name} for name in ("", "anonymous", "operator", "key-1", "Acme", "a b", "=1", "x" * 64, "a\n")]
    + [{"tenant": "a", "name": "\x1b[2J"}, {"tenant": "a", "requests_per_minute": 0}],
)
def test_the_lead_takes_no_bad_terms(terms):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(terms, KeyTerms)
