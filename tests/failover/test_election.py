"""The election in virtual time: slow and lost calls, outages, crashes, freezes and clocks that drift."""

import asyncio
import random
from dataclasses import replace

import pytest

from stoker_agent.lead import election
from stoker_agent.lead.election import LEASE_S, Election, Lease
from stoker_core.errors import StokerError
from support.virtual_time import run_in_virtual_time

NODES = ("a", "b", "c", "d")
PREFERRED = "c"


def now():
    return asyncio.get_running_loop().time()


class Row:
    """The store's side."""

    def __init__(self):
        self.lease, self.ends_s, self.down = Lease(0, "", 0.0), -1000.0, False

    def read(self):
        return replace(self.lease, left_s=self.ends_s - now())

    def take(self, node_id, seen_epoch, epoch):
        if taken := self.lease.epoch == seen_epoch and self.ends_s <= now():
            self.lease, self.ends_s = Lease(epoch, node_id, 0.0), now() + LEASE_S
        return taken

    def renew(self, epoch):
        if renewed := self.lease.epoch == epoch:
            self.ends_s = now() + LEASE_S
        return renewed

    def release(self, epoch, successor, _):
        if self.lease.epoch == epoch:
            self.lease, self.ends_s = replace(self.lease, successor=successor), now()


class Agent:
    """Also its own `LeaseTable`: the way to the row, with what can go wrong on it."""

    def __init__(self, node_id, row, chance):
        self.id, self.row, self.chance = node_id, row, chance
        self.cut_off, self.longest_delay_s, self.working = False, 0.02, False
        self.pace, self.offset_s = chance.uniform(0.95, 1.05), chance.uniform(0, 1e6)
        self.start()

    def start(self):
        self.election = Election(self.id, PREFERRED, self, lambda: self.offset_s + now() * self.pace)
        self.task = asyncio.create_task(self.election.run(self.work))

    async def crash(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def work(self, _):
        self.working = True
        try:
            await asyncio.Event().wait()
        finally:
            self.working = False

    def __getattr__(self, name):
        async def call(*arguments):
            await self.travel()
            answer = getattr(self.row, name)(*arguments)
            await self.travel()
            return answer

        return call

    async def travel(self):
        await asyncio.sleep(self.chance.uniform(0, self.longest_delay_s))
        if self.cut_off or self.row.down:
            raise StokerError("the store does not answer")


class World:
    def __init__(self, seed):
        self.row, self.chance = Row(), random.Random(seed)
        self.agents = {node_id: Agent(node_id, self.row, self.chance) for node_id in NODES}
        self.epochs = [0]

    @property
    def lead(self):
        acting = [agent for agent in self.agents.values() if agent.election.status().acting]
        assert len(acting) <= 1, "two leads"
        for agent in acting:
            assert agent.election.status().epoch == self.row.lease.epoch >= self.epochs[-1]
            self.epochs.append(self.row.lease.epoch)
        return acting[0] if acting else None

    async def wait(self, seconds):
        for _ in range(round(seconds / 0.1)):
            await asyncio.sleep(0.1)
            lead = self.lead
        return lead


def in_a_world(seed, scenario):
    async def run():
        world = World(seed)
        assert (await world.wait(1)).id == PREFERRED
        await scenario(world)

    run_in_virtual_time(run())


async def turmoil(world):
    chance = world.chance
    for _ in range(25):
        agent = (chance.random() < 0.7 and world.lead) or chance.choice(list(world.agents.values()))
        match chance.randrange(6):
            case 0:
                agent.cut_off = True
            case 1:
                agent.longest_delay_s = 8.0  # as a freeze does, between any two steps of a call
            case 2:
                await agent.crash()
                agent.start()
            case 3:
                agent.election.resign("promoted", chance.choice(NODES))
            case 4:
                world.row.down = True
        await world.wait(chance.uniform(0.1, 12))
        world.row.down = False
        for each in world.agents.values():
            if chance.random() < 0.6:
                each.cut_off, each.longest_delay_s = False, 0.02
    for each in world.agents.values():
        each.cut_off, each.longest_delay_s = False, 0.02
    lead = await world.wait(30)
    assert [each for each in world.agents.values() if each.working] == [lead]
    assert len(set(world.epochs)) > 3


@pytest.mark.parametrize("seed", range(12))
def test_there_are_never_two_leads_and_in_the_end_there_is_one(seed):
    in_a_world(seed, turmoil)


def test_a_lead_that_outstays_its_lease_would_be_noticed(monkeypatch):
    monkeypatch.setattr(election, "MARGIN_S", -2.0)
    with pytest.raises(AssertionError, match="two leads"):
        in_a_world(0, turmoil)


@pytest.mark.parametrize("seed", range(5))
def test_a_lost_lead_is_replaced_within_seven_seconds_and_does_not_take_the_lead_back(seed):
    async def scenario(world):
        old = await world.wait(world.chance.uniform(1, 9))
        old.cut_off = True
        new = await world.wait(7)
        assert new not in (None, old) and not old.working and new.election.status().earlier == old.id
        old.cut_off = False
        assert await world.wait(30) is new

    in_a_world(seed, scenario)


@pytest.mark.parametrize(("outage_s", "epoch"), [(3, 1), (6, 2), (60, 2)])
def test_the_lead_stays_where_it_was_when_the_store_restarts(outage_s, epoch):
    async def scenario(world):
        world.row.down = True
        assert bool(await world.wait(outage_s)) == (epoch == 1)
        assert all(each.election.status().store_error for each in world.agents.values())
        world.row.down = False
        assert ((await world.wait(2)).id, world.row.lease.epoch) == (PREFERRED, epoch)

    in_a_world(0, scenario)


def test_a_named_successor_leads_unless_it_is_away_and_its_epoch_is_above_any_that_it_has_seen():
    async def scenario(world):
        world.agents["d"].election.least_epoch = 40
        (await world.wait(5)).election.resign("promoted", "d")
        assert ((await world.wait(1)).id, world.row.lease.epoch) == ("d", 41)
        await world.agents["a"].crash()
        world.lead.election.resign("promoted", "a")
        assert await world.wait(4) is None
        assert await world.wait(2)

    in_a_world(0, scenario)


@pytest.mark.parametrize("seed", range(3))
def test_a_lead_that_starts_anew_is_replaced_at_once_and_stands_again_if_it_does_not(seed):
    async def scenario(world):
        old = await world.wait(5)
        async with old.election.standing_aside():
            assert not old.working and world.row.read().left_s <= 0
            assert await world.wait(1) not in (None, old)
            for other in set(world.agents.values()) - {old}:
                await other.crash()
            assert await world.wait(10) is None
        assert await world.wait(1) is old

    in_a_world(seed, scenario)
