"""A seeded slice of what `benchmarks/fuzz.py` does at length."""

import random

import pytest

from stoker_fleet.fleet_file.files import load_fleet
from support.fuzz_targets import SECURED_FLEET, TARGETS
from support.mutating import mutate

FOUND = [
    ("fleet-file", SECURED_FLEET.replace(b"ca_file", b"ca_fil")),
    ("messages", b"\x81\xa1x" + b"\x91" * 1100),
    ("messages", b"\x82\xa4type\xa4Move\xaarequest_id\xa1\xff"),
]


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_input_is_taken_whole_or_refused(name):
    target, chance = TARGETS[name], random.Random(0)
    for _ in range(300):
        data = chance.choice(target.seeds)
        for _ in range(chance.randint(1, 3)):
            data = mutate(chance, data, target.seeds, target.codec)
        target.check(data)


@pytest.mark.parametrize(("name", "data"), FOUND, ids=lambda value: value if isinstance(value, str) else "")
def test_so_is_each_input_that_once_was_not(name, data):
    TARGETS[name].check(data)


def test_the_fleet_files_that_are_damaged_were_sound(tmp_path):
    for seed in TARGETS["fleet-file"].seeds:
        (path := tmp_path / "fleet.toml").write_bytes(seed)
        assert load_fleet(path).nodes
