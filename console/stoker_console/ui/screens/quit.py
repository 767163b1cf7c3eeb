"""Asked before quitting a console that owns its fleet."""

from stoker_console.ui.drawing.lines import Line, wrapped
from stoker_console.ui.drawing.palette import WARNING
from stoker_console.ui.screens.confirm import ConfirmDialog
from stoker_core.words import counted
from stoker_fleet.view import FleetView


class QuitDialog(ConfirmDialog):
    def __init__(self, view: FleetView, other: str | None = None) -> None:
        """`other` is the context on screen, if that is not the fleet which stops."""
        super().__init__("Stop the fleet?", "Yes, stop it")
        self._name, self._other = view.name, other
        servers = [worker.report.external for worker in view.workers if worker.report and worker.report.external]
        self._adopted = sum(not server.launched for server in servers)
        self._workers = len(view.workers) - self._adopted
        self._active = sum(gateway.report.active for gateway in view.gateways if gateway.report)

    def _show_title(self, labels: str) -> None:
        super()._show_title("" if self._other else labels)  # they describe the fleet on screen

    def question(self, width: int) -> list[Line]:
        workers = f" and {counted(self._workers, 'worker')}" if self._workers or not self._adopted else ""
        adopted = f" It leaves {counted(self._adopted, 'adopted server')} running." if self._adopted else ""
        lines = wrapped(f"Quitting stops the gateway{workers}.{adopted}", width)
        if self._other:
            which = f"That is {self._name}, which this console started. {self._other} runs on."
            lines += wrapped(which, width)
        if self._active:
            lines += wrapped(f"▲ {counted(self._active, 'request')} in flight", width, WARNING)
        return lines
