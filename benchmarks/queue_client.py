"""Batches, and the agents' figures, as the queue's benchmarks reach them."""

import json
import urllib.request
from typing import Any

from live_fleet import LiveFleet
from stoker_core.auth import bearer
from stoker_fleet.fleet_file.files import load_fleet, read_token

_TIMEOUT_S = 120


def run_model(fleet: LiveFleet, body: object, *, queued: bool = False) -> Any:
    """The envelope's `result`. Raises `OSError`."""
    url = f"{fleet.url}/client/v4/accounts/bench/ai/run/model{'?queueRequest=true' * queued}"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
        return json.load(response)["result"]


class Agents:
    """Starting `stoker` for each look would take a core from the fleet."""

    def __init__(self, fleet: LiveFleet) -> None:
        config = load_fleet(fleet.file)
        self._headers, self._urls = bearer(read_token(config)), [node.url for node in config.nodes]

    def ask_lead(self, path: str, body: object = None) -> Any:
        return self._ask(self._urls[0] + path, body)

    def workers(self) -> list[Any]:
        return [worker for url in self._urls for worker in self._ask(f"{url}/v1/status")["workers"]]

    def _ask(self, url: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(urllib.request.Request(url, data, self._headers), timeout=_TIMEOUT_S) as response:
            return json.load(response)
