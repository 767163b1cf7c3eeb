"""An operation while it is carried out. A lead that comes back starts it from the top, past the steps that are done."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from stoker_agent.lead.crew import Crew, OutOfReachError
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet.operation import Operation, Step, StepState
from stoker_fleet.orders import Instruction

KEY_PREFIX = "operation-"

Result = TypeVar("Result")


@dataclass
class Run:
    operation: Operation
    crew: Crew
    save: Callable[[], None]
    on_change: Callable[[], None]
    _shown_s: dict[tuple[str, str], float] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """For what nodes do on its behalf. Ids alone would repeat under a lead that has lost its records."""
        return f"{KEY_PREFIX}{self.operation.id}-{self.operation.started_at:.0f}"

    async def order(self, node_id: str, instruction: Instruction) -> None:
        await self.crew.order(node_id, instruction, self.operation.actor)

    async def step(self, subject: str, text: str, work: Callable[[Step], Awaitable[None]]) -> bool:
        """False if it was skipped, as it is when its node is lost."""
        steps = self.operation.steps
        step = next((each for each in steps if (each.subject, each.text) == (subject, text)), None)
        if step is None:
            steps.append(step := Step(subject, text))
        if step.state is StepState.FAILED:
            raise StokerError(f"{subject}: {step.note}")
        if step.state in (StepState.WAITING, StepState.RUNNING):
            self._set(step, StepState.RUNNING)
            try:
                await work(step)
            except OutOfReachError as error:
                self._set(step, StepState.SKIPPED, str(error))
            except StokerError as error:
                self._set(step, StepState.FAILED, str(error))
                raise StokerError(f"{subject}: {error}") from error
            else:
                self._set(step, StepState.DONE)
        return step.state is StepState.DONE

    def show(self, step: Step, progress: Progress | None) -> None:
        key, now_s = (step.subject, step.text), time.monotonic()
        if step.progress:
            spent_s = now_s - self._shown_s.get(key, now_s)
            step.phases_s[step.progress.phase] = step.phases_s.get(step.progress.phase, 0.0) + spent_s
        self._shown_s[key] = now_s
        if progress != step.progress:
            step.progress = progress
            self.on_change()

    def _set(self, step: Step, state: StepState, note: str | None = None) -> None:
        self.show(step, None)
        step.state, step.note = state, note
        self.save()


async def together(jobs: Iterable[Awaitable[Result]]) -> list[Result]:
    """The first to fail stops the others, and its error is raised as it is."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
