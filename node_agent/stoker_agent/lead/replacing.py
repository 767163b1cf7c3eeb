"""Starts a worker elsewhere for each that a GPU fault has halted, once an operator has given that one up by a drain."""

import time
from contextlib import suppress

from stoker_agent.host.machine import Journal
from stoker_agent.lead.crew import Crew
from stoker_agent.lead.ledger import Ledger
from stoker_agent.lead.operations import Operations
from stoker_agent.lead.propose_pools import propose_scale
from stoker_agent.lead.upkeep import RETRY_AFTER_FAILURE_S
from stoker_core.errors import StokerError
from stoker_fleet.operation import LEAD, OperationState, Scale
from stoker_fleet.state import WorkerStatus


class Replacer:
    def __init__(self, crew: Crew, operations: Operations, ledger: Ledger, journal: Journal) -> None:
        self._crew, self._operations, self._ledger, self._journal = crew, operations, ledger, journal
        self._begun = dict(ledger.settings.replacements)
        self._refused: set[str] = set()

    def look(self) -> None:
        """A worker is replaced once for each drain, however often its halt lifts and returns meanwhile."""
        workers = [worker for status in self._crew.statuses() for worker in status.workers]
        for worker in (each for each in workers if each.halted or each.id in self._begun):
            if not worker.drained:
                self._begun.pop(worker.id, None)
                self._refused.discard(worker.id)
            elif worker.halted and not (worker.retiring or worker.external) and self._is_due(worker):
                self._replace(worker)
        if self._begun != self._ledger.settings.replacements:
            with suppress(StokerError):  # it is tried again at the next look
                self._ledger.change_settings(replacements=dict(self._begun))

    def _is_due(self, worker: WorkerStatus) -> bool:
        if self._operations.holder(worker.model):
            return False
        return worker.id not in self._begun or any(
            (operation.id, operation.state) == (self._begun[worker.id], OperationState.FAILED)
            and time.time() - (operation.ended_at or 0) > RETRY_AFTER_FAILURE_S
            for operation in self._operations.recent()
        )

    def _replace(self, worker: WorkerStatus) -> None:
        change = Scale(worker.model, len(self._crew.workers(worker.model)) + 1, worker.role)
        reason = f"to replace {worker.id}, which a GPU fault has halted and an operator has drained"
        try:
            proposal = propose_scale(self._crew, change, LEAD, self._operations.seats)
            self._begun[worker.id] = self._operations.begin(change, proposal, LEAD, reason).id
        except StokerError as error:
            if worker.id not in self._refused:
                self._journal(worker.id, f"cannot be replaced on another node yet: {error}", None)
            self._refused.add(worker.id)
