"""What a node makes of its records when the fleet file has been edited."""

import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from stoker_agent.store import open_store
from stoker_agent.workers.roster import Roster
from stoker_core.cache_report import TierName
from stoker_core.protocol import Role
from stoker_fleet.config import ByteCount, FleetConfig, ModelEntry, NodeEntry, WorkerEntry
from stoker_fleet.orders import AddWorker
from stoker_fleet.release import Release
from stoker_fleet.stored import Version

RELOADED = Version("abc", "elsewhere")
WORKERS = (WorkerEntry("a", model="chat"), WorkerEntry("b", model="code", kv_device=ByteCount(2**20)))


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


def start(store, source="first", workers=WORKERS, kv_disk=None):
    node = NodeEntry("node", "http://127.0.0.1:1", workers=workers, kv_disk=kv_disk)
    models = (ModelEntry(source, "chat"), ModelEntry("other", "code"))
    return Roster(FleetConfig(version=1, state_dir="/state", models=models, nodes=(node,)), node, store)


def test_a_new_source_ends_the_release_but_not_what_was_added_or_retired(store):
    start(store).add(AddWorker("c", "chat", RELOADED, Role.DECODE, "cuda:2"), "operator")
    store.workers.save("a", replace(store.workers["a"], retiring=True, retired=True))
    store.releases.save("chat", Release("chat", "first", 1, RELOADED))
    assert list(start(store).specs()) == ["b", "c"] and store.workers["c"].current.version == RELOADED

    assert list(start(store, "second").specs()) == ["b", "c"]
    current = store.workers["c"].current
    assert (store.releases, current.origin, current.version, current.generation) == ({}, "second", None, 1)


def test_a_worker_that_is_new_to_the_file_starts_on_the_release(store):
    store.releases.save("chat", Release("chat", "first", 1, RELOADED))
    start(store)
    assert [record.current.version for record in store.workers.values()] == [RELOADED, None]


def test_an_added_worker_keeps_its_settings_when_it_is_moved(store):
    roster = start(store)
    roster.add(AddWorker("c", "code", RELOADED, Role.MIXED, "cpu"), "operator")
    before, record = roster.specs()["c"], store.workers["c"]
    store.workers.save("c", replace(record, current=replace(record.current, model="chat", origin="first")))
    assert (start(store).specs()["c"], before.kv_device_bytes) == (before, 2**20)


def test_shares_of_the_disk_follow_the_workers_that_come_and_go(store):
    def shares():
        return {worker_id: spec.kv_budget.disk_bytes for worker_id, spec in roster.specs().items()}

    roster = start(store, kv_disk=ByteCount(600))
    assert shares() == {"a": 300, "b": 300}
    roster.add(AddWorker("c", "chat", RELOADED, Role.MIXED, "cpu"), "operator")
    assert shares() == {"a": 200, "b": 200, "c": 200}
    store.workers.save("a", replace(store.workers["a"], retiring=True, retired=True))
    assert shares() == {"b": 300, "c": 300}


def test_a_resize_holds_until_its_own_key_changes_or_stoker_up_starts_afresh(tmp_path):
    def budget(**settings):
        with open_store(tmp_path) as store:
            found = start(store, **settings).budgets()["a"]
            return found.host_bytes, found.node_disk_bytes

    with open_store(tmp_path) as store:
        roster = start(store)
        roster.resize("a", TierName.HOST, 0)
        roster.resize("node", TierName.DISK, 800)
    assert budget() == (0, 800)
    assert budget(kv_disk=ByteCount(500)) == (0, 500)
    assert budget() == (0, 0)
    with open_store(tmp_path) as store:
        store.forget_changes()
    assert budget() == (None, 0)


def test_a_node_file_with_no_table_of_sizes_opens_whole(tmp_path):
    with open_store(tmp_path) as store:
        store.set_role("worker", Role.MIXED, Role.DECODE)
    with closing(sqlite3.connect(tmp_path / "node.db")) as database:
        database.execute("DROP TABLE sizes")
    with open_store(tmp_path) as store:
        assert (store.role("worker", Role.MIXED), store.sizes) == (Role.DECODE, {})
