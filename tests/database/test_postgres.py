"""The store against a real server that is stopped, frozen and taken over."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from stoker_agent.accounts.key_keeper import KeyKeeper
from stoker_agent.accounts.pricing import Prices
from stoker_agent.accounts.usage_store import UsageStore
from stoker_agent.database import hurried, postgres
from stoker_agent.database.interface import DeposedError, Part, StoreError
from stoker_agent.database.postgres import PostgresConnection, PostgresStore
from stoker_agent.lead.ledger import open_ledger
from stoker_fleet.api_keys import KeyCreation, KeyRing, KeyTerms
from stoker_fleet.config import FleetConfig
from stoker_fleet.operation import OperationState
from stoker_fleet.usage import Credit, Use
from support.backends import begun, new_store, postgres_store, run
from support.fleet import eventually
from support.postgres import Postgres, shared_server
from support.queue_desk import Desk, success

pytestmark = pytest.mark.full
PASSWORD = "#it's a p@ss:word"


@pytest.fixture
def store():
    return new_store("postgres", None)


@pytest.fixture(scope="module")
def own_server():
    with Postgres(password=PASSWORD) as server:
        yield server


@pytest.fixture
def guarded(own_server, tmp_path):
    (tmp_path / "password").write_text(f"\ufeff{PASSWORD}\r\n")
    store = PostgresStore(own_server.new_database(), str(tmp_path / "password"), 0)
    run(store, "SELECT 1")
    return store


@contextmanager
def lost_answer(monkeypatch):
    """The server commits, and the client never hears of it."""
    execute = PostgresConnection.execute

    def execute_and_lose(self, statement, values=()):
        rows = execute(self, statement, values)
        if statement == "COMMIT":
            raise psycopg.OperationalError("the answer was lost")
        return rows

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="answer was lost"):
        patch.setattr(PostgresConnection, "execute", execute_and_lose)
        yield


def test_a_deposed_lead_writes_nothing_and_the_next_carries_on(store):
    usage = UsageStore(store, Prices(FleetConfig(version=1, models=(), nodes=())))
    with open_ledger(store) as ledger, closing(Desk(store)) as desk, closing(usage):
        desk.add("b", 2)
        held = desk.pull(2).items
        run(store, "UPDATE lease SET epoch = 1")
        for write in (
            lambda: begun(ledger),
            lambda: ledger.change_settings(epoch=9),
            lambda: desk.add("late", 1),
            lambda: desk.pull(outcomes=map(success, held)),
            lambda: usage.credit(Credit("a", 1, [Use(5.0, "", "t", "m", requests=1)]), 5.0),
            lambda: store.save_keys(KeyRing(), "said", "ana"),
        ):
            with pytest.raises(DeposedError):
                write()
    successor = postgres_store(store.url, 1)
    for table in ("operations", "settings", "results", "uses", "keys", "audit"):
        assert run(successor, f"SELECT * FROM {table}") == []
    with closing(Desk(successor)) as desk:
        desk.pull(outcomes=map(success, held))
        assert (desk.look_up("late"), desk.look_up("b").state, desk.status.unbilled_items) == (None, "finished", 2)


def test_an_open_transaction_delays_a_new_epoch_but_no_renewal_and_not_for_ever(store, monkeypatch):
    monkeypatch.setattr(postgres, "_IDLE_S", 600)
    with psycopg.connect(store.url, autocommit=True) as rival:
        with closing(store.connect(Part.QUEUE)) as lead, lead.transaction():
            rival.execute("SET lock_timeout = 50")
            rival.execute("UPDATE stoker.lease SET expires_at = now()")
            with pytest.raises(psycopg.errors.LockNotAvailable):
                rival.execute("UPDATE stoker.lease SET epoch = 1")
        monkeypatch.setattr(postgres, "_IDLE_S", 0.5)
        with pytest.raises(StoreError), closing(store.connect(Part.QUEUE)) as lead, lead.transaction():
            lead.execute("UPDATE queue SET credit_serial = 7")
            rival.execute("SET lock_timeout = 0")
            rival.execute("UPDATE stoker.lease SET epoch = 1")  # as if the lead froze here
        assert rival.execute("SELECT epoch, credit_serial FROM stoker.lease, stoker.queue").fetchall() == [(1, 0)]


async def test_a_commit_whose_answer_is_lost_leaves_memory_and_rows_in_agreement(store, monkeypatch):
    with open_ledger(store) as ledger:
        running = begun(ledger)
        with lost_answer(monkeypatch):
            begun(ledger)
        assert run(store, "SELECT count(*) FROM operations") == [(2,)]
        running.end(OperationState.DONE, 5.0)
        with lost_answer(monkeypatch):
            ledger.change_settings(epoch=9)
        ledger.catch_up()
        assert '"epoch":0' in run(store, "SELECT settings FROM settings")[0][0]
        ledger.save(running, None)
    assert run(store, "SELECT id, ended FROM operations") == [(1, True)]
    keeper = KeyKeeper(store, [], lambda *_: None)
    await keeper.load()
    with lost_answer(monkeypatch):
        await keeper.create(KeyCreation("k00000001", "a" * 64, KeyTerms("acme"), "ana"))
    assert [key.id for key in (await keeper.listed(None)).keys] == ["k00000001"]


def test_a_frozen_server_is_given_up_on_and_used_again_once_it_thaws(own_server, guarded, monkeypatch):
    def settings_are_saved():
        with suppress(StoreError):
            ledger.change_settings(ceilings={"chat": 1})
            return True

    monkeypatch.setitem(postgres._PATIENCE_S, Part.QUEUE, 1.0)
    monkeypatch.setattr(hurried, "_REST_S", 0)
    with open_ledger(guarded) as ledger, closing(Desk(guarded)) as desk:
        desk.add("b", 1)
        own_server.freeze()
        try:
            for use in (lambda: ledger.change_settings(epoch=9), lambda: desk.add("c", 1)) * 2:
                with pytest.raises(StoreError, match="does not answer"):
                    use()
        finally:
            own_server.thaw()
        eventually(settings_are_saved)
    with open_ledger(guarded) as ledger:
        assert (ledger.settings.epoch, ledger.settings.ceilings) == (0, {"chat": 1})


def test_a_restart_between_two_transactions_goes_unnoticed(own_server, guarded):
    with closing(Desk(guarded)) as desk:
        desk.add("b", 1)
        own_server.restart()
        assert desk.look_up("b").state == "queued"


def test_a_wrong_or_missing_password_is_named_and_never_shown(guarded, tmp_path):
    (tmp_path / "password").write_text("not-the-password")
    with pytest.raises(StoreError, match="password authentication failed") as raised:
        guarded.read_keys()
    assert "not-the-password" not in str(raised.value)
    (tmp_path / "password").unlink()
    with pytest.raises(StoreError, match=r"cannot read .*password: No such file"):
        guarded.read_keys()


def test_agents_that_start_together_make_one_schema_and_refuse_a_newer_one():
    store, start = postgres_store(shared_server().new_database()), threading.Barrier(4)

    def first_use(_):
        start.wait()
        with closing(store.connect(patience_s=60)) as database, database.transaction():
            return database.execute("SELECT version FROM format")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(first_use, range(4))) == [[(1,)]] * 4
    run(store, "UPDATE format SET version = 2")
    with pytest.raises(StoreError, match="format 2, from a newer Stoker"):
        store.read_keys()
    assert PostgresStore(store.url, None, 0, simulated=True).read_keys() is None
