"""Which workers a node has: those of the fleet file, less the retired, plus the added; and their tiers' sizes."""

from msgspec.structs import replace

from stoker_agent.placement import GpuOrder, adapter_specs, own_workers, tier_budget, with_sizes, worker_specs
from stoker_agent.store import NodeStore, Resized
from stoker_agent.workers.record import Addition, Posting, WorkerRecord
from stoker_core.cache_report import TierBudget, TierName
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec
from stoker_core.host import usable_cores
from stoker_core.launch import WorkerSpec, gpu_numbers
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry
from stoker_fleet.orders import AddWorker
from stoker_fleet.stored import Version


class Roster:
    def __init__(self, fleet: FleetConfig, entry: NodeEntry, store: NodeStore, gpu_order: GpuOrder = ()) -> None:
        """A change holds until the fleet file says something new about what it changed."""
        self._fleet = fleet
        self._entry = entry
        self._store = store
        self._gpu_order = gpu_order
        self.origins = {model.name: model.source for model in fleet.models}
        self._external = {model.name for model in fleet.models if model.is_external}
        self._configured = {worker.id: worker.model for worker in entry.workers}
        for release in list(store.releases.values()):
            if not self._holds(release.model, release.origin, release.current):
                store.releases.forget(release.model)
        for worker_id in {**self._configured, **store.workers}:
            self._check_record(worker_id)
        for (subject, tier), resized in list(store.sizes.items()):
            if resized.configured_bytes != self._configured_size(subject, tier):
                store.forget_size(subject, tier)

    def origin(self, model: str) -> str:
        if model not in self.origins:
            raise StokerError(f"the fleet file of {self._entry.id} has no model {model!r}")
        return self.origins[model]

    def adapter_specs(self) -> dict[str, AdapterSpec]:
        return {spec.id: spec for spec in adapter_specs(self._fleet, self.entry())}

    def specs(self) -> dict[str, WorkerSpec]:
        """Of the workers of our engine."""
        # Retired workers still count, or the others' turns for the `auto` device would shift.
        node = replace(self._entry, workers=tuple(self._entries().values()))
        fleet = replace(self._fleet, nodes=tuple(node if each.id == node.id else each for each in self._fleet.nodes))
        specs = {spec.id: spec for spec in worker_specs(self._fleet, self._entry, usable_cores(), self._gpu_order)}
        for spec in worker_specs(fleet, node, usable_cores(), self._gpu_order):
            # An added worker's record says what it runs; a move to another model must not change its settings.
            if self._store.workers[spec.id].addition:
                specs[spec.id] = replace(spec, model="", source="")
        return {worker_id: replace(specs[worker_id], kv_budget=budget) for worker_id, budget in self.budgets().items()}

    def entry(self) -> NodeEntry:
        """With the workers, and the host and disk tiers, that the node now has."""
        serving = {worker_id for worker_id, record in self._store.workers.items() if not record.retired}
        workers = tuple(worker for worker in self._entries().values() if worker.id in serving)
        return with_sizes(replace(self._entry, workers=workers), self._store.size)

    def budgets(self) -> dict[str, TierBudget]:
        node = self.entry()
        sharing = own_workers(node)
        return {worker.id: tier_budget(node, worker.kv_host, len(sharing)) for worker in sharing}

    def size(self, subject: str, tier: TierName) -> int | None:
        """Of a worker's tier, or of the node's disk tier. None if nobody has chosen one."""
        size = self._store.size(subject, tier)
        return self._configured_size(subject, tier) if size is None else size

    def resize(self, subject: str, tier: TierName, size_bytes: int) -> None:
        self._store.set_size(subject, tier, Resized(self._configured_size(subject, tier), size_bytes))

    def add(self, order: AddWorker, actor: str) -> None:
        posting = Posting(order.model, self.origin(order.model), order.version)
        addition = Addition(order.model, order.role, order.device, actor)
        self._store.forget_worker(order.worker)
        record = WorkerRecord(self._configured.get(order.worker, ""), posting, addition=addition)
        self._store.workers.save(order.worker, record)

    def remove(self, worker_id: str) -> None:
        """Of one that has retired. If the fleet file has it, its record is what keeps it from coming back."""
        if worker_id not in self._configured:
            self._store.forget_worker(worker_id)

    def _entries(self) -> dict[str, WorkerEntry]:
        additions = {worker_id: record.addition for worker_id, record in self._store.workers.items()}
        added = {key: entry_for(self._fleet, self._entry, key, each) for key, each in additions.items() if each}
        return {worker.id: worker for worker in self._entry.workers} | added

    def _configured_size(self, subject: str, tier: TierName) -> int | None:
        worker = self._entries().get(subject, WorkerEntry(subject))
        sizes = {TierName.DEVICE: worker.kv_device, TierName.HOST: worker.kv_host, TierName.DISK: self._entry.kv_disk}
        size = sizes[tier]
        return None if size is None else int(size)

    def _check_record(self, worker_id: str) -> None:
        record, configured = self._store.workers.get(worker_id), self._configured.get(worker_id, "")
        known = record and record_holds(self._fleet, record, configured)
        if record and known and (configured or not record.retired):
            postings = [record.current, *([record.succession.posting] if record.succession else [])]
            if any(not self._holds(posting.model, posting.origin, posting.version) for posting in postings):
                current = self._fresh_posting(record.current.model, record.generations)
                renewed = replace(record, current=current, succession=None, failure=None)
                self._store.workers.save(worker_id, replace(renewed, generations=current.generation + 1))
        elif configured:
            current = self._fresh_posting(configured, record.generations if record else 0)
            self._store.workers.save(worker_id, WorkerRecord(configured, current, generations=current.generation + 1))
        else:
            self._store.forget_worker(worker_id)

    def _holds(self, model: str, origin: str, version: Version | None) -> bool:
        """Whether the fleet file still gives the model that source, and that kind of engine."""
        same_kind = version is None or version.is_external == (model in self._external)
        return self.origins.get(model) == origin and same_kind

    def _fresh_posting(self, model: str, generation: int) -> Posting:
        """With a generation not used before, so that no survivor is taken for it."""
        release = self._store.releases.get(model)
        return Posting(model, self.origins[model], release.current if release else None, generation)


def record_holds(fleet: FleetConfig, record: WorkerRecord, configured: str) -> bool:
    """Under a fleet file that gives its worker that model. Commands add, move and retire only our own."""
    models = {model.name: model for model in fleet.models}
    if record.configured != configured or record.current.model not in models:
        return False
    if any(models[name].is_external for name in (configured, record.current.model) if name):
        return record.current.model == configured and not (record.addition or record.retiring)
    return True


def entry_for(fleet: FleetConfig, entry: NodeEntry, worker_id: str, addition: Addition) -> WorkerEntry:
    """It takes the settings of the worker that is most like it, so that they can exchange KV."""
    others = [worker for node in fleet.nodes for worker in own_workers(node)]
    configured = {worker.id for worker in entry.workers}
    gpus = len(gpu_numbers(addition.device))

    def likeness(other: WorkerEntry) -> tuple[bool, ...]:
        fits = other.layout.ranks == gpus
        return other.model == addition.model, fits, other.id == worker_id, other.id in configured

    alike = max(others, key=likeness, default=WorkerEntry(worker_id))
    if gpus and alike.layout.ranks != gpus:
        alike = replace(alike, tp=1, pp=1, ep=1)
    return replace(alike, id=worker_id, role=addition.role, model=addition.model, device=addition.device, spans=())
