"""Which side of a split takes a request, and how it is counted."""

from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stoker_core.protocol import Sampling
from stoker_fleet.split import Split
from stoker_fleet.traffic import VersionTraffic
from stoker_gateway import side_meter
from stoker_gateway.backend import GenerationRequest, RequestError
from stoker_gateway.dispatch.versions import point_of
from stoker_gateway.openai_api.choices import generate_choices
from stoker_gateway.refusals import too_long, unsupported
from stoker_gateway.splitting import SplitBackend, Splits
from support.scripted_backend import ScriptedBackend, delta

REQUEST = GenerationRequest("id", "old", "a prompt", Sampling(), 8)


class Gateway:
    """It is on the node "own", and stands in for the agents and the workers too."""

    def __init__(self, percent):
        self.heard, self.open = {"own": [Split("old", "new", percent)]}, {"old", "new"}
        self.inner, self.splits = ScriptedBackend(), Splits("own", ["old", "new"], self, self)
        self.backend = SplitBackend(self.inner, self.splits)

    @property
    def statuses(self):
        return [SimpleNamespace(id=node, splits=splits) for node, splits in self.heard.items()]

    async def settle(self, name):
        pass

    def choose(self, model, key, tenant):
        return "a version" if model in self.open else None

    async def sides_of(self, choices=1, **changes):
        self.inner.requests.clear()
        with suppress(RequestError):
            async for _ in generate_choices(self.backend, replace(REQUEST, **changes), choices):
                pass
        return {request.model for request in self.inner.requests}


def test_sessions_go_over_once_in_proportion_and_apart_from_a_canarys():
    splits, keys, before = Gateway(0).splits, [f"session-{n}".encode() for n in range(4000)], set()
    for percent in (0, 1, 10, 50, 99.5, 100):
        over = {key for key in keys if splits.choose(Split("old", "new", percent), key, "") == "new"}
        assert before <= over and len(over) == pytest.approx(40 * percent, abs=100 if 0 < percent < 100 else 0)
        if percent == 10:
            assert sum(point_of(key) < 0.1 for key in over) < len(over) / 5
        before = over


async def test_a_session_and_the_choices_of_a_request_stay_together():
    gateway = Gateway(50)
    by_request = [await gateway.sides_of(4, id=f"request-{n}") for n in range(20)]
    assert {"old"} in by_request and {"new"} in by_request and {"old", "new"} not in by_request
    assert len({side for n in range(20) for side in await gateway.sides_of(id=f"r{n}", session="one")}) == 1


async def test_the_choices_of_a_request_take_one_side_of_a_canary():
    gateway = Gateway(0)
    await gateway.sides_of(4)
    assert [request.affinity for request in gateway.inner.requests] == [b"id"] * 4


@pytest.mark.parametrize(
    ("percent", "open_sides", "taker"),
    [(99, {"old"}, "old"), (1, {"new"}, "new"), (100, {"old"}, "new"), (0, {"new"}, "old"), (100, set(), "new")],
)
async def test_a_side_with_no_open_worker_is_stood_in_for_unless_the_other_has_no_share(percent, open_sides, taker):
    gateway = Gateway(percent)
    gateway.open = open_sides
    assert {side for n in range(10) for side in await gateway.sides_of(id=f"r{n}")} == {taker}


async def test_probes_stay_and_only_clients_requests_are_tallied_until_the_next_change():
    gateway = Gateway(100)
    assert await gateway.sides_of(version="v1") == {"old"}
    assert await gateway.sides_of(background=True) == await gateway.sides_of() == {"new"}
    for status in (429, 400, 503, 502):
        gateway.inner.script = [RequestError(status, "no")]
        await gateway.sides_of()
    (side,) = gateway.splits.sides()
    assert (side.model, side.version, side.completed, side.failed, side.output_tokens) == ("old", "new", 1, 2, 4)
    gateway.heard["own"] = [Split("old", "new", 90)]
    assert gateway.splits.sides() == []


def test_the_latest_change_holds_while_its_agent_is_away_and_until_the_own_fleet_file_differs():
    gateway, change = Gateway(10), Split("old", "new", 60, serial=7)
    gateway.heard["far"] = [change]
    assert gateway.splits.of("old") == change
    del gateway.heard["far"]
    assert gateway.splits.of("old") == change
    gateway.heard["own"] = [edited := Split("old", "new", 20, origin="20% to new")]
    assert gateway.splits.of("old") == edited
    gateway.heard["far"] = [Split("old", "", 0, 8, edited.origin)]
    assert gateway.splits.of("old") is None


@pytest.mark.parametrize(
    ("percent", "open_sides", "room"),
    [(0, {"old", "new"}, 90), (10, {"old", "new"}, 92), (100, {"old", "new"}, 18), (10, {"new"}, 18)],
)
def test_the_queues_room_follows_the_shares(percent, open_sides, room):
    gateway = Gateway(percent)
    gateway.open = open_sides
    assert gateway.splits.room("old", {"old": 90, "new": 18}.get) == room


@pytest.mark.parametrize(
    ("error", "failed"),
    [
        (too_long("it is"), 0),
        (RequestError(400, "the server refused", code="refused_by_server"), 0),
        (RequestError(413, "too large"), 0),
        (unsupported("min_tokens", "this side lacks it"), 1),
        (RequestError(422, "it stopped a worker", code="request_crashes_workers"), 1),
    ],
)
def test_a_clients_mistake_is_not_held_against_a_side(error, failed):
    with pytest.raises(RequestError), side_meter.metered(side := VersionTraffic("old", "new", 0)):
        raise error
    assert side.failed == failed


def test_late_counts_give_one_ttft_and_a_gap_for_each_token(monkeypatch):
    times_s = iter([0.0, 1.0, 1.1, 1.2, 1.3, 1.4])
    monkeypatch.setattr(side_meter, "time", SimpleNamespace(monotonic=lambda: next(times_s)))
    with side_meter.metered(side := VersionTraffic("old", "new", 0)) as meter:
        for each in (*[delta("a", 0)] * 4, delta("a", 5, "stop")):
            meter.note(each)
    assert (side.ttft.total, side.inter_token.total, side.output_tokens) == (1, 4, 5)
    assert side.inter_token.percentile_s(90) == pytest.approx(0.1, rel=0.2)
