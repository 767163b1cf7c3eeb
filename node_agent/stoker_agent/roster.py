"""Which workers a node has: those of the fleet file, less the retired, plus the added."""

from msgspec.structs import replace

from stoker_agent.placement import worker_specs
from stoker_agent.store import NodeStore
from stoker_agent.worker_record import Addition, Posting, WorkerRecord
from stoker_core.errors import StokerError
from stoker_core.host import usable_cores
from stoker_core.launch import WorkerSpec
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry
from stoker_fleet.orders import AddWorker


class Roster:
    def __init__(self, fleet: FleetConfig, entry: NodeEntry, store: NodeStore) -> None:
        """A change holds until the fleet file says something new about what it changed."""
        self._fleet = fleet
        self._entry = entry
        self._store = store
        self.origins = {model.name: model.source for model in fleet.models}
        self._configured = {worker.id: worker.model for worker in entry.workers}
        for release in list(store.releases.values()):
            if self.origins.get(release.model) != release.origin:
                store.forget_release(release.model)
        for worker_id in {**self._configured, **store.workers}:
            self._check_record(worker_id)

    def origin(self, model: str) -> str:
        if model not in self.origins:
            raise StokerError(f"the fleet file of {self._entry.id} has no model {model!r}")
        return self.origins[model]

    def specs(self) -> dict[str, WorkerSpec]:
        records = self._store.workers
        added = {
            worker_id: self._entry_for(worker_id, record.addition)
            for worker_id, record in records.items()
            if record.addition
        }
        # Retired workers still count, or the others' turns for the `auto` device would shift.
        entries = {worker.id: worker for worker in self._entry.workers} | added
        node = replace(self._entry, workers=tuple(entries.values()))
        fleet = replace(self._fleet, nodes=tuple(node if each.id == node.id else each for each in self._fleet.nodes))
        specs = {spec.id: spec for spec in worker_specs(self._fleet, self._entry, usable_cores())}
        for spec in worker_specs(fleet, node, usable_cores()):
            if spec.id in added:  # its record says what it runs; a move to another model must not change its settings
                specs[spec.id] = replace(spec, model="", source="")
        return {worker_id: spec for worker_id, spec in specs.items() if not records[worker_id].retired}

    def add(self, order: AddWorker, actor: str) -> None:
        posting = Posting(order.model, self.origin(order.model), order.version)
        addition = Addition(order.model, order.role, order.device, actor)
        self._store.forget_worker(order.worker)
        record = WorkerRecord(self._configured.get(order.worker, ""), posting, addition=addition)
        self._store.save_worker(order.worker, record)

    def remove(self, worker_id: str) -> None:
        """Of one that has retired. If the fleet file has it, its record is what keeps it from coming back."""
        if worker_id not in self._configured:
            self._store.forget_worker(worker_id)

    def _check_record(self, worker_id: str) -> None:
        record, configured = self._store.workers.get(worker_id), self._configured.get(worker_id, "")
        known = record and record.configured == configured and record.current.model in self.origins
        if record and known and (configured or not record.retired):
            postings = [record.current, *([record.succession.posting] if record.succession else [])]
            if any(self.origins.get(posting.model) != posting.origin for posting in postings):
                current = self._fresh_posting(record.current.model, record.generations)
                renewed = replace(record, current=current, succession=None, failure=None)
                self._store.save_worker(worker_id, replace(renewed, generations=current.generation + 1))
        elif configured:
            current = self._fresh_posting(configured, record.generations if record else 0)
            self._store.save_worker(worker_id, WorkerRecord(configured, current, generations=current.generation + 1))
        else:
            self._store.forget_worker(worker_id)

    def _fresh_posting(self, model: str, generation: int) -> Posting:
        """With a generation not used before, so that no survivor is taken for it."""
        release = self._store.releases.get(model)
        return Posting(model, self.origins[model], release.current if release else None, generation)

    def _entry_for(self, worker_id: str, addition: Addition) -> WorkerEntry:
        """It takes the settings of the worker that is most like it, so that they can exchange KV."""
        others = [worker for node in self._fleet.nodes for worker in node.workers]
        alike = max(
            others,
            key=lambda other: (other.model == addition.model, other.id == worker_id, other.id in self._configured),
            default=WorkerEntry(worker_id),
        )
        return replace(alike, id=worker_id, role=addition.role, model=addition.model, device=addition.device)
