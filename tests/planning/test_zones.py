"""Zones and reservations: in the fleet file, and in a split."""

import random
from collections import Counter

import pytest

from stoker_core.protocol import Role
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet
from stoker_fleet.planning.roles import assign
from stoker_fleet.planning.scaling import choose_to_add, choose_to_retire
from stoker_fleet.planning.splits import Situation
from stoker_fleet.state import Pin, State, WorkerStatus


def worker(number, zone, role=Role.MIXED, **more):
    return WorkerStatus(f"w{number}", "node", "m", role, State.READY, zone=zone, **more)


def pools(workers, roles, zone):
    return Counter(roles[each.id] for each in workers if each.zone == zone)


@pytest.mark.parametrize("seed", range(60))
def test_every_zone_has_both_pools_when_the_split_allows_it_and_asking_again_moves_nobody(seed):
    chance = random.Random(seed)
    zones = "abcd"[: chance.randint(2, 4)]
    places = [zone for zone in zones for _ in range(chance.randint(2, 7))]
    workers = [worker(number, zone, chance.choice(list(Role))) for number, zone in enumerate(places)]
    prefill = chance.randint(len(zones), len(workers) - len(zones))
    split = (prefill, len(workers) - prefill)
    roles = assign(workers, {}, *split, by_autopilot=False)
    assert Counter(roles.values()) == dict(zip((Role.PREFILL, Role.DECODE), split, strict=True))
    assert all(len(pools(workers, roles, zone)) == 2 for zone in zones)
    moved = [worker(number, zone, roles[f"w{number}"]) for number, zone in enumerate(places)]
    assert assign(moved, {}, *split, by_autopilot=False) == roles


def test_zones_get_even_shares_and_pins_hold():
    workers = [worker(n, "a", Role.PREFILL, pin=Pin.PINNED if n < 2 else None) for n in range(4)]
    workers += [worker(n, "b", Role.DECODE) for n in range(4, 8)]
    roles = assign(workers, {}, 4, 4, by_autopilot=False)
    assert pools(workers, roles, "a") == pools(workers, roles, "b") == {Role.PREFILL: 2, Role.DECODE: 2}
    assert roles["w0"] is roles["w1"] is Role.PREFILL


def test_the_shared_workers_are_not_left_with_a_reserved_partner_only():
    workers = [worker(0, "", Role.PREFILL, reserved_for="acme"), worker(1, "", Role.DECODE), worker(2, "", Role.DECODE)]
    assert assign(workers, {}, 1, 2, by_autopilot=False)["w0"] is Role.DECODE


def test_the_autopilot_considers_only_splits_with_a_pair_for_every_zone():
    situation = Situation([worker(number, "abc"[number % 3]) for number in range(7)], "m", [], 0.0)
    assert situation.disaggregated(1, 1, by_autopilot=True) == [(3, 4), (4, 3)]
    assert len(situation.disaggregated(1, 1, by_autopilot=False)) == 6


@pytest.mark.parametrize("seed", range(40))
def test_scaling_down_leaves_each_zone_both_pools_for_as_long_as_there_are_enough(seed):
    chance = random.Random(seed)
    places = [(zone, role) for zone in "abc" for role in (Role.PREFILL, Role.DECODE)]
    places += chance.choices(places, k=chance.randint(1, 8))
    chance.shuffle(places)
    workers = [worker(number, *place) for number, place in enumerate(places)]
    going = choose_to_retire(workers, workers, count := chance.randint(1, len(workers) - 6))
    assert len({each.id for each in going}) == count
    assert len({(each.zone, each.role) for each in workers if each not in going}) == 6


def test_a_zone_that_must_lose_one_pool_loses_the_other_next():
    workers = [worker(n, "abccab"[n], Role.PREFILL if n < 3 else Role.DECODE) for n in range(6)]
    assert len({each.zone for each in choose_to_retire(workers, workers, 2)}) == 1


def test_scaling_up_gives_a_lone_pool_its_partner_and_makes_no_new_lone_pool():
    workers = [worker(0, "a", Role.PREFILL), worker(1, "a", Role.DECODE), worker(2, "b", Role.DECODE)]
    assert choose_to_add(workers, ["c", "a", "b"], 2, None) == [(2, Role.PREFILL), (1, Role.DECODE)]
    assert choose_to_add(workers, ["c", "a", "b"], 1, Role.DECODE) == [(1, Role.DECODE)]
    assert {role for _, role in choose_to_add(workers[:2], ["c", "c"], 2, None)} == {Role.PREFILL, Role.DECODE}


def fleet_file(folder, first, second, worker_line=""):
    path = folder / "fleet.toml"
    path.write_text(f"""version = 1
        [[models]]
        source = "acme/tiny"
        [[nodes]]
        id = "one"
        url = "http://127.0.0.1:7001"
        {first}
        gateway.url = "http://127.0.0.1:8000"
        [[nodes.workers]]
        id = "w"
        {worker_line}
        [[nodes]]
        id = "two"
        url = "http://127.0.0.1:7002"
        {second}""")
    return load_fleet(path)


def test_letter_case_splits_neither_a_zone_nor_a_tenant(tmp_path):
    fleet = fleet_file(tmp_path, 'zone = " Rack-1"', 'zone = "rack-1"', 'reserved_for = "ACME "')
    assert [node.zone for node in fleet.nodes] == ["rack-1"] * 2
    assert fleet.nodes[0].workers[0].reserved_for == "acme"


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (('zone = "a"', ""), "'two' has no `zone`"),
        (('zone = "a b"', 'zone = "a"'), "the zone of node 'one'"),
        (("", "", 'reserved_for = "anonymous"'), "`reserved_for` of worker 'w'"),
        (('zone = "a"', 'zone = "b"', 'pp = 2\nspans = ["two"]'), "spans 'two'"),
    ],
)
def test_bad_places_are_refused(tmp_path, lines, complaint):
    with pytest.raises(FleetFileError, match=complaint):
        fleet_file(tmp_path, *lines)
