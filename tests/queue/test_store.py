"""The lead's store: leases, retries, fairness, bounds and outboxes."""

import json
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing

import openai
import pytest

from stoker_agent.queue import shelf
from stoker_agent.queue.events import RETRY_PAUSES_S, signed
from stoker_agent.queue.leases import MAX_ATTEMPTS
from stoker_core.errors import StokerError
from stoker_fleet.config import QueueEntry
from stoker_fleet.fleet_file.webhook_urls import check_queue
from stoker_fleet.queue import BatchesQuery, QueueChange, QueueVerb
from stoker_fleet.queue_wire import LEASE_S, Ending, NewBatch, NewItem, Origin, Outcome, Tokens
from support.backends import BACKENDS, new_store
from support.queue_desk import Desk, success

MIB = 2**20
KEYS = ["whsec_" + letter * 32 for letter in "AB"]


@pytest.fixture(params=BACKENDS)
def place(request, tmp_path):
    return new_store(request.param, tmp_path)


@pytest.fixture
def desk_with(place):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Desk(place, **settings)))


@pytest.fixture
def desk(desk_with):
    return desk_with()


def test_a_batch_sent_twice_is_one_and_its_results_keep_their_order(desk):
    desk.add("b", 3), desk.add("b", 3)
    assert desk.look_up("b").state == "queued"
    items = desk.pull(10).items
    assert len(items) == 3 and desk.look_up("b").state == "running"
    desk.pull(outcomes=[success(items[2]), Outcome(items[1].lease, Ending.FAILED, b'"no"'), success(items[0])])
    answer = desk.look_up("b")
    assert [(each.reference, each.succeeded, json.loads(each.content)) for each in answer.responses] == [
        ("ref-0", True, {"echo": "b/0"}),
        ("ref-1", False, "no"),
        ("ref-2", True, {"echo": "b/2"}),
    ]
    assert (answer.state, answer.tokens) == ("finished", Tokens(20, 8, 6))


def test_any_text_comes_back_as_it_was_and_batches_are_listed(desk):
    references = ["a\0b", "\1a\1b\1\0", "100% ?'", "ü\U0001f525", "", None]
    batch = NewBatch("b\0", Origin("ana", "k", "a", "chat", "chat"), [NewItem(b"%s", each) for each in references])
    desk.use(lambda store: store.shelf.add(batch, desk.now))
    desk.work_off(), desk.add("open", 3), desk.pull(2)
    assert [each.reference for each in desk.look_up("b\0").responses] == references
    listed = desk.use(lambda store: store.census.batches(BatchesQuery()))
    assert [(each.id, each.succeeded, each.running) for each in listed] == [("open", 0, 2), ("b\0", 6, 0)]


def test_a_credit_stays_the_same_until_it_is_taken(desk):
    desk.add("b", 3), desk.work_off()
    first = desk.use(lambda store: store.billing.next_credit())
    desk.add("c", 2, "bo"), desk.work_off(), desk.restart()
    assert desk.use(lambda store: store.billing.next_credit()) == first
    desk.use(lambda store: store.billing.credited())
    second = desk.use(lambda store: store.billing.next_credit())
    assert [(c.serial, use.tenant, use.input_tokens) for c in (first, second) for use in c.uses] == [
        (1, "ana", 30),
        (2, "bo", 20),
    ]


def test_another_tenant_can_neither_see_nor_cancel_a_batch(desk):
    desk.add("b", 1)
    assert desk.look_up("b", "bo") is desk.look_up("b", "bo", cancel=True) is desk.look_up("none") is None
    assert desk.look_up("b").state == "queued"


def test_a_lease_outlasts_the_lead_but_not_a_silent_holder_whose_late_result_is_dropped(desk):
    desk.add("b", 1)
    (first,) = desk.pull(1).items
    desk.now += 10 * LEASE_S
    desk.restart()
    desk.wait(0)
    assert desk.pull(1, gateway="other").items == []
    desk.wait(LEASE_S + 1)
    (second,) = desk.pull(1, gateway="other").items
    assert desk.pull(holding=[first]).revoked == [first.lease]
    desk.pull(outcomes=[success(first)])
    assert desk.look_up("b").done == 0
    desk.pull(outcomes=[success(second)], gateway="other")
    assert desk.look_up("b").done == desk.status.unbilled_items == 1


def test_only_faults_use_up_attempts(desk):
    desk.add("b", 1)
    for turn in range(22):  # no room, or a gateway that restarts without it, one time short of too often
        (item,) = desk.pull(1).items
        desk.pull(outcomes=[Outcome(item.lease, Ending.RETURNED)] if turn % 2 else [])
        assert turn < 8 or not desk.pull(1).items
        desk.wait(601)
    for _ in range(MAX_ATTEMPTS):
        assert desk.look_up("b").done == 0
        (item,) = desk.pull(1).items
        desk.pull(outcomes=[Outcome(item.lease, Ending.FAULTED, b'"a bug"')] * 2)
        desk.wait(10)
    assert [each.content for each in desk.look_up("b").responses] == [b'"a bug"']
    assert desk.status.unbilled_items == 0


def test_tenants_share_a_model_however_much_each_has_queued(desk):
    for number in range(5):
        desk.add(f"ana-{number}", 100)
    held = desk.pull(6).items
    desk.add("bo", 50, "bo"), desk.add("cy", 2, "cy"), desk.add("elsewhere", 5, "di", model="code")
    newer = desk.pull(10, holding=held).items
    assert Counter(item.batch for item in held + newer) == {"ana-0": 7, "bo": 7, "cy": 2}
    turns, last = [], held + newer
    for _ in range(6):  # with one place, they take turns
        last = desk.pull(1, outcomes=map(success, last)).items
        turns.append(last[0].batch)
    assert Counter(turns) == {"ana-0": 3, "bo": 3}


def test_an_item_that_keeps_stopping_gateways_fails_and_those_leased_with_it_do_not(desk):
    desk.add("b", 6)
    crashes = 0
    for _ in range(30):
        desk.wait(600)  # all are due at once, so that no spread of their pauses parts them
        items = desk.pull(10).items  # it names no lease: the gateway has restarted
        if any(item.position == 2 for item in items):
            crashes += 1
        elif items:
            desk.pull(outcomes=map(success, items))
    responses = desk.look_up("b").responses
    assert [each.succeeded for each in responses] == [True, True, False, True, True, True]
    assert crashes == 12 and b"A gateway was lost 12 times" in responses[2].content
    assert desk.status.unbilled_items == 5


def test_pause_and_throttle_outlast_a_restart(desk):
    desk.add("b", 10)
    desk.change(QueueChange(QueueVerb.PAUSE, actor="ana@ops")), desk.change(QueueChange(QueueVerb.THROTTLE, 3))
    desk.restart()
    assert desk.pull(10).items == [] and desk.status.settings.paused_by == "ana@ops"
    desk.change(QueueChange(QueueVerb.RESUME))
    assert [len(desk.pull(2, gateway=name).items) for name in "abc"] == [2, 1, 0]
    desk.wait(7)
    total = desk.status.total
    assert (total.waiting, total.running, total.oldest_wait_s) == (7, 3, 7)


def test_a_cancelled_batch_keeps_and_bills_only_what_had_ended(desk):
    desk.add("b", 3)
    done, running = desk.pull(2).items
    desk.pull(outcomes=[success(done)], holding=[running])
    assert desk.look_up("b", cancel=True).state == "cancelled"
    grant = desk.pull(5, holding=[running])
    assert (grant.items, grant.revoked) == ([], [running.lease])
    desk.pull(outcomes=[success(running)])
    assert [each.succeeded for each in desk.look_up("b").responses] == [True, False, False]
    assert desk.status.unbilled_items == 1
    with pytest.raises(StokerError, match="no unfinished batch"):
        desk.change(QueueChange(QueueVerb.CANCEL, batch="b"))


def test_only_ended_batches_expire_and_they_leave_nothing(desk_with):
    desk = desk_with(keep_hours=1)
    desk.add("ended", 3), desk.work_off(), desk.add("waits", 3)
    desk.wait(3599)
    assert desk.look_up("ended")
    desk.wait(2)
    assert desk.look_up("ended") is None and desk.look_up("waits", cancel=True)
    desk.wait(3601)
    tables = ("batches", "pending", "bodies", "results")
    left = desk.use(lambda store: sum(store.records.value(f"SELECT count(*) FROM {table}") for table in tables))
    assert desk.status.used_bytes == left == 0


def test_room_is_made_only_from_batches_that_were_fetched(desk_with):
    desk = desk_with(max_size=MIB)
    assert "a tenant may store 512.0 KiB" in desk.add("huge", 1, padding=MIB)
    assert desk.add("first", 1, padding=400_000) is None
    desk.work_off()
    assert "your unfinished and unfetched batches" in desk.add("second", 1, padding=400_000)
    assert desk.add("bo", 1, "bo", padding=400_000) is None
    assert "fill its 1.0 MiB" in desk.add("cy", 1, "cy", padding=400_000)
    assert desk.look_up("first").responses
    assert desk.add("second", 1, padding=400_000) is None and desk.look_up("first") is None


def test_results_that_fill_the_store_hold_work_back_until_they_are_fetched(desk_with, monkeypatch):
    monkeypatch.setattr(shelf, "MAX_BATCH_RESULT_BYTES", MIB + 10)
    desk = desk_with(max_size=MIB)
    desk.add("wordy", 2), desk.add("next", 1)
    desk.pull(outcomes=[Outcome(item.lease, Ending.SUCCEEDED, b"1" * MIB) for item in desk.pull(2).items])
    desk.wait(1)
    assert desk.status.full and not desk.pull(1).items
    whole, too_much = desk.look_up("wordy").responses
    assert whole.succeeded and not too_much.succeeded and b"smaller batches" in too_much.content
    desk.wait(1)
    assert desk.pull(1).items


def test_a_tenant_that_never_fetches_holds_up_only_itself(desk_with):
    desk = desk_with(max_size=MIB)
    for number in range(12):
        desk.add(f"ana-{number}", 1)
    while items := desk.pull(1).items:
        desk.pull(outcomes=[Outcome(items[0].lease, Ending.SUCCEEDED, b"1" * 100_000)])
    assert (desk.status.full, desk.status.full_tenants, desk.status.total.waiting) == (False, ["ana"], 6)
    assert desk.add("bo", 3, "bo") is None
    desk.work_off()
    assert desk.look_up("bo", "bo").state == "finished" and desk.look_up("ana-0").responses
    desk.wait(1)
    assert desk.pull(1).items


def test_a_full_disk_refuses_a_batch_whole_and_loses_nothing(tmp_path):
    desk = Desk(tmp_path)
    desk.add("before", 2)
    records = desk.store.records
    records.rows(f"PRAGMA max_page_count = {records.value('PRAGMA page_count') + 5}")
    with pytest.raises(StokerError, match="disk is full"):
        desk.add("large", 100, padding=2000)
    desk.work_off()
    assert desk.look_up("large") is None and desk.look_up("before").done == 2


def test_a_newer_or_damaged_store_is_refused_and_left_alone(tmp_path):
    desk = Desk(tmp_path)
    desk.store.records.close()
    with sqlite3.connect(desk.folder / "queue.db") as database:
        database.execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(StokerError, match="format 2, from a newer Stoker"):
        Desk(desk.folder)
    (other := desk.folder / "other").mkdir()
    (other / "queue.db").write_text("no database " * 100)
    with pytest.raises(StokerError, match=r"cannot open .*queue\.db"):
        Desk(other)


def test_events_come_in_order_signed_and_are_retried_for_a_bounded_time(desk_with, tmp_path):
    (key_file := tmp_path / "key").write_text("\n".join(KEYS))
    desk = desk_with(webhook_url="http://127.0.0.1:9/", webhook_key_file=str(key_file))
    desk.add("b", 1), desk.look_up("b", cancel=True)

    def due():
        return desk.use(lambda store: store.events.due(desk.now, 10))

    (queued,) = due()
    for pause_s in (*RETRY_PAUSES_S, None):
        (event,) = due()
        assert event.name == queued.name
        assert desk.use(lambda store, event=event: store.events.postpone(event, desk.now, 0)) == bool(pause_s)
        assert pause_s is None or not due()
        desk.restart(), desk.wait(pause_s or 0)
    letter = signed(due()[0], "", str(key_file))
    for key in KEYS:  # OpenAI's client implements Standard Webhooks
        verify = openai.OpenAI(api_key="unused", webhook_secret=key).webhooks.verify_signature
        verify(letter.body, letter.headers)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        verify(letter.body + b" ", letter.headers)
    failed = json.loads(letter.body)
    assert failed["type"] == "cf.workersAi.model.batch.failed" and failed["source"]["modelName"] == "@cf/chat"
    assert failed["payload"].keys() == {"requestId", "message", "internalCode", "httpCode"}
    assert failed["metadata"]["eventTimestamp"] == "2027-01-15T08:00:00.000Z"
    key_file.write_text("a-plain-secret-of-some-length")
    with pytest.raises(StokerError, match="whsec_BASE64"):
        signed(queued, "", str(key_file))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (QueueEntry(max_size=5), "at least 1MiB"),
        (QueueEntry(webhook_url="https://example.com/"), "give both"),
        (QueueEntry(webhook_url="example.com", webhook_key_file="key"), "not one URL"),
        (QueueEntry(webhook_url="https://example.com/", webhook_key_file=KEYS[0]), "not the key itself"),
    ],
)
def test_a_bad_queue_entry_is_named(entry, words):
    with pytest.raises(ValueError, match=words):
        check_queue(entry)
