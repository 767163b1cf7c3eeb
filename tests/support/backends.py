"""Lets a test run on both kinds of store."""

from contextlib import closing

import pytest

from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import Part
from stoker_agent.lead.plans import Shrinkage
from stoker_fleet.operation import Operation, Scale

BACKENDS = ["sqlite", pytest.param("postgres", marks=pytest.mark.full)]
PLAN = Shrinkage("chat", {"w1": "n"})


def postgres_store(url, epoch=0):
    """A new database's lease has epoch 0."""
    from stoker_agent.database.postgres import PostgresStore

    return PostgresStore(url, None, epoch)


def new_store(backend, folder):
    if backend == "sqlite":
        return FileStore(folder)
    from support.postgres import shared_server

    store = postgres_store(shared_server().new_database())
    run(store, "SELECT 1")
    return store


def run(store, statement, *values, part=Part.LEDGER):
    with closing(store.connect(part)) as database, database.transaction():
        return database.execute(statement, values)


def begun(ledger):
    operation = Operation(ledger.next_id(), Scale("chat", 1), ["chat"], "ana", "scale chat", 1.0)
    ledger.save(operation, PLAN)
    return operation
