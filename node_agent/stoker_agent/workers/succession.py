"""How one process takes a worker over from another. Each function gives the record that follows from the last.

beside:  the new one loads -> gateways join it -> it becomes current, and the old one leaves when its streams end
swap:    the new one warms up -> the old one leaves when its streams end -> the new one loads -> it becomes current
"""

from msgspec.structs import replace

from stoker_agent.workers.process import WorkerProcess
from stoker_agent.workers.record import Posting, Succession, WorkerRecord
from stoker_core.report import WAITING_PHASE, Progress
from stoker_fleet.orders import Assign
from stoker_fleet.state import SERVING_STATES, Replacement, State

_GATEWAYS_JOIN_S = 30.0  # after this, one that has not joined is not waited for


def assign(record: WorkerRecord, order: Assign, origin: str) -> WorkerRecord:
    current, succession = record.current, record.succession
    if order.key in (succession and succession.key, record.failure and record.failure.key):
        return record
    record = replace(call_off(record), failure=None)
    if current.model == order.model and current.version and current.version.id == order.version.id:
        return record
    posting = Posting(order.model, origin, order.version, record.generations)
    succession = Succession(order.key, posting, order.beside, order.drain_s)
    return replace(record, succession=succession, generations=record.generations + 1)


def call_off(record: WorkerRecord) -> WorkerRecord:
    """The new process may have streams already, so it leaves as any other does."""
    if record.succession is None:
        return record
    return replace(record, succession=None, leaving=(*record.leaving, record.succession.posting))


def advance(record: WorkerRecord, old: WorkerProcess | None, new: WorkerProcess, now: float) -> WorkerRecord:
    """`old` is None once it has vacated the device."""
    succession = record.succession
    assert succession is not None
    if fault := _fault(succession, new):
        return _fail(record, succession, fault)
    gateways = old.report.gateways if old and old.report else 0
    if new.report and new.state in SERVING_STATES:
        joined = new.report.gateways >= max(gateways, succession.gateways)
        return _promote(record, succession, old) if joined or new.serving_s > _GATEWAYS_JOIN_S else record
    if succession.beside or old is None or new.progress.phase != WAITING_PHASE:
        return record
    if succession.drain_deadline is None:
        return replace(
            record, succession=replace(succession, drain_deadline=now + succession.drain_s, gateways=gateways)
        )
    if old.unneeded and not record.leaving:
        earlier = record.earlier_incarnations + old.incarnation
        return replace(record, succession=replace(succession, vacated=True), earlier_incarnations=earlier)
    if now > succession.drain_deadline:
        return _fail(record, succession, f"its streams were still running after {succession.drain_s:g} s")
    return record


def describe(succession: Succession, new: WorkerProcess | None) -> Replacement:
    posting, progress = succession.posting, new.progress if new else Progress("starting")
    assert posting.version is not None
    if progress.phase == WAITING_PHASE and not succession.vacated:
        progress = Progress("draining")
    url = new.url if new and new.state in SERVING_STATES else None
    return Replacement(succession.key, posting.model, posting.version.id, progress, url)


def _fault(succession: Succession, new: WorkerProcess) -> str | None:
    wanted, loaded = succession.posting.version, new.report.version if new.report else None
    if wanted and loaded and loaded != wanted.id:
        return f"it loaded version {loaded}, not {wanted.id}"
    return new.stall_reason if new.state is State.STALLED else new.outage or new.supervisor.error


def _fail(record: WorkerRecord, succession: Succession, cause: str) -> WorkerRecord:
    return replace(call_off(record), failure=replace(describe(succession, None), error=cause))


def _promote(record: WorkerRecord, succession: Succession, old: WorkerProcess | None) -> WorkerRecord:
    return replace(
        record,
        current=succession.posting,
        succession=None,
        leaving=(*record.leaving, record.current) if old else record.leaving,
        earlier_incarnations=record.earlier_incarnations + (old.incarnation if old else 0),
    )
