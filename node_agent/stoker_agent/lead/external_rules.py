"""Which operations a model that other engines serve can take. Each check raises `StokerError` with the reason."""

from collections.abc import Mapping

from stoker_agent.lead.crew import Crew
from stoker_core.errors import StokerError
from stoker_core.external import Ability
from stoker_core.protocol import HandOff, Role
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.config import FleetConfig, WorkerEntry
from stoker_fleet.fleet_file.external_entries import placeholders_in, role_problem, workers_of
from stoker_fleet.operation import Change, Move, Scale
from stoker_fleet.state import WorkerStatus
from stoker_fleet.stored import Version

_BY_FILE = "change its workers in the fleet file, and run `stoker apply`"


def check_change(crew: Crew, change: Change) -> None:
    fleet = crew.config
    refuse_if_watching(fleet.watch_only)
    models = [change.model]
    if isinstance(change, Move):
        models += [worker.model for worker in crew.view().workers if worker.id == change.worker]
    for model in models if isinstance(change, Scale | Move) else ():
        if is_external(fleet, model):
            raise StokerError(f"another engine serves {model}, so it takes no {change.kind}: {_BY_FILE}")


def is_external(fleet: FleetConfig, model: str) -> bool:
    return any(each.name == model and each.is_external for each in fleet.models)


def check_roles(crew: Crew, model_name: str, roles: Mapping[str, Role]) -> None:
    """`roles` are those that are to change."""
    model = next(each for each in crew.config.models if each.name == model_name)
    workers = crew.workers(model_name)
    for worker in (each for each in workers if each.id in roles):
        problem = role_problem(model.engine, model.hand_off, roles[worker.id])
        if not problem and not _can(worker, Ability.ROLE):
            problem = "its server can neither switch roles, nor be relaunched in another; pin it to leave it out"
        if problem:
            raise StokerError(f"{worker.id} cannot become {roles[worker.id]}: {problem}")
    if roles and model.hand_off is HandOff.SGLANG and len({roles.get(each.id, each.role) for each in workers}) < 2:
        raise StokerError("SGLang's hand-off needs both a prefill worker and a decode worker")


def check_reloadable(crew: Crew, model: str) -> None:
    entries = {entry.id: entry for entry in workers_of(crew.config, model)}
    for worker in crew.workers(model):
        if worker.id in entries and (problem := _reload_problem(entries[worker.id], worker)):
            raise StokerError(f"{worker.id} cannot take other weights: {problem}")


def check_restorable(crew: Crew, model: str, old: Version) -> None:
    """A failure has an adopted server load the old source, which until now may have been only a label."""
    for worker in crew.workers(model):
        external = worker.report.external if worker.report else None
        if (
            external
            and not external.launched
            and worker.version == old.id
            and external.weights not in (None, old.source)
        ):
            raise StokerError(
                f"a rollback could not restore {worker.id}: its server has loaded {external.weights}, and the source"
                f" of {model} is {old.source}; make them the same in the fleet file"
            )


def describe_swaps(crew: Crew, model: str) -> str:
    launched = {bool(entry.command) for entry in workers_of(crew.config, model)}
    ways = {True: "a launched server is relaunched", False: "an adopted SGLang updates its weights in place"}
    return f"Each server reads the source itself, unchecked: {', and '.join(ways[each] for each in sorted(launched))}"


def _reload_problem(entry: WorkerEntry, worker: WorkerStatus) -> str | None:
    if entry.command:
        return None if "source" in placeholders_in(entry) else "its command has no {source}"
    if _can(worker, Ability.RELOAD):
        return None
    if not (worker.report and worker.report.external and worker.report.external.engine):
        return "its server has not answered, so nothing says that it can update its weights"
    return "its server was adopted by URL, and only SGLang updates its weights in place; see `stoker split`"


def _can(worker: WorkerStatus, ability: Ability) -> bool:
    return bool(worker.report and worker.report.external and ability in worker.report.external.abilities)
