"""All the figures of one view, worked out once however often they are drawn."""

from stoker_console.ui.figures.hosts import list_hosts
from stoker_console.ui.figures.lead import is_simulated, model_names
from stoker_console.ui.figures.traffic import Traffic
from stoker_console.ui.figures.warnings import list_warnings
from stoker_console.ui.figures.workers import kv_flow_bytes_per_s, list_workers, sum_pool
from stoker_core.protocol import Role
from stoker_fleet.view import FleetView


class FleetFigures:
    def __init__(self, view: FleetView) -> None:
        self.view = view
        self.traffic = Traffic(view)
        self.workers = list_workers(view)
        self.pools = {role: sum_pool(self.workers, role) for role in Role}
        self.kv_flow_bytes_per_s = kv_flow_bytes_per_s(self.workers)
        self.hosts = list_hosts(view)
        self.warnings = list_warnings(view)
        self.events = view.events[::-1]  # newest first
        statuses = [worker.status for worker in self.workers]
        self.models = model_names(view)
        self.simulated = is_simulated(view)
        reports = [status.report for status in statuses if status.report]
        self.wires = sorted({wire for report in reports if (wire := report.wire or report.transport)})
