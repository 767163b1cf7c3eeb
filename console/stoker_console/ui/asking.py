"""What every change shares: a dialog that previews it, then the call, off the key handler."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from textual.notifications import SeverityLevel

from stoker_console.formatting import plain
from stoker_console.ui.screens.preview import PreviewDialog
from stoker_core.errors import StokerError
from stoker_fleet.operation import Operation
from stoker_fleet.preview import Preview
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetSource

if TYPE_CHECKING:
    from stoker_console.ui.habits import HabitsApp

Arguments = ParamSpec("Arguments")
Asker = TypeVar("Asker", bound="Asking")

_BEGIN_S = 1.0
_LONGEST_NOTIFICATION_CHARS = 300
_NOTIFICATION_S = {"information": 5, "warning": 8, "error": 15}


def in_a_worker(
    flow: Callable[Concatenate[Asker, Arguments], Coroutine[Any, Any, None]],
) -> Callable[Concatenate[Asker, Arguments], None]:
    @wraps(flow)
    def start(asker: Asker, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        begun = asyncio.Event()

        async def run() -> None:
            begun.set()  # whoever waits wakes only once the flow has opened its dialog, or gone to the network
            if asker.off_because:
                asker.tell(f"Actions are off: {asker.off_because}", "warning")
            elif not asker.app.screen.is_modal:  # keys typed ahead may ask for a second dialog
                try:
                    await flow(asker, *arguments, **options)
                except StokerError as error:  # from a preview, so the fleet has not been asked
                    asker.tell(f"{error}. Nothing was changed", "error")

        asker.app.run_worker(run)  # type: ignore[arg-type]  # it takes an async function too
        asker.app.finish_before_next_key(_until_set(begun))

    return start


async def _until_set(event: asyncio.Event) -> None:
    with suppress(TimeoutError):  # the worker was cancelled before it began
        await asyncio.wait_for(event.wait(), _BEGIN_S)


class Asking:
    """Bound to one fleet for life. It reads that fleet afresh, since the screen may be frozen."""

    def __init__(
        self,
        app: "HabitsApp",
        source: FleetSource,
        on_change: Callable[[], None],
        on_begun: Callable[[Operation], None],
        fleet_option: str = "",
    ) -> None:
        """`fleet_option` is what a command needs to reach this fleet, if it is not the default one."""
        self.app = app
        self.off_because: str | None = None
        self._source, self._on_change, self._on_begun = source, on_change, on_begun
        self._fleet_option = fleet_option

    def tell(self, message: str, severity: SeverityLevel = "information") -> None:
        line = plain(message)
        if len(line) > _LONGEST_NOTIFICATION_CHARS:
            line = line[:_LONGEST_NOTIFICATION_CHARS] + "…"
        self.app.notify(line, severity=severity, timeout=_NOTIFICATION_S[severity], markup=False)

    @in_a_worker
    async def confirm(self, title: str, preview: Preview, call: Callable[[], Awaitable[None]], done: str) -> None:
        """For any other change. `title` is a verb."""
        if await self._agrees(title, f"Yes, {title.lower()}", preview):
            await self._call(call(), done, f"Cannot {title.lower()}")

    def _worded(self, preview: Preview, reason: str | None = None) -> Preview:
        command = f"{preview.command} {self._fleet_option}".rstrip()
        if self._fleet_option.startswith("--ssh"):  # which goes before the command's name
            command = preview.command.replace("stoker ", f"stoker {self._fleet_option} ", 1)
        return replace(preview, command=command, effects=[reason, *preview.effects] if reason else preview.effects)

    async def _agrees(self, title: str, yes_label: str, preview: Preview, reason: str | None = None) -> bool:
        return await self.app.push_screen_wait(PreviewDialog(title, yes_label, self._worded(preview, reason)))

    async def _call(self, call: Awaitable[None], done: str, failed: str) -> None:
        try:
            await call
        except StokerError as error:
            self.tell(f"{failed}: {error}", "error")
        else:
            self.tell(done)
            self._on_change()

    def _worker(self, worker_id: str) -> WorkerStatus | None:
        worker = next((each for each in self._source.view().workers if each.id == worker_id), None)
        if worker is None:
            self.tell(f"{worker_id} has left the fleet", "warning")
        return worker
