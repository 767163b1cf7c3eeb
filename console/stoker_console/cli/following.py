"""Waits for an operation, and shows its progress. The operation does not depend on the waiting."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from rich.live import Live

from stoker_console.cli.lead import ask, read_operation
from stoker_console.cli.manner import detaching
from stoker_console.cli.output import Output, as_text
from stoker_console.formatting import doing, duration
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.drawing.palette import MUTED
from stoker_console.ui.figures.lead import elapsed_s, lead_problem, operations_of, steps_words
from stoker_console.ui.panels.operation import canary_lines, operation_mark, phase_lines, step_detail, step_lines
from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.operation import Operation, OperationState, Step, StepState

LEAD_RETURN_S = 600.0
_POLL_S = 0.1


class _Display(Protocol):
    def show(self, operation: Operation) -> None: ...


def follow(config: FleetConfig, operation: Operation, output: Output) -> Operation:
    """Its record once it has ended."""
    with detaching(how_to_return(operation)), _display(output) as display:
        operation = ask(config, lambda client: _until_ended(client, operation, display, output))
    steps = step_lines(operation, output.width) if output.console.is_interactive else []
    if lines := steps + canary_lines(operation, output.width) + phase_lines(operation, output.width):
        output.draw(lines)
    return operation


def how_to_return(operation: Operation) -> str:
    number = operation.id
    return f"#{number} goes on: `stoker operations {number} --follow` shows it, and `stoker cancel {number}` stops it."


def require_done(operation: Operation, output: Output) -> None:
    if operation.state is OperationState.CANCELLED:
        who = f" by {operation.cancelled_by}" if operation.cancelled_by else f": {operation.cause}"
        raise StokerError(f"operation #{operation.id} was cancelled{who}")
    if operation.state is not OperationState.DONE:
        raise StokerError(f"operation #{operation.id} failed: {operation.cause}")
    output.say(f"Done in {duration(elapsed_s(operation, time.time()))}.")


async def _until_ended(client: FleetClient, operation: Operation, display: _Display, output: Output) -> Operation:
    config = client.config
    listening = asyncio.create_task(client.follow() if config.store else client.link(config.lead).follow(lambda: None))
    lost_at_s = said = None
    try:
        display.show(operation)
        while operation.ended_at is None:
            await asyncio.sleep(_POLL_S)
            view = client.view()
            if problem := lead_problem(view):
                if lost_at_s is None:
                    lost_at_s = time.monotonic()
                    output.say(f"{problem}. Waiting up to {duration(LEAD_RETURN_S)} for it to return.")
                elif time.monotonic() - lost_at_s > LEAD_RETURN_S:
                    raise StokerError(f"gave up waiting for the lead. Once it is back: {how_to_return(operation)}")
                elif problem != said:  # it was stopping and is now down, or is back and cannot read its records
                    output.say(f"{problem}.")
                said = problem
            elif view.lead:
                if lost_at_s is not None:
                    lost_at_s = None
                    output.say("The lead is back.")
                listed = next((each for each in operations_of(view) if each.id == operation.id), None)
                with suppress(UnreachableError):  # which the next view will show
                    operation = listed or await read_operation(client, operation.id)
            display.show(operation)
        return operation
    finally:
        listening.cancel()
        await asyncio.wait([listening])


@contextmanager
def _display(output: Output) -> Iterator[_Display]:
    if output.console.is_interactive:
        with Live(console=output.console, transient=True, auto_refresh=False) as live:
            yield _Bars(live)
    else:
        yield PlainLines(output)


class _Bars:
    def __init__(self, live: Live) -> None:
        self._live = live

    def show(self, operation: Operation) -> None:
        width, height = self._live.console.size
        status = text(
            f" {steps_words(operation)} · {duration(elapsed_s(operation, time.time()))} · Ctrl+C detaches", MUTED
        )
        below = [*canary_lines(operation, width), operation_mark(operation) + status]
        lines = step_lines(operation, width, max(1, height - len(below) - 1)) + below
        self._live.update(as_text(lines), refresh=True)


class PlainLines:
    """A line when a step starts, enters a phase, passes a quarter of one, or ends."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._stages: dict[tuple[int, str, str], object] = {}
        self._undoing = False

    def show(self, operation: Operation) -> None:
        if operation.state is OperationState.UNDOING and not self._undoing:
            self._undoing = True
            self._output.say(f"Undoing: {operation.cause}")
        for index, step in enumerate(operation.steps):
            key, stage = (index, step.subject, step.text), _stage(step)
            if step.state is not StepState.WAITING and self._stages.get(key) != stage:
                self._stages[key] = stage
                self._output.say(f"[{index + 1}/{len(operation.steps)}] {step.subject}: {step.text}: {_doing(step)}")


def _stage(step: Step) -> object:
    if step.state is StepState.RUNNING and (progress := step.progress):
        return progress.phase, 4 * progress.done_bytes // progress.total_bytes if progress.total_bytes else 0
    return step.state


def _doing(step: Step) -> str:
    if step.state is StepState.RUNNING and (progress := step.progress):
        return doing(progress)
    detail = step_detail(step)
    return f"{step.state} ({detail})" if detail else step.state
