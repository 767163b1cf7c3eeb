"""How many GPUs each model holds."""

from collections import defaultdict

from stoker_core.launch import each_device
from stoker_fleet.config import FleetConfig
from stoker_fleet.view import FleetView


def gpus_by_model(fleet: FleetConfig, view: FleetView) -> dict[str, float]:
    """A worker that is loading or down still holds its GPUs. Those that share one split it; one on CPUs counts as 1."""
    hosts = {worker.id: 1 + len(worker.spans) for node in fleet.nodes for worker in node.workers}
    holders = defaultdict(list)
    for node in view.nodes:
        for worker in node.status.workers if node.status else ():
            assert node.status
            for device in each_device(worker.device):
                holders[node.status.host.hostname, worker.id if device == "cpu" else device].append(worker)
    gpus: dict[str, float] = defaultdict(float)
    for workers in holders.values():
        for worker in workers:
            gpus[worker.model] += hosts.get(worker.id, 1) / len(workers)  # it has as many on each host that it spans
    return dict(gpus)
