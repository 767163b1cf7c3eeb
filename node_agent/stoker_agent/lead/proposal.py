"""What the lead makes of a request for a change, before anything is done."""

from dataclasses import dataclass

from stoker_agent.lead.crew import Crew
from stoker_agent.lead.placing import Wanted
from stoker_agent.lead.plans import Plan
from stoker_core.protocol import Role
from stoker_fleet.preview import Preview, command
from stoker_fleet.state import WorkerStatus


@dataclass(frozen=True)
class Proposal:
    preview: Preview
    plan: Plan
    models: list[str]


def model_command(crew: Crew, model: str, *words: object) -> str:
    return command(*words, *(["--name", model] if len(crew.config.models) > 1 else []))


def pool_sizes(roles: list[Role]) -> dict[Role, int]:
    return {role: roles.count(role) for role in Role}


def running(workers: list[WorkerStatus]) -> int:
    return sum(worker.report.running for worker in workers if worker.report)


def served_by(crew: Crew, model: str) -> Wanted:
    """What a worker that joins the model must load."""
    version = crew.version(model)
    return Wanted.of(version) if version else Wanted(crew.config.source_of(model))
