"""`stoker backup`, `restore` and `store`, and the fleet file's `store`."""

import asyncio
import json
import sys
import time
from contextlib import closing

import pytest
import tomli_w
from typer.testing import CliRunner

from stoker_agent.accounts.pricing import Prices
from stoker_agent.accounts.reports import report_usage
from stoker_agent.accounts.usage_store import UsageStore
from stoker_agent.database.choice import postgres_of, store_for
from stoker_agent.database.contents import TABLES, snapshot, tally
from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import DeposedError
from stoker_agent.database.loading import last_migrated
from stoker_agent.database.members import forget_removed, report_member
from stoker_agent.lead.admittance import Admittance
from stoker_agent.lead.ledger import open_ledger
from stoker_agent.store import open_store
from stoker_console.cli import build_app
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import ApiKey, KeyRing, KeyTerms
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import NodeEntry
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet
from stoker_fleet.usage_report import UsageQuery
from support.backends import begun, run
from support.queue_desk import Desk, success

RING = KeyRing(stamp="s", required=True, keys={"a" * 64: ApiKey("k00000001", KeyTerms("ana"), 1.0, "op")})
COUNTS = {"operations": 1, "keys": 1, "usage_rows": 3, "batches": 2, "unfinished_items": 3}
HOOK = {"webhook_url": "http://127.0.0.1:9/", "webhook_key_file": "unused"}


class Site:
    def __init__(self, folder, backend="sqlite", **settings):
        if backend == "postgres":
            from support.postgres import shared_server

            settings["store"] = shared_server().new_database()
        self.file, self.directory = folder / "fleet.toml", folder / "nodes" / "n"
        self.directory.mkdir(parents=True, exist_ok=True)
        nodes = [{"id": "n", "url": "http://127.0.0.1:9"}]
        settings |= {"version": 1, "state_dir": ".", "models": [{"source": "chat"}], "nodes": nodes}
        self.file.write_text(tomli_w.dumps(settings))
        self.config = load_fleet(self.file)

    @property
    def store(self):
        """As its next lead has it."""
        epoch = self.config.store and run(postgres_of(self.config), "SELECT epoch FROM lease")[0][0]
        return store_for(self.config, self.directory, epoch)

    def stoker(self, *arguments):
        arguments = [*map(str, arguments), "--fleet", str(self.file), "--json"]
        return json.loads(CliRunner().invoke(build_app(arguments[0]), arguments, catch_exceptions=False).stdout)

    def fill(self, store):
        """It stops with a credit that the usage has taken and the queue has not yet crossed off."""
        store.save_keys(RING, "key created", "op")
        with open_ledger(store) as ledger:
            begun(ledger), ledger.change_settings(epoch=41)
        with closing(Desk(store, **HOOK)) as desk, closing(UsageStore(store, Prices(self.config))) as usage:
            desk.add("done", 2), desk.work_off(), desk.look_up("done"), desk.add("open", 3)
            self.held = desk.pull(1).items
            usage.credit(desk.use(lambda queue: queue.billing.next_credit()), time.time())
        return self

    def check_it_carries_on(self, held):
        store = self.store
        assert store.read_keys() == RING
        with open_ledger(store) as ledger:
            assert (len(ledger.unfinished()), ledger.next_id(), ledger.settings.epoch) == (1, 2, 41)
        with closing(Desk(store, **HOOK)) as desk, closing(UsageStore(store, Prices(self.config))) as usage:
            desk.pull(outcomes=map(success, held)), desk.add("new", 1, "bo"), desk.work_off()
            assert [len(desk.look_up(name).responses) for name in ("done", "open")] == [2, 3]
            while credit := desk.use(lambda queue: queue.billing.next_credit()):
                usage.credit(credit, time.time()), desk.use(lambda queue: queue.billing.credited())
            assert report_usage(usage, UsageQuery(), {}, time.time()).total.requests == 6
            assert desk.status.unsent_events == 6


@pytest.fixture
def source(tmp_path):
    site = Site(tmp_path / "from")
    return site.fill(site.store)


@pytest.fixture
def saved(source, tmp_path):
    source.stoker("backup", tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    "backends",
    ["sqlite sqlite", *(pytest.param(each, marks=pytest.mark.full) for each in ("sqlite postgres", "postgres sqlite"))],
)
def test_a_backup_carries_a_fleet_on_elsewhere_and_bills_nothing_twice(tmp_path, backends):
    source, target = (Site(tmp_path / name, kind) for name, kind in zip("ab", backends.split(), strict=True))
    source.fill(source.store)
    file = tmp_path / "saved"
    assert source.stoker("backup", file, "--dry-run").items() >= COUNTS.items() and not file.exists()
    assert source.stoker("backup", file).items() >= COUNTS.items() and file.stat().st_mode & 0o777 == 0o600
    assert target.stoker("restore", file, "--dry-run").items() >= COUNTS.items()
    for command, site in (("backup", source), ("restore", target)):
        with pytest.raises(StokerError, match="add --yes"):
            site.stoker(command, file)
    assert target.store.read_keys() is None
    target.stoker("restore", file, "--yes")
    target.check_it_carries_on(source.held)
    with pytest.raises(StokerError, match=r"holds other data.*--replace"):
        target.stoker("restore", file, "--yes")
    aside = target.stoker("restore", file, "--yes", "--replace")["replaced_files"]
    target.check_it_carries_on(source.held)
    assert target.config.store or (target.directory / aside / "queue.db").exists()


def test_a_backup_is_of_one_moment_while_the_lead_goes_on(source):
    with snapshot(source.store) as rows, closing(Desk(source.store)) as desk:
        desk.add("later", 5)
        assert tally(rows).batches == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-5], "damaged or cut short"),
        (lambda data: data[:16], "damaged or cut short"),
        (lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], "damaged"),
        (lambda data: data.replace(b"backup 1", b"backup 2", 1), "format 2, from a newer Stoker"),
        (lambda data: b"", "is not a backup"),
    ],
)
def test_a_bad_backup_changes_nothing(source, saved, spoil, words):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(StokerError, match=words):
        source.stoker("restore", saved, "--yes", "--replace")
    source.check_it_carries_on(source.held)


def test_files_are_restored_neither_under_a_running_agent_nor_into_a_simulation(source, saved, tmp_path):
    with open_store(source.directory), pytest.raises(StokerError, match="already running"):
        source.stoker("restore", saved, "--yes", "--replace")
    with pytest.raises(StokerError, match="simulated"):
        Site(tmp_path / "simulated", simulation={}).stoker("restore", saved, "--yes")
    with pytest.raises(StokerError, match="has no lead's state"):
        Site(tmp_path / "empty").stoker("backup", tmp_path / "nothing")


@pytest.mark.full
def test_a_migration_leaves_the_files_may_be_repeated_and_overwrites_nothing(source):
    with open_store(source.directory) as node:
        node.journal("keys", "key created", "op")
    site, files = Site(source.file.parent, "postgres"), FileStore(source.directory)
    before, earlier_lead = [path.read_bytes() for path in files.paths.values()], site.store
    run(earlier_lead, "UPDATE lease SET holder = 'n', expires_at = 'infinity'")
    with pytest.raises(StokerError, match="n leads the fleet from this store"):
        site.stoker("store", "migrate", "--yes")
    run(earlier_lead, "UPDATE lease SET expires_at = now()")
    assert site.stoker("store", "migrate", "--dry-run")["dry_run"] and site.store.read_keys() is None
    assert not site.stoker("store", "migrate", "--yes")["already_migrated"] and site.store.epoch == 42
    with pytest.raises(DeposedError):
        earlier_lead.read_keys()
    site.check_it_carries_on(source.held)
    assert site.stoker("store", "migrate", "--yes")["already_migrated"]
    assert [path.read_bytes() for path in files.paths.values()] == before
    site.store.save_keys(RING, "key revoked", "bo")
    assert [line["actor"] for line in site.stoker("store", "audit")] == ["op", "bo"]
    with open_ledger(files) as ledger:
        begun(ledger)
    with pytest.raises(StokerError, match="holds other data"):
        site.stoker("store", "migrate", "--yes")


@pytest.mark.full
def test_a_restore_too_lets_a_node_with_sqlite_data_stand(source, saved):
    site = Site(source.file.parent, "postgres")
    admittance, store = Admittance(FleetClient(site.config, None), "n", site.directory, "n"), postgres_of(site.config)
    with pytest.raises(StokerError, match="stoker store migrate"):
        asyncio.run(admittance.check(1, last_migrated(store) is not None))
    site.stoker("restore", saved, "--yes")
    asyncio.run(admittance.check(1, last_migrated(store) is not None))


@pytest.mark.full
def test_only_a_member_that_is_both_removed_and_silent_is_forgotten(tmp_path):
    site = Site(tmp_path, "postgres")
    assert site.stoker("store", "members")["never_seen"] == ["n"]
    with closing(postgres_of(site.config).connect()) as database, database.transaction():
        for node_id in ("n", "gone", "stray"):
            report_member(database, NodeEntry(id=node_id, url="http://127.0.0.1:9", zone="east"), "")
        database.execute("UPDATE members SET seen_at = seen_at - interval '100 seconds' WHERE id <> 'stray'")
        forget_removed(database, ["n"])
    found = [(each["id"], each["zone"], each["flags"]) for each in site.stoker("store", "members")["members"]]
    assert found == [("n", "east", ["silent"]), ("stray", "east", ["not_in_file"])]


@pytest.mark.full
def test_both_kinds_have_the_tables_and_columns_that_a_backup_takes(source, tmp_path):
    remote, found = Site(tmp_path / "remote", "postgres").store, {}
    query = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'stoker'"
    for table, column in run(remote, f"{query} ORDER BY ordinal_position"):
        found.setdefault(table, []).append(column)
    assert found.keys() - TABLES.keys() == {"format", "lease", "members"}
    for name, table in TABLES.items():
        assert len(found[name]) == table.columns
        if table.part:
            local = run(source.store, "SELECT name FROM pragma_table_info(?)", name, part=table.part)
            assert [column for (column,) in local] == found[name]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://u:hunter2@h/db", "no password"),
        ("postgresql://u:hunter2/?#@h/db", "no password"),
        ("postgresql://u@h/db?pass%77ord=hunter2", "no password"),
        ("host=h password=hunter2", "of the form"),
        ("mysql://u:hunter2@h/db", "of the form"),
        ("postgresql://u@h", "of the form"),
    ],
)
def test_a_bad_url_is_refused_without_being_shown(tmp_path, url, words):
    with pytest.raises(FleetFileError, match=words) as raised:
        Site(tmp_path, store=url)
    assert "hunter2" not in str(raised.value).replace(str(tmp_path), "")


def test_a_missing_driver_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "stoker_agent.database.postgres", raising=False)
    with pytest.raises(StokerError, match="extra `postgres`"):
        Site(tmp_path, store="postgresql://u@127.0.0.1:9/db").stoker("store", "audit")
