import random

import numpy as np
import pytest
from msgspec.structs import replace

from stoker_core.protocol import Role
from stoker_fleet.control import changes, with_changes
from stoker_fleet.event import Event
from stoker_fleet.histogram import Histogram
from stoker_fleet.state import HostStatus, NodeStatus, State, WorkerStatus
from stoker_fleet.traffic import HISTORY_S, TrafficSample


@pytest.mark.parametrize("percent", [1, 50, 90, 99])
def test_merged_percentiles_are_those_of_all_the_samples(percent):
    chance = random.Random(0)
    parts = [[chance.lognormvariate(mean, 1) for _ in range(count)] for mean, count in ((-4, 900), (0, 100))]
    histograms = [Histogram(), Histogram()]
    for histogram, part in zip(histograms, parts, strict=True):
        for seconds in part:
            histogram.add(seconds)
    expected = np.percentile(parts[0] + parts[1], percent, method="inverted_cdf")
    assert Histogram.merged(histograms).percentile_s(percent) == pytest.approx(expected, rel=0.045)
    assert Histogram().percentile_s(percent) is None


def test_a_snapshot_and_its_deltas_add_up_to_the_latest_state():
    workers = [WorkerStatus(f"worker-{index}", "node", "model", Role.MIXED, State.READY) for index in range(3)]
    samples = [TrafficSample(1000, completed=1), TrafficSample(1290, completed=2), TrafficSample(1299, completed=3)]
    events = [Event(index, 1000, "node", "happened") for index in (1, 2)]
    before = NodeStatus("node", 1, 1299, HostStatus("host", 2, 1.0, 1, 2), None, workers, samples, events[:1])
    after = replace(
        before,
        at=1001 + HISTORY_S,
        workers=[workers[0], replace(workers[1], state=State.DOWN), workers[2]],
        traffic=[samples[1], TrafficSample(1299, completed=4), TrafficSample(1300, failed=1)],
        events=events,
    )
    delta = changes(before, after)
    assert (len(delta.workers), len(delta.traffic), len(delta.events)) == (1, 2, 1)
    assert with_changes(before, delta) == after
