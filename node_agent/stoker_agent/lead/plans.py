"""The smaller operations, as the lead stores them: what to do, and how to take it back."""

import asyncio
from functools import partial

from msgspec import Struct

from stoker_agent.lead.crew import worker_of
from stoker_agent.lead.placing import Placing, Target, Wanted, fetch, fetch_steps
from stoker_agent.lead.rollout import Rollout
from stoker_agent.lead.run import Run, together
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.report import Progress
from stoker_fleet.operation import OperationState, Step, StepState
from stoker_fleet.orders import AddWorker, Retire, SetRole
from stoker_fleet.state import SERVING_STATES, NodeStatus, State
from stoker_fleet.stored import Version

_RETIRE = "retire"
ROLE_PATIENCE_S = 900.0  # for another engine's server, which drains and may have to load again


class RoleMove(Struct, frozen=True):
    worker: str
    node: str
    old: Role
    new: Role

    @property
    def text(self) -> str:
        return f"{self.old} → {self.new}"


class Reshuffle(Struct, tag=True):
    moves: list[RoleMove]

    def steps(self) -> list[Step]:
        return [Step(move.worker, move.text) for move in self.moves]

    async def carry_out(self, run: Run) -> None:
        _require_all(
            await together(run.step(move.worker, move.text, partial(self._go, run, move)) for move in self.moves)
        )

    async def undo(self, run: Run) -> None:
        reached = {step.subject for step in run.operation.steps if step.state is not StepState.FAILED}
        reached |= {worker.id for worker in run.crew.view().workers if worker.external}  # it may fail after its order
        moves = [move for move in self.moves if move.worker in reached]
        await together(self._set(run, move, f"go back to {move.old}", move.old) for move in moves)

    async def _go(self, run: Run, move: RoleMove, step: Step) -> None:
        def arrived(status: NodeStatus) -> bool | None:
            worker = worker_of(status, move.worker)
            if worker is None or not worker.external or (worker.role is move.new and worker.state in SERVING_STATES):
                return True
            if worker.state is State.DOWN:
                raise StokerError(worker.error or "its server ended")
            if worker.report and worker.report.external and worker.report.external.role_refusal:
                raise StokerError(worker.report.external.role_refusal)
            run.show(step, (worker.report and worker.report.loading) or Progress("draining"))
            return None

        await run.order(move.node, SetRole(move.worker, move.new))
        try:
            await asyncio.wait_for(run.crew.until(move.node, arrived), ROLE_PATIENCE_S)
        except TimeoutError:
            raise StokerError(f"its server was not {move.new} after {ROLE_PATIENCE_S:g} s") from None

    async def _set(self, run: Run, move: RoleMove, text: str, role: Role) -> bool:
        return await run.step(move.worker, text, lambda _: run.order(move.node, SetRole(move.worker, role)))


class Seat(Struct, frozen=True):
    worker: str
    node: str
    role: Role
    device: str

    @property
    def text(self) -> str:
        return f"start as {self.role} on {self.device} of {self.node}"


class Growth(Struct, tag=True):
    model: str
    wanted: Wanted
    seats: list[Seat]

    def steps(self) -> list[Step]:
        return [
            *fetch_steps((seat.node for seat in self.seats), self.wanted),
            *(Step(seat.worker, seat.text) for seat in self.seats),
        ]

    async def carry_out(self, run: Run) -> None:
        version = await fetch(run, (seat.node for seat in self.seats), self.wanted)
        starts = (run.step(seat.worker, seat.text, partial(self._start, run, seat, version)) for seat in self.seats)
        _require_all(await together(starts))

    async def undo(self, run: Run) -> None:
        await Shrinkage(self.model, {seat.worker: seat.node for seat in self.seats}).retire(run)

    async def _start(self, run: Run, seat: Seat, version: Version, step: Step) -> None:
        def serving(status: NodeStatus) -> bool | None:
            worker = worker_of(status, seat.worker)
            if worker is None or worker.crashes or worker.state in (State.DOWN, State.STALLED):
                raise StokerError((worker and worker.error) or "it ended while it was starting")
            run.show(step, worker.report.loading if worker.report else Progress("starting"))
            return worker.state in SERVING_STATES or None

        await run.order(seat.node, AddWorker(seat.worker, self.model, version, seat.role, seat.device))
        await run.crew.until(seat.node, serving)


class Shrinkage(Struct, tag=True):
    model: str
    nodes: dict[str, str]  # by worker

    def steps(self) -> list[Step]:
        return [Step(worker_id, _RETIRE) for worker_id in self.nodes]

    async def carry_out(self, run: Run) -> None:
        await run.crew.remember_version(self.model)
        _require_all(await self.retire(run))

    async def retire(self, run: Run) -> list[bool]:
        async def one(step: Step) -> None:
            node_id = self.nodes[step.subject]
            await run.order(node_id, Retire(step.subject))
            run.show(step, Progress("draining"))
            await run.crew.until(node_id, lambda status: worker_of(status, step.subject) is None or None)

        return await together(run.step(worker_id, _RETIRE, one) for worker_id in self.nodes)

    async def undo(self, run: Run) -> None:
        """Those that have gone stay gone."""

        async def keep(step: Step) -> None:
            await run.order(self.nodes[step.subject], Retire(step.subject, undo=True))

        present = [worker.id for worker in run.crew.view().workers if worker.id in self.nodes]
        await together(run.step(worker_id, "keep", keep) for worker_id in present)


class Reassignment(Struct, tag=True):
    """Workers go over to a version that is already released."""

    model: str
    wanted: Wanted
    targets: list[Target]
    drain_s: float
    former: tuple[str, Version] | None = None  # the model and version to go back to, if there is one worth having

    def steps(self) -> list[Step]:
        nodes = (target.node for target in self.targets)
        return [*fetch_steps(nodes, self.wanted), *(Step(target.worker, target.text) for target in self.targets)]

    async def carry_out(self, run: Run) -> None:
        if self.former:
            await run.crew.remember_version(self.former[0])
        version = await fetch(run, (target.node for target in self.targets), self.wanted)
        _require_all(await together(map(Placing(run, self.model, version, self.drain_s).place, self.targets)))

    async def undo(self, run: Run) -> None:
        if self.former:
            await together(map(Placing(run, *self.former, self.drain_s, back=True).place, self.targets))


class Withdrawal(Struct, tag=True):
    """A rollback that finds a rollout under way. That is cancelled as this begins, and undoes itself."""

    model: str
    rollout_id: int

    def steps(self) -> list[Step]:
        return [Step(self.model, f"undo operation {self.rollout_id}")]

    async def carry_out(self, run: Run) -> None:
        def undone(status: NodeStatus) -> bool | None:
            operations = status.lead.operations if status.lead else []
            rollout = next((each for each in operations if each.id == self.rollout_id), None)
            if rollout is None or rollout.ended_at is None:
                return None
            if rollout.state is OperationState.DONE:
                raise StokerError(f"operation {rollout.id} had just finished; roll back again")
            if (release := run.crew.release(self.model)) and release.candidate:
                raise StokerError(f"operation {rollout.id} was not undone: {rollout.cause}")
            return True

        async def wait(_: Step) -> None:
            await run.crew.until(run.crew.lead_id, undone)

        _require_all([await run.step(self.model, self.steps()[0].text, wait)])

    async def undo(self, run: Run) -> None:
        """A rollout that has been called off stays so."""


Plan = Reshuffle | Growth | Shrinkage | Reassignment | Rollout | Withdrawal


def _require_all(done: list[bool]) -> None:
    if not all(done):
        raise StokerError("some of its steps could not be taken")
