import random
from collections import Counter
from itertools import product

import pytest

from stoker_core.cache_report import KvReport
from stoker_core.cost import CostModel
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.report import WorkerReport
from stoker_fleet.planning.hardware import Hardware
from stoker_fleet.planning.roles import assign
from stoker_fleet.state import Pin, State, WorkerStatus
from support.virtual_fleet import GPU


def worker(name, role, held_blocks=0, pin=None):
    report = WorkerReport(role, kv=KvReport(held_blocks=held_blocks))
    return WorkerStatus(name, "node", "model", role, State.READY, report=report, pin=pin)


def is_allowed(workers, roles, by_autopilot):
    before, after = Counter(w.role for w in workers), Counter(roles)
    for each, role in zip(workers, roles, strict=True):
        guarded = by_autopilot and each.pin is Pin.MOVED
        if (guarded or each.pin is Pin.PINNED) and role is not each.role:
            return False
        if guarded and after[each.role] < before[each.role]:
            return False
    return True


def cost(workers, roles):
    moved = [w for w, role in zip(workers, roles, strict=True) if role is not w.role]
    return len(moved), sum(w.report.kv.held_blocks for w in moved)


def test_it_finds_what_trying_every_assignment_does():
    chance, refused = random.Random(0), 0
    for _ in range(400):
        pins = [None] * 5 + list(Pin)
        size, by_autopilot = chance.randint(1, 5), chance.random() < 0.5
        workers = [
            worker(f"w{n}", chance.choice(list(Role)), chance.randrange(99), chance.choice(pins)) for n in range(size)
        ]
        prefill = chance.randint(0, size)
        decode = chance.randint(0, size - prefill)
        allowed = [
            roles
            for roles in product(Role, repeat=size)
            if (roles.count(Role.PREFILL), roles.count(Role.DECODE)) == (prefill, decode)
            and is_allowed(workers, roles, by_autopilot)
        ]
        if not allowed:
            refused += 1
            with pytest.raises(StokerError, match=r"cannot shrink .* `stoker unpin` frees w\d"):
                assign(workers, {}, prefill, decode, by_autopilot=by_autopilot)
            continue
        chosen = assign(workers, {}, prefill, decode, by_autopilot=by_autopilot)
        roles = tuple(chosen[w.id] for w in workers)
        assert roles in allowed
        assert cost(workers, roles) == min(cost(workers, each) for each in allowed)
    assert 20 < refused < 300


def test_a_split_that_needs_more_workers_is_refused():
    with pytest.raises(StokerError, match="2 prefill \\+ 1 decode needs 3 workers, but 1 is ready"):
        assign([worker("w0", Role.MIXED)], {}, 2, 1, by_autopilot=False)


@pytest.mark.parametrize(("prompt_token_s", "swapped"), [(1e-4, True), (3.3e-4, False)])
def test_hardware_gets_the_role_it_suits_unless_the_difference_is_slight(prompt_token_s, swapped):
    usual = Hardware("usual", CostModel(0.02, 3.5e-4, 0, 4e-4, 0), GPU.capacity)
    quick = Hardware("quick", CostModel(0.02, prompt_token_s, 0, 4e-4, 0), GPU.capacity)
    workers = [worker("usual", Role.PREFILL), worker("quick", Role.DECODE)]
    roles = assign(workers, {"usual": usual, "quick": quick}, 1, 1, by_autopilot=False)
    assert (roles["quick"] is Role.PREFILL) == swapped
