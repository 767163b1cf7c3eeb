"""Real workers with nothing wrong, under loads that change, and through routine changes: nobody is paged."""

import json
import random

import pytest

from support.arrivals import arriving
from support.fleet import eventually, fleet_up
from support.streams import do, start
from support.webhook_receiver import receiver

pytestmark = pytest.mark.full

HISTORY = tuple(random.Random("history").choices(range(250), k=900))


def test_a_healthy_fleet_under_varied_load_opens_no_incident(tiny_model, tmp_path):
    def complete(prompt, max_tokens):
        return list(start(fleet, prompt, max_tokens))

    def fresh(number, length):
        return random.Random(f"{number}-{length}").choices(range(250), k=length)

    def hang_up(number):
        with start(fleet, fresh(number, 60), 2000) as stream:
            next(stream)

    def load(ask, per_s, count, *changes):
        with arriving(ask, per_s) as answers:
            for change in changes:
                do(fleet, *change)
            eventually(lambda: len(answers) >= count)

    flags = ("--prefill", 1, "--decode", 2, "--kv-device", "8MiB", "--kv-disk", "32MiB", "--ttft-ms", 20_000)
    with receiver() as hook, fleet_up(tmp_path, tiny_model, *flags, "--webhook", hook.url) as fleet:
        load(lambda number: complete(HISTORY[: 300 + 10 * (number % 60)], 8), 5, 60)  # a growing conversation
        load(lambda number: complete(fresh(number, 800), 2), 3, 36)  # summaries: the hit rate falls to nothing
        load(lambda number: complete(fresh(number, 20), 100), 2, 24)  # output-heavy
        load(hang_up, 20, 60)
        load(lambda number: complete(fresh(number, 200), 20), 200, 48)  # a burst
        routine = ("drain", "worker-2"), ("restart", "worker-2"), ("uncordon", "worker-2")
        rebalance = "rebalance", "--prefill", 2, "--decode", 1
        load(lambda _: complete(HISTORY[:400], 30), 3, 30, *routine, rebalance)
        fleet.wait_until_nothing_is_held()
        assert json.loads(fleet.run("incidents", "--json").stdout)["incidents"] == []
        do(fleet, "incidents", "test-page")  # so the webhook's silence means something
    assert [each["event"] for each in hook.taken] == ["test"]  # nor did stopping the fleet page
