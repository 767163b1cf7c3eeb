"""How full the store is, which only its master's metrics say."""

import http.client
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from stoker_engine.cluster.calls import Usage

METRICS_PORT_VARIABLE = "STOKER_CLUSTER_METRICS_PORT"  # for a master that no agent runs
_TIMEOUT_S = 0.5
_MAX_BYTES = 4 * 2**20
_UNLIMITED_BYTES = 2**62  # how Mooncake gives the size of a shared file system
_USED = ("master_allocated_bytes", "master_allocated_file_size_bytes")
_CAPACITY = ("master_total_capacity_bytes", "master_total_file_capacity_bytes")
_EVICTED = "master_evicted_key_count"


def fetch_usage(host: str, port: int) -> Usage | None:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/metrics")
            return parse_usage(connection.getresponse().read(_MAX_BYTES).decode(errors="replace"))
    except (OSError, OverflowError, http.client.HTTPException):
        return None


def parse_usage(metrics: str) -> Usage | None:
    """None unless these are a Mooncake master's."""
    wanted = "\n".join(line for line in metrics.split("\n") if line.partition(" ")[0] in (*_USED, *_CAPACITY, _EVICTED))
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        return None
    values = {sample.name: int(sample.value) for sample in samples if 0 <= sample.value < _UNLIMITED_BYTES}
    if _CAPACITY[0] not in values:
        return None
    used_bytes, capacity_bytes = (sum(values.get(name, 0) for name in names) for names in (_USED, _CAPACITY))
    return Usage(used_bytes, max(used_bytes, capacity_bytes), values.get(_EVICTED, 0))
