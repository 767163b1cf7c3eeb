"""How much queued work a worker has room for."""

from dataclasses import dataclass

_USABLE_SHARE = 0.75  # of its batch slots; the rest stays free, so that a burst preempts nothing
_FULL_KV_SHARE = 0.8
_SATURATED = 0.9
_SATURATED_SHARE = 0.125
_SHARED_GPU = 0.5


@dataclass(frozen=True)
class Pressure:
    """A worker's load from every gateway, as its agent last reported it. Queued work is left out of each figure."""

    running: int = 0
    queued: int = 0
    kv_share: float = 0.0
    utilisation: float = 0.0  # of its GPUs; on a CPU, its share of time in steps
    foreign_utilisation: float = 0.0  # the part that its own steps do not explain
    gateways: int = 1


def background_slots(max_running: int, own_requests: int, pressure: Pressure) -> int:
    """For one gateway. `own_requests` are its synchronous ones, of which the report may not know yet."""
    if pressure.queued or pressure.kv_share >= _FULL_KV_SHARE or pressure.foreign_utilisation >= _SHARED_GPU:
        return 0
    spare = max(1, int(max_running * _USABLE_SHARE)) - max(own_requests, pressure.running)
    if pressure.utilisation >= _SATURATED:  # one stream keeps a GPU "utilised", and its batch still has cheap seats
        spare = int(spare * _SATURATED_SHARE)
    return max(0, -(-spare // max(1, pressure.gateways)))
