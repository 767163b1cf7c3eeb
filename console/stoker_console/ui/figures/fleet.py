"""All the figures of one view. Each is worked out when it is first drawn, and only once."""

from functools import cached_property

from stoker_console.ui.figures.hosts import Host, list_hosts
from stoker_console.ui.figures.lead import is_simulated, model_names
from stoker_console.ui.figures.phases import slow_phases
from stoker_console.ui.figures.traffic import Traffic
from stoker_console.ui.figures.warnings import FleetWarning, list_warnings
from stoker_console.ui.figures.workers import Pool, Worker, kv_flow_bytes_per_s, list_workers, sum_pool
from stoker_core.protocol import Role
from stoker_fleet.event import Event
from stoker_fleet.tracing import Phase
from stoker_fleet.view import FleetView


class FleetFigures:
    def __init__(self, view: FleetView) -> None:
        self.view = view

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.view)

    @cached_property
    def slow_phases(self) -> dict[Phase, int]:
        return slow_phases(self.traffic, self.view) if self.traffic.stale_for_s is None else {}

    @cached_property
    def workers(self) -> list[Worker]:
        return list_workers(self.view)

    @cached_property
    def servers(self) -> list[Worker]:
        """The external workers."""
        return [worker for worker in self.workers if worker.status.external]

    @property
    def all_external(self) -> bool:
        return 0 < len(self.servers) == len(self.workers)

    @cached_property
    def pools(self) -> dict[Role, Pool]:
        return {role: sum_pool(self.workers, role) for role in Role}

    @cached_property
    def kv_flow_bytes_per_s(self) -> float | None:
        return kv_flow_bytes_per_s(self.workers)

    @cached_property
    def hosts(self) -> list[Host]:
        return list_hosts(self.view)

    @cached_property
    def warnings(self) -> list[FleetWarning]:
        return list_warnings(self.view)

    @cached_property
    def unexplained_warnings(self) -> list[FleetWarning]:
        """Those whose subject no open incident is about."""
        covered = {name for each in self.view.open_incidents for name in (each.subject, *each.workers)}
        return [warning for warning in self.warnings if warning.subject not in covered]

    @cached_property
    def events(self) -> list[Event]:
        """Newest first."""
        return self.view.events[::-1]

    @cached_property
    def models(self) -> list[str]:
        return model_names(self.view)

    @cached_property
    def simulated(self) -> bool:
        return is_simulated(self.view)

    @cached_property
    def wires(self) -> list[str]:
        reports = (worker.report for worker in self.view.workers if not worker.external)
        return sorted({wire for report in reports if report and (wire := report.wire or report.transport)})
