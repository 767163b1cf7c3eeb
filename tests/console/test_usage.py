"""The Usage screen, by its keys."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from stoker_console.ui.time_travel import ReplayState, TimeTravel
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import ApiKey, KeyChange, KeyList, KeyTerms
from stoker_fleet.usage_report import RunningCost, UsageReport, UsageRow
from support import fleet_views as views
from support.keyboard import console

SECRET = "stk_k00000009_" + "5e" * 24
KEYS = [
    ApiKey("k1f3a9c20", KeyTerms("research", "crawler", 600, 2_000_000), views.NOW - 90_000, "ops@host"),
    ApiKey("k7be40d15", KeyTerms("platform", "code review"), views.NOW - 80_000, "ops@host"),
    ApiKey("k90c2e7aa", KeyTerms("platform", "old laptop"), views.NOW - 70_000, "ops@host", views.NOW - 60, "ops@host"),
    ApiKey("kd4410b6e", KeyTerms("support"), views.NOW - 600, "ops@host"),
]


def row(key, model, requests, millions, hit_rate, affinity_rate, limited=0):
    read, written = int(millions * 1e6), int(millions * 2e4)
    cached = int(read * hit_rate)
    cost, saved = ((read - cached) * 0.6 + cached * 0.1 + written * 3) / 1e6, cached * 0.5 / 1e6
    counts = (requests, read, cached, written, int(requests * affinity_rate), 0, limited)
    return UsageRow(None, key.terms.tenant, key.id, key.terms.name, model, *counts, cost, saved)


ROWS = [
    row(KEYS[0], "kimi-k2.5", 48_000, 2100, 0.41, 0.12, limited=310),
    row(KEYS[1], "kimi-k2.5", 91_000, 3400, 0.93, 1),
    row(KEYS[0], "llama-4-scout", 5200, 61, 0.2, 0),
    row(KEYS[2], "kimi-k2.5", 12, 0.03, 0, 0),
]


class FakeAccounts:
    def __init__(self, rows, keys):
        self.rows, self.listed, self.queries, self.refusal = rows, list(keys), [], None

    async def usage(self, query):
        self.queries.append(query)
        if self.refusal:
            raise StokerError(self.refusal)
        total = UsageRow()
        for each in self.rows:
            total.add(each)
        running = RunningCost(None, 384, 960.0 if self.rows else None, total.tokens, total.output_tokens)
        return UsageReport(int(query.since), int(views.NOW), self.rows, total, running, [])

    async def keys(self):
        return KeyList(bool(self.listed), self.listed)

    async def create_key(self, terms):
        self.listed.append(ApiKey("k00000009", terms, views.NOW, "me"))
        return SECRET, KeyChange(self.listed[-1], [])

    async def revoke_key(self, key_id):
        self.listed = [replace(key, revoked_at=views.NOW) if key.id == key_id else key for key in self.listed]
        return KeyChange(None, ["node-1"])


@asynccontextmanager
async def desk(rows=ROWS, keys=KEYS, size=(80, 24), view=None, **options):
    async with console(view or views.led_fleet(), size, **options) as operator:
        operator.source.accounts = operator.accounts = FakeAccounts(rows, keys)
        yield operator


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
async def test_busy_and_empty_screens(size):
    async with desk(size=size) as operator:
        await operator.burst(":usage\n", sees="1 of 4")
        operator.assert_screen_is("usage")
        await operator.burst("n", sees="By tenant")
        assert "53k" in operator.screen()
        await operator.burst("n", sees="►kimi-k2.5")
        operator.source.accounts = empty = FakeAccounts([], [])
        await operator.burst("nttt", sees="Nothing was used in the last hour")
        assert empty.queries[-1].since == views.NOW - 3600
        operator.assert_screen_is("usage_empty")


async def test_a_key_is_made_only_once_confirmed_and_its_secret_is_kept_nowhere():
    async with desk([], []) as operator:
        await operator.burst(":keys\n", sees="Nothing was used")
        await operator.burst("N", sees="A new API key")
        await operator.burst("Acme\tci\t1,000\n", sees="Requests/min: give a whole number")
        await operator.burst("\x7f\x7f\x7f\x7f0\n", sees="every gateway refuses requests")
        assert "stoker keys create acme --name=ci --rpm=10" in operator.screen() and not operator.accounts.listed
        await operator.burst("y", sees=SECRET)
        await operator.burst("\nc", sees="Copied the secret")
        assert (operator.app.clipboard, list(operator.app.copied)) == (SECRET, [])
        await operator.burst("\x1b", sees="►k00000009")
        assert SECRET not in operator.screen() and "10 requests a minute" in operator.screen()


async def test_revoking_takes_the_selected_key_and_names_gateways_that_lag():
    async with desk() as operator:
        await operator.burst(":usage k7be40d15\n", sees="►k7be40d15")
        await operator.burst("X", sees="Revoke key k7be40d15 (code review)")
        await operator.burst("y", sees="node-1")
        await operator.sees("►k7be40d15×")
        assert [bool(key.revoked_at) for key in operator.accounts.listed] == [False, True, True, False]


async def test_read_only_simulated_and_a_lead_that_stops_answering():
    async with desk(view=views.led_fleet(simulated=True), readonly=True) as operator:
        await operator.burst(":usage\n", sees="simulated tokens and GPUs")
        await operator.burst("NXy", sees="1 of 4")
        assert "new key" not in operator.screen() and not operator.app.screen.is_modal
        operator.accounts.refusal = "cannot reach node-0"
        await operator.burst("t", sees="cannot reach node-0")


class Past(TimeTravel):
    state = ReplayState(views.NOW, views.NOW - 600, views.NOW, playing=False, in_gap=False)


async def test_a_replay_does_not_pass_the_present_off_as_the_past():
    async with desk(travel=Past(views.FakeSource(views.led_fleet()))) as operator:
        await operator.burst(":usage\n", sees="not part of a replay")
        assert operator.accounts.queries == []


async def test_long_and_hostile_labels_cut_no_figure():
    nasty = "[/bold]\x1b[31m漢字\u202e\n" + "x" * 3000
    rows = [replace(ROWS[0], tenant="t" * 63, model=nasty, key_name=nasty, cost=1_234_567.891)]
    async with desk(rows, []) as operator:
        await operator.burst(":usage\n", sees="1 of 1")
        for _ in range(3):
            screen = operator.screen()
            assert screen.count("1,234,567.89") == 3 and "\x1b" not in screen
            assert max(map(cell_len, screen.splitlines())) <= 80
            await operator.burst("n", sees="1 of 1")


async def test_the_screens_without_a_number_are_a_key_away():
    async with desk() as operator:
        assert "0Logs >5 more" in operator.screen()
        await operator.burst(">>", sees="Usage, last")
        assert "Queue Usage Audit Spec Try" in operator.screen()
        await operator.burst("<", sees="pause/resume")
