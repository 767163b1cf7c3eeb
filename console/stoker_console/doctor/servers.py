"""What a host needs for other engines' servers."""

import os
import shutil
from collections.abc import Iterator

from stoker_agent.external.server import read_key
from stoker_console.doctor.finding import Finding, Verdict
from stoker_core.errors import StokerError
from stoker_fleet.config import NodeEntry, WorkerEntry


def check_servers(nodes: list[NodeEntry]) -> Iterator[Finding]:
    for worker in (worker for node in nodes for worker in node.workers):
        if worker.command:
            yield _check_program(worker)
        if worker.api_key_file:
            try:
                read_key(worker.api_key_file)
            except StokerError as error:
                yield Finding("servers", Verdict.FAILED, f"{worker.id}: {error}", "copy its api_key_file to this host")


def _check_program(worker: WorkerEntry) -> Finding:
    program = worker.command[0]
    if found := shutil.which(program, path=worker.environment.get("PATH", os.environ.get("PATH"))):
        return Finding("servers", Verdict.OK, f"{worker.id} launches {found}")
    fix = "install it, or give its whole path in the worker's command"
    return Finding("servers", Verdict.FAILED, f"{worker.id}: there is no program {program}", fix)
