"""Takes each operation from its start to its end, through failure, cancellation and the lead's own restarts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec

from stoker_agent.host.machine import Journal
from stoker_agent.lead.crew import Crew
from stoker_agent.lead.ledger import Ledger
from stoker_agent.lead.plans import Growth, Plan, Seat, Withdrawal
from stoker_agent.lead.proposal import Proposal
from stoker_agent.lead.rollout import Rollout
from stoker_agent.lead.run import Run
from stoker_core.errors import StokerError
from stoker_fleet.control import MAX_OPERATIONS, recent_operations
from stoker_fleet.operation import Change, Operation, OperationState, Reload

log = logging.getLogger(__name__)


class Operations:
    def __init__(self, crew: Crew, ledger: Ledger, on_change: Callable[[], None], journal: Journal) -> None:
        self._crew = crew
        self._ledger = ledger
        self._on_change = on_change
        self._journal = journal
        self._ended = [operation for operation in ledger.history(MAX_OPERATIONS) if operation.ended_at is not None]
        self._plans: dict[int, Plan] = {}
        self._runs: dict[int, Run] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._stages: dict[int, asyncio.Future[None]] = {}  # the part of each task that a cancellation stops
        self._unsaved: dict[int, Run] = {}
        for operation, plan in ledger.unfinished():
            self._add(operation, plan)

    @property
    def keys(self) -> set[str]:
        return {run.key for run in self._runs.values()}

    @property
    def seats(self) -> list[Seat]:
        return [seat for plan in self._plans.values() if isinstance(plan, Growth) for seat in plan.seats]

    def recent(self) -> list[Operation]:
        """Copies, which stay as they are."""
        running = msgspec.msgpack.encode([run.operation for run in self._runs.values()])
        return recent_operations([*self._ended, *msgspec.msgpack.decode(running, type=list[Operation])])

    def holder(self, model: str) -> Operation | None:
        return next((run.operation for run in self._runs.values() if model in run.operation.models), None)

    def rollout(self, model: str) -> tuple[Operation, Rollout] | None:
        """The reload that a rollback would call off."""
        operation = self.holder(model)
        if operation is None or operation.cause or not isinstance(operation.change, Reload):
            return None
        plan = self._plans[operation.id]
        return (operation, plan) if isinstance(plan, Rollout) else None

    def check_free(self, models: list[str], plan: Plan | None = None) -> None:
        for model in models:
            if isinstance(plan, Withdrawal) and (found := self.rollout(model)) and found[0].id == plan.rollout_id:
                continue
            if other := self.holder(model):
                raise StokerError(
                    f"operation {other.id} on {model} is under way ({other.summary}, by {other.actor}); "
                    f"wait for it, or run `stoker cancel {other.id}`"
                )

    def abandon(self, cause: str) -> None:
        """Before any is resumed."""
        for run in list(self._runs.values()):
            run.operation.cause = cause
            self._end(run, OperationState.FAILED)

    def resume(self) -> None:
        for operation_id in self._runs.keys() - self._tasks.keys():
            self._tasks[operation_id] = asyncio.create_task(self._see_through(self._runs[operation_id]))

    def save_again(self) -> None:
        """Or the next lead, however much later, would resume one that ended while the ledger was away."""
        for run in list(self._unsaved.values()):
            run.save()

    async def suspend(self) -> None:
        """Leave everything as it is, for the next lead."""
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def begin(self, change: Change, proposal: Proposal, actor: str, reason: str | None = None) -> Operation:
        self.check_free(proposal.models, proposal.plan)
        summary, steps = proposal.preview.summary, proposal.plan.steps()
        operation = Operation(
            self._ledger.next_id(), change, proposal.models, actor, summary, time.time(), reason, steps=steps
        )
        self._ledger.save(operation, proposal.plan)
        self._add(operation, proposal.plan)
        self._note(operation, f"begun by {actor}: {summary}" + (f" ({reason})" if reason else ""), actor)
        if isinstance(proposal.plan, Withdrawal):
            self.cancel(proposal.plan.rollout_id, actor)
        self.resume()
        return operation

    def cancel(self, operation_id: int, actor: str) -> None:
        """A second cancellation gives up on undoing."""
        run = self._runs.get(operation_id)
        if run is None:
            known = 0 < operation_id < self._ledger.next_id()
            raise StokerError(
                f"operation {operation_id} has already ended" if known else f"there is no operation {operation_id}"
            )
        operation = run.operation
        if operation.state is OperationState.RUNNING:
            operation.cancelled_by = actor
            operation.cause = f"cancelled by {actor}"
            run.save()
        self._note(operation, f"cancelled by {actor}", actor)
        if stage := self._stages.get(operation_id):
            stage.cancel()

    def _add(self, operation: Operation, plan: Plan) -> None:
        def save() -> None:
            try:
                self._ledger.save(operation, plan)
                self._unsaved.pop(operation.id, None)
            except StokerError as error:  # to stop halfway would be worse than to repeat some steps after a crash
                if operation.id not in self._unsaved:
                    log.warning("%s", error)
                self._unsaved[operation.id] = run
            self._on_change()

        self._plans[operation.id] = plan
        run = self._runs[operation.id] = Run(operation, self._crew, save, self._on_change)

    async def _see_through(self, run: Run) -> None:
        operation, plan = run.operation, self._plans[run.operation.id]
        if operation.state is OperationState.RUNNING and not operation.cancelled_by:
            fault = await self._attempt(operation, plan.carry_out(run))
            operation.cause = (operation.cause or fault) if fault else None
        if operation.cause and operation.state is OperationState.RUNNING:
            operation.state = OperationState.UNDOING
            operation.skip_the_rest()
            run.save()
        outcome = OperationState.DONE
        if operation.state is OperationState.UNDOING:
            outcome = OperationState.CANCELLED if operation.cancelled_by else OperationState.FAILED
            if fault := await self._attempt(operation, plan.undo(run)):
                outcome, operation.cause = OperationState.FAILED, f"{operation.cause}; and it was not undone: {fault}"
        del self._tasks[operation.id]
        self._end(run, outcome)

    def _end(self, run: Run, outcome: OperationState) -> None:
        operation = run.operation
        operation.end(outcome, time.time())
        self._ended = recent_operations([*self._ended, operation])
        del self._runs[operation.id], self._plans[operation.id]
        run.save()
        self._note(operation, outcome + (f": {operation.cause}" if outcome is OperationState.FAILED else ""))

    async def _attempt(self, operation: Operation, work: Awaitable[None]) -> str | None:
        """Why it did not reach its end."""
        stage = self._stages[operation.id] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([stage])
        finally:
            stage.cancel()
            del self._stages[operation.id]
        if stage.cancelled():
            return "an operator stopped it"
        if (error := stage.exception()) is None or isinstance(error, StokerError):
            return str(error) if error else None
        log.error("operation %d met a bug", operation.id, exc_info=error)
        return f"{type(error).__name__}: {error}"

    def _note(self, operation: Operation, text: str, actor: str | None = None) -> None:
        self._journal(operation.change.model, f"operation {operation.id} {text}", actor)
        self._on_change()
