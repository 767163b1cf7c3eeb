"""Limits, metering and the outbox, over a scripted backend and the lead's real store."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import replace

import msgspec
import pytest

from stoker_agent.accounts.pricing import Prices
from stoker_agent.accounts.reports import report_usage
from stoker_agent.accounts.usage_store import UsageStore
from stoker_core.errors import StokerError
from stoker_core.protocol import Sampling
from stoker_fleet.api_keys import KeyTerms
from stoker_fleet.config import FleetConfig
from stoker_fleet.usage import MAX_CREDIT_BYTES, Credit
from stoker_fleet.usage_report import UsageQuery
from stoker_gateway.backend import GenerationRequest, RequestError
from stoker_gateway.tenants import outbox as outbox_module
from stoker_gateway.tenants.limits import LimitedBackend
from stoker_gateway.tenants.meter import MeteredBackend
from stoker_gateway.tenants.outbox import OUTBOX_FILE, Outbox
from support.scripted_backend import HANG, MODEL, ScriptedBackend, delta

# The script's answer has 20 prompt tokens, 16 of them cached, and 4 of output.
REQUEST = GenerationRequest("r", MODEL, [1] * 20, Sampling(), 4, tenant="acme", key="k1")


class Books:
    """A gateway's wrappers, its outbox, and a lead."""

    def __init__(self, folder, **limits):
        self.folder, self.now, self.fault = folder, 1_800_000_000.0, None
        self.store = UsageStore(folder, Prices(FleetConfig(version=1, models=(), nodes=())))
        self.script, self.terms = ScriptedBackend(), {key: KeyTerms("acme", **limits) for key in ("k1", "k2")}
        self.restart()

    def restart(self):
        self.outbox = Outbox("node", self.folder, self._send, lambda: self.now)
        metered = MeteredBackend(self.script, self.outbox)
        self.backend = LimitedBackend(metered, self.terms.get, metered.count_refusal, lambda: self.now)

    async def _send(self, credit):
        body = msgspec.json.encode(credit)
        assert len(body) < MAX_CREDIT_BYTES
        if self.fault != "lead down":
            self.store.credit(msgspec.json.decode(body, type=Credit), self.now)
        if self.fault == "crash":
            raise asyncio.CancelledError
        if self.fault:
            raise StokerError(self.fault)

    async def ask(self, **changes):
        """The `Retry-After` of a refusal, or 0."""
        try:
            async for _ in self.backend.generate(replace(REQUEST, **changes)):
                pass
        except RequestError as error:
            if error.code != "rate_limit_exceeded":
                raise
            assert error.status == 429
            return error.retry_after_s
        return 0

    async def total(self):
        self.fault = None
        await self.outbox.deliver()
        return report_usage(self.store, UsageQuery(), {}, self.now).total


def tokens(row):
    return row.requests, row.input_tokens, row.cached_tokens, row.output_tokens


async def test_further_choices_pay_only_for_their_output_and_queued_work_for_nothing(tmp_path):
    books = Books(tmp_path, requests_per_minute=1)
    assert [await books.ask(choice=choice, session="s") for choice in range(3)] == [0, 0, 0]
    assert await books.ask(background=True) == 0
    total = await books.total()
    assert (tokens(total), total.affinity_requests) == ((1, 20, 16, 12), 1)


async def test_a_stream_that_is_abandoned_or_fails_is_billed_for_what_it_made(tmp_path):
    books = Books(tmp_path, tokens_per_minute=1000)
    async with aclosing(books.backend.generate(REQUEST)) as deltas:
        await anext(deltas)
        await anext(deltas)
    assert books.script.closed.is_set()
    assert tokens(await books.total()) == (1, 20, 16, 2)
    for script in ([delta("a", 3), RequestError(503, "lost")], [RequestError(400, "bad")]):
        books.script.script = script
        with pytest.raises(RequestError):
            await books.ask()
    assert tokens(await books.total()) == (2, 40, 32, 5)


async def test_a_request_limit_is_each_key_s_own_and_retry_after_is_enough(tmp_path):
    books = Books(tmp_path, requests_per_minute=3)
    assert [await books.ask() for _ in range(4)] == [0, 0, 0, 20]
    assert (await books.ask(key="k2"), await books.ask(key="", tenant="anonymous")) == (0, 0)
    books.now += 19
    assert (await books.ask(), await books.ask(model="made up")) == (1, 1)
    books.now += 1
    assert [await books.ask() for _ in range(2)] == [0, 20]
    books.now += 3600
    assert [await books.ask() for _ in range(4)] == [0, 0, 0, 20]
    total = await books.total()
    assert (total.requests, total.limited_requests) == (9, 4)


async def test_prompts_count_before_their_first_token_and_are_given_back_if_none_comes(tmp_path):
    books = Books(tmp_path, tokens_per_minute=60)
    books.script.script = [HANG]
    waiting = asyncio.create_task(books.ask(prompt="word" * 100))
    await books.script.hanging.wait()
    assert await books.ask() == 41
    waiting.cancel()
    await asyncio.wait([waiting])
    books.script.script = ScriptedBackend().script
    assert [await books.ask() for _ in range(4)] == [0, 0, 0, 13]  # 72 tokens of 60


@pytest.mark.parametrize("seed", range(3))
async def test_a_greedy_client_gets_its_limit_and_no_more(tmp_path, seed):
    chance = random.Random(seed)
    per_minute = chance.randint(30, 500)
    books, served = Books(tmp_path, tokens_per_minute=per_minute), 0
    end = books.now + 600
    while books.now < end:
        if wait_s := await books.ask(prompt=[1] * chance.randint(1, 20)):
            books.now += wait_s
            assert await books.ask() == 0
        served += 24
    assert 11 * per_minute - 48 <= served <= 11 * per_minute + 48


@pytest.mark.parametrize("seed", range(4))
async def test_what_was_saved_is_billed_once_through_crashes_and_lost_answers(tmp_path, seed):
    chance, books, asked = random.Random(seed), Books(tmp_path), 0
    for _ in range(25):
        for _ in range(chance.randrange(3)):
            await books.ask(key=chance.choice(["k1", "k2"]))
            asked, books.now = asked + 1, books.now + chance.uniform(0, 50)
        await books.outbox.save()
        books.fault = chance.choice([None, "lead down", "the answer is lost", "crash"])
        await asyncio.wait([asyncio.create_task(books.outbox.deliver())])
        if books.fault == "crash" or chance.random() < 0.3:
            books.restart()
    assert tokens(await books.total()) == (asked, 20 * asked, 16 * asked, 4 * asked)


async def test_a_full_disk_bills_nothing_twice_and_says_what_is_at_risk(tmp_path):
    books = Books(tmp_path)
    await books.ask()
    await books.outbox.save()
    (tmp_path / OUTBOX_FILE).with_suffix(".tmp").mkdir()
    assert (await books.total()).requests == 1
    assert "would lose usage" in books.outbox.warnings[0]
    books.restart()
    assert (await books.total()).requests == 1


async def test_a_long_absence_of_the_lead_is_bounded_reported_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "MAX_WAITING_ROWS", 300)
    books = Books(tmp_path)
    books.fault = "lead down"
    await books.ask()
    await books.outbox.deliver()
    for _ in range(500):
        books.now += 60
        await books.ask(model="m" * 4096)
    await books.outbox.save()
    assert len(msgspec.json.decode((tmp_path / OUTBOX_FILE).read_bytes())["waiting"]) == 300
    assert books.outbox.warnings == ["usage is waiting at the gateway: lead down"]
    await books.total()
    assert ((await books.total()).requests, books.outbox.warnings) == (501, [])


@pytest.mark.parametrize("content", [b'{"version": 2}', b'{"version": 1, "sea'])
async def test_an_outbox_that_cannot_be_read_is_kept_aside(tmp_path, content):
    (tmp_path / OUTBOX_FILE).write_bytes(content)
    books = Books(tmp_path)
    await books.ask()
    assert (await books.total()).requests == 1
    assert (tmp_path / OUTBOX_FILE).with_suffix(".unread").read_bytes() == content
