"""Pages, as real HTTP servers on loopback get them. Every webhook here has an explicit loopback URL."""

import asyncio
import json
import logging
import re
import socket
from contextlib import asynccontextmanager
from dataclasses import replace as changed
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_agent.incidents import pager as pager_module
from stoker_agent.incidents.pager import Limits, Pager
from stoker_agent.incidents.webhook import parse_retry_after
from stoker_agent.incidents.webhook_payloads import Page, pagerduty_payload, plain_payload, slack_payload
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig, NodeEntry, SimulationEntry, WebhookEntry
from stoker_fleet.incident import Severity
from support.fleet_views import NOW, with_every_text
from support.paging_views import stalled
from support.webhook_receiver import SECRET_PATH, receiver

KEY = "R0UT1NGKEY0123456789abcdefABCDEF"
QUICK = Limits(first_pause_s=0.001, longest_pause_s=0.01, test_lasts_s=0, test_attempt_s=60, attempt_s=60)


def ended(incident):
    return replace(incident, closed_at=NOW)


@asynccontextmanager
async def paging(*webhooks, limits=QUICK, simulation=None):
    nodes = (NodeEntry("node-0", "http://127.0.0.1:1"),)
    fleet = FleetConfig(version=1, name="rack-1", models=(), nodes=nodes, webhooks=webhooks, simulation=simulation)
    journal = []
    pager = Pager(fleet, lambda _, text: journal.append(text), limits)
    running = asyncio.create_task(pager.run())
    try:
        yield pager, journal
        assert not running.done()
    finally:
        running.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def settled(pager, incident):
    done = asyncio.Event()
    pager.page(incident, done.set)
    await done.wait()


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text(f"# the routing key\n{KEY}\n")
    return str(tmp_path / "key")


@pytest.fixture
def dead_url():
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}{SECRET_PATH}"


async def test_each_format_gets_the_opening_and_then_the_end(tmp_path, key_file):
    with receiver() as plain, receiver() as slack, receiver() as duty:
        (tmp_path / "url").write_text(f"{slack.url}\r\n")
        hooks = WebhookEntry(url=plain.url), WebhookEntry("slack", url_file=str(tmp_path / "url"))
        async with paging(*hooks, WebhookEntry("pagerduty", duty.url, key_file=key_file)) as (pager, journal):
            pager.page(stalled())
            await settled(pager, ended(stalled()))
    assert journal == []
    opening, end = plain.taken
    assert (opening["version"], opening["event"], end["event"], opening["simulated"]) == (1, "open", "resolve", False)
    assert opening["key"] == end["key"]
    assert (opening["incident"]["subject"], end["incident"]["closed_at"]) == ("decode-0", NOW)
    assert opening["incident"]["remedy"].endswith("(stoker restart decode-0)")

    assert [each["text"].split(": ")[0] for each in slack.taken] == ["[CRITICAL] rack-1", "[RESOLVED] rack-1"]
    assert "$ stoker restart decode-0" in json.dumps(slack.taken[0]["blocks"])

    trigger, resolve = duty.taken
    assert resolve == {"routing_key": KEY, "event_action": "resolve", "dedup_key": trigger["dedup_key"]}
    assert (trigger["routing_key"], trigger["event_action"]) == (KEY, "trigger")
    assert (trigger["payload"]["source"], trigger["payload"]["severity"]) == ("decode-0", "critical")
    assert datetime.fromisoformat(trigger["payload"]["timestamp"]).timestamp() == NOW - 42
    for each in plain.received + slack.received + duty.received:
        assert (each.path, each.headers["Content-Type"]) == (SECRET_PATH, "application/json")
        assert "Authorization" not in each.headers


async def test_a_plain_webhooks_key_is_a_bearer_token(key_file):
    with receiver() as hook:
        async with paging(WebhookEntry(url=hook.url, key_file=key_file)) as (pager, _):
            await settled(pager, stalled())
    assert hook.received[0].headers["Authorization"] == f"Bearer {KEY}"


async def test_retries_keep_the_order_and_heed_retry_after(monkeypatch):
    pauses_s, sleep = [], asyncio.sleep

    async def pause(seconds):
        pauses_s.append(seconds)
        await sleep(0)

    monkeypatch.setattr(pager_module.asyncio, "sleep", pause)
    answers = (503, {}), (500, {}), (429, {"Retry-After": "30"}), (429, {"Retry-After": "99999"})
    with receiver(*answers) as hook:
        async with paging(WebhookEntry(url=hook.url), limits=Limits(attempt_s=60)) as (pager, journal):
            pager.page(stalled())
            await settled(pager, ended(stalled()))
    assert [each.body["event"] for each in hook.received] == ["open"] * 5 + ["resolve"]
    assert list(filter(None, pauses_s)) == [1, 2, 30, 300]
    assert len(journal) == 2 and "HTTP 503" in journal[0] and journal[1].endswith("works again")


async def test_a_frozen_or_dead_webhook_delays_no_other(dead_url):
    delivered = []
    with receiver() as frozen, receiver() as sound:
        frozen.open.clear()
        async with paging(*(WebhookEntry(url=url) for url in (frozen.url, dead_url, sound.url))) as (pager, journal):
            pager.page(stalled(), lambda: delivered.append(True))
            pager.page(ended(stalled()))
            await until(lambda: len(sound.taken) == 2 and journal)
            assert (frozen.taken, delivered) == ([], [])
    assert journal == ["webhook 2 (plain) is failing, so its pages wait and are retried: connection refused"]


async def test_a_refusal_or_a_redirect_is_final_and_no_secret_is_repeated(key_file, caplog):
    caplog.set_level(logging.DEBUG)
    with receiver() as elsewhere, receiver((400, {}), (307, {"Location": elsewhere.url})) as hook:
        async with paging(WebhookEntry("pagerduty", hook.url, key_file=key_file)) as (pager, journal):
            for number in range(3):
                await settled(pager, stalled(id=f"i{number}"))
    assert ([each.status for each in hook.received], elsewhere.received) == ([400, 307, 200], [])
    assert "refused the opening of i0: it answers with HTTP 400" in journal[0] and "redirects" in journal[1]
    assert not re.search(f"s3cr3t|{KEY}", " ".join(journal) + caplog.text)


async def test_the_queue_and_the_retries_are_bounded():
    with receiver() as hook:
        hook.usual, delivered = 500, []
        async with paging(WebhookEntry(url=hook.url), limits=changed(QUICK, queued_pages=3, give_up_after_s=0)) as both:
            pager, journal = both
            for number in range(10):
                pager.page(stalled(id=f"i{number}"), lambda: delivered.append(True))
            await until(lambda: len(journal) == 4)
    assert [each.body["incident"]["id"] for each in hook.received] == ["i7", "i8", "i9"]
    assert "the oldest are dropped" in journal[0] and "never got the opening of i9" in journal[3]
    assert delivered == []


async def test_a_secret_file_that_comes_late_loses_no_page(tmp_path):
    with receiver() as hook:
        async with paging(WebhookEntry(url_file=str(tmp_path / "url"))) as (pager, journal):
            pager.page(stalled())
            await until(lambda: journal)
            (tmp_path / "url").write_text(hook.url)
            await until(lambda: hook.taken)
    assert f"cannot read {tmp_path / 'url'}" in journal[0]


async def test_a_webhook_for_critical_ones_hears_the_end_of_what_it_was_told():
    mild = stalled(id="mild", severity=Severity.WARNING)
    with receiver() as hook:
        async with paging(WebhookEntry(url=hook.url, min_severity="critical")) as (pager, _):
            for incident in (mild, ended(mild), stalled(), ended(stalled(severity=Severity.WARNING))):
                await settled(pager, incident)
    assert [(each["incident"]["id"], each["event"]) for each in hook.taken] == [("k7f2", "open"), ("k7f2", "resolve")]


async def test_a_test_page_says_so_and_says_that_the_fleet_is_simulated(key_file):
    with receiver() as plain, receiver() as slack, receiver() as duty:
        hooks = (
            WebhookEntry(url=plain.url),
            WebhookEntry("slack", slack.url),
            WebhookEntry("pagerduty", duty.url, None, key_file),
        )
        async with paging(*hooks, simulation=SimulationEntry()) as (pager, _):
            assert (await pager.send_test_page())[2] == "webhook 3 (pagerduty) took the test page"
            await until(lambda: len(duty.taken) == 2)
    assert (plain.taken[0]["event"], plain.taken[0]["simulated"]) == ("test", True)
    for title in (plain.taken[0]["text"], slack.taken[0]["text"], duty.taken[0]["payload"]["summary"]):
        assert title.startswith("[SIMULATED TEST] rack-1")
    assert (duty.taken[1]["event_action"], duty.taken[1]["dedup_key"]) == ("resolve", duty.taken[0]["dedup_key"])


async def test_a_test_page_that_fails_names_each_outcome(dead_url):
    async with paging() as (pager, _):
        await settled(pager, stalled())
        with pytest.raises(StokerError, match=r"no \[\[webhooks\]\]"):
            await pager.send_test_page()
    with receiver() as sound, receiver((404, {})) as revoked:
        urls = (sound.url, revoked.url, dead_url, sound.url.replace("http:", "https:"))
        async with paging(*(WebhookEntry(url=url) for url in urls)) as (pager, _):
            with pytest.raises(StokerError) as raised:
                await pager.send_test_page()
    assert re.fullmatch(r"webhook 1 .*took.*2 .*HTTP 404.*3 .*connection refused.*4 .*TLS.*", str(raised.value))
    assert "s3cr3t" not in str(raised.value)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(["<!channel> & <http://x|y>", "&", "界", "\ud800\n", " "]) | st.text(min_size=1),
    st.integers(1, 4000),
)
def test_any_text_stays_text_and_within_each_services_limits(piece, repeats):
    nasty = (piece * repeats)[:20_000]
    page = Page(with_every_text(stalled(evidence=["x"] * 300), nasty), nasty, simulated=False)
    slack, duty, plain = slack_payload(page), pagerduty_payload(page, KEY), plain_payload(page)
    header, *texts = [each.get("text") or each["elements"][0] for each in slack["blocks"]]
    assert len(header["text"]) <= 150 and all(0 < len(each["text"]) <= 3000 for each in texts)
    assert sum(len(each["text"]) for each in texts) < 12_000
    assert {each["type"] for each in [header, *texts]} == {"plain_text"}
    for words in [slack["text"], header["text"], *(each["text"] for each in texts)]:
        assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", words)
    assert 0 < len(duty["payload"]["summary"]) <= 1024 and len(duty["dedup_key"]) <= 255 and duty["payload"]["source"]
    assert len(json.dumps(duty)) < 512_000
    for payload in (slack, duty, plain):
        json.dumps(payload, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), ("Thu, 01 Jan 1970 00:01:40 GMT", 90), ("", 0), ("-5", 0), ("nan", 0), ("inf", 0), ("soon", 0)],
)
def test_retry_after_is_a_number_or_a_date(header, seconds):
    assert parse_retry_after(header, now=10) == seconds
