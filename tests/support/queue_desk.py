"""The lead's queue on a real database, with a clock that a test moves."""

import json

from stoker_agent.database.files import as_store
from stoker_agent.queue.store import QueueStore
from stoker_fleet.config import QueueEntry
from stoker_fleet.queue_wire import BatchLookUp, Ending, NewBatch, NewItem, Origin, Outcome, Pull, Tokens


def success(item):
    return Outcome(item.lease, Ending.SUCCEEDED, json.dumps({"echo": item.body.decode()}).encode(), Tokens(10, 4, 3))


class Desk:
    def __init__(self, folder, **settings):
        """`folder` may be a store."""
        self.folder, self.entry, self.now, self.store = folder, QueueEntry(**settings), 1_800_000_000.0, None
        self.restart()

    def restart(self):
        if self.store:
            self.store.records.close()
        place = as_store(self.folder)
        self.store = QueueStore(place, self.entry)
        if not place.is_remote:
            self.store.records.rows("PRAGMA synchronous = OFF")  # no power is cut here

    def close(self):
        self.store.records.close()

    def use(self, work):
        with self.store.records.transaction():
            return work(self.store)

    def add(self, name, count, tenant="ana", model="chat", padding=0):
        items = [NewItem(f"{name}/{n}{' ' * padding}".encode(), f"ref-{n}") for n in range(count)]
        batch = NewBatch(name, Origin(tenant, f"key-{tenant}", "account", model, f"@cf/{model}"), items)
        return self.use(lambda store: store.shelf.add(batch, self.now))

    def send(self, pull):
        return self.use(lambda store: store.leases.pull(pull, self.now, self.now))

    def pull(self, wanted=0, outcomes=(), holding=(), gateway="g", model="chat"):
        return self.send(Pull(gateway, list(outcomes), [item.lease for item in holding], {model: wanted}))

    def look_up(self, name, tenant="ana", cancel=False):
        return self.use(lambda store: store.shelf.look_up(BatchLookUp(name, tenant, cancel), self.now))

    def wait(self, seconds):
        self.now += seconds
        self.use(lambda store: store.tend(self.now, self.now))

    def change(self, change):
        return self.use(lambda store: store.change(change, self.now))

    @property
    def status(self):
        return self.use(lambda store: store.status(self.now, self.now))

    def work_off(self):
        while items := self.pull(100).items:
            self.pull(outcomes=map(success, items))
