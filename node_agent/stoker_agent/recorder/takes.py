"""Picks out of each view what has not been written yet."""

from collections.abc import Sequence

from stoker_agent.recorder.tape import Take
from stoker_fleet.event import Event
from stoker_fleet.history.entries import event_entry, incident_entries
from stoker_fleet.history.frames import pack_view
from stoker_fleet.history.secrecy import Scrubber
from stoker_fleet.history.traffic_rows import row_of
from stoker_fleet.traffic import HISTORY_S, TrafficSample
from stoker_fleet.view import FleetView

_OLDEST_TRAFFIC_S = 6 * HISTORY_S  # what a lost node last said must not be written over rows that were merged since


class Takes:
    """Until it is told that a take was written, the next one has all of that again."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self.forget()

    def forget(self) -> None:
        """Writing anything twice does no harm."""
        self._last_events: dict[str, Event] = {}
        self._last_samples: dict[str, TrafficSample] = {}
        self._incident_keys: set[str] = set()

    def last_event_id(self, node_id: str) -> int:
        return self._last_events[node_id].id if node_id in self._last_events else 0

    def take(self, view: FleetView, scrubber: Scrubber, earlier: Sequence[tuple[str, Event]] = ()) -> Take:
        """`earlier` has events, with their nodes, that are no longer in the view."""
        entries, traffic = [event_entry(node_id, event) for node_id, event in earlier], []
        for status in (node.status for node in view.nodes if node.status):
            last_event, last_sample = self._last_events.get(status.id), self._last_samples.get(status.id)
            events = status.events
            if last_event in events:
                events = events[events.index(last_event) + 1 :]
            entries += [event_entry(status.id, event) for event in events]
            # A gateway's last second may have grown since, and so may the one before it.
            since = max(last_sample.second - 1 if last_sample else 0, view.at - _OLDEST_TRAFFIC_S)
            if status.traffic and status.traffic[-1] != last_sample:
                traffic += [row_of(status.id, sample) for sample in status.traffic if sample.second >= since]
        alerts = [entry for incident in view.incidents for entry in incident_entries(incident)]
        entries += [entry for entry in alerts if entry.key not in self._incident_keys]
        return Take(view.at, self._interval_s, *pack_view(view), traffic, [scrubber.entry(entry) for entry in entries])

    def written(self, view: FleetView) -> None:
        for status in (node.status for node in view.nodes if node.status):
            if status.events:
                self._last_events[status.id] = status.events[-1]
            if status.traffic:
                self._last_samples[status.id] = status.traffic[-1]
        self._incident_keys = {entry.key for incident in view.incidents for entry in incident_entries(incident)}
