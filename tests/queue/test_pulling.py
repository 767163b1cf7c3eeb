"""Real pullers against the real store, in virtual time, while messages are lost and everything restarts."""

import asyncio
import json
import random

import msgspec
import pytest

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.queue_wire import Ending, LeasedItem, Origin, Outcome
from stoker_gateway.backend import Caller, RequestError
from stoker_gateway.queue.batches import LeadBatches, _items_of
from stoker_gateway.queue.items import run_item
from stoker_gateway.queue.puller import Puller
from stoker_gateway.workers_ai.batches import Target
from support.queue_desk import Desk, success
from support.virtual_time import run_in_virtual_time

ROOM = 6


def over_the_wire(message):
    return msgspec.json.decode(msgspec.json.encode(message), type=type(message))


class Storm:
    def __init__(self, folder, seed):
        self.desk, self.chance, self.loss = Desk(folder), random.Random(seed), 0.15
        self.pullers, self.running = {}, set()
        self.serial = self.billed = 0

    def lose(self):
        if self.chance.random() < self.loss:
            raise StokerError("lost")

    async def ask_lead(self, pull):
        await asyncio.sleep(self.chance.choice([0.01] * 50 + [30]))  # a long one outlasts its leases
        self.lose()
        grant = over_the_wire(self.desk.send(over_the_wire(pull)))
        await asyncio.sleep(0.01)
        self.lose()
        return grant

    def start(self, name):
        own = set()

        async def run(origin, item):
            own.add(item.lease), self.running.add(item.lease)
            try:
                await asyncio.sleep(self.chance.uniform(0.1, 3))
                assert len(own) <= ROOM
            finally:
                own.remove(item.lease), self.running.remove(item.lease)
            return Outcome(item.lease, Ending.RETURNED) if self.chance.random() < self.loss else success(item)

        if name in self.pullers:
            assert self.pullers[name].cancel()
        self.pullers[name] = asyncio.create_task(Puller(name, self.ask_lead, lambda: {"chat": ROOM}, run).run())

    def bill(self):
        if credit := self.desk.use(lambda store: store.billing.next_credit()):
            if credit.serial > self.serial:
                self.serial, self.billed = credit.serial, self.billed + sum(use.requests for use in credit.uses)
            if self.chance.random() > 3 * self.loss:
                self.desk.use(lambda store: store.billing.credited())

    async def pass_a_second(self):
        await asyncio.sleep(1)
        self.desk.wait(1)
        self.bill()
        if self.chance.random() < self.loss:
            self.start(self.chance.choice("ab"))
        if self.chance.random() < self.loss / 3:
            self.desk.restart()


@pytest.mark.parametrize("seed", range(6))
def test_every_item_has_its_own_result_and_is_billed_once(tmp_path, seed):
    storm, tenants = Storm(tmp_path, seed), ("ana", "bo", "cy")

    async def scenario():
        for tenant in tenants:
            storm.desk.add(tenant, 60, tenant)
        storm.start("a"), storm.start("b")
        for second in range(2000):
            storm.loss *= second < 120
            await storm.pass_a_second()
            if not (storm.desk.status.total.batches or storm.desk.status.unbilled_items):
                return

    run_in_virtual_time(scenario())
    for tenant in tenants:
        echoes = [json.loads(each.content)["echo"] for each in storm.desk.look_up(tenant, tenant).responses]
        assert echoes == [f"{tenant}/{number}" for number in range(60)]
    assert storm.billed == 180


def test_grants_that_never_arrive_are_not_held_against_an_item(tmp_path):
    desk, lost = Desk(tmp_path), []

    async def ask_lead(pull):
        desk.now += 600
        grant = desk.send(over_the_wire(pull))
        if grant.items and len(lost) < 30:
            lost.append(grant)
            raise StokerError("the lead's disk was too slow")
        return grant

    async def run(origin, item):
        return success(item)

    async def scenario():
        desk.add("b", 1)
        task = asyncio.create_task(Puller("g", ask_lead, lambda: {"chat": 1}, run).run())
        await asyncio.sleep(60)
        task.cancel()

    run_in_virtual_time(scenario())
    assert len(lost) == 30 and desk.look_up("b").responses[0].succeeded


def test_the_work_of_a_cancelled_batch_stops(tmp_path):
    desk, stopped = Desk(tmp_path), []

    async def ask_lead(pull):
        return desk.send(pull)

    async def endless(origin, item):
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(item.position)

    async def scenario():
        desk.add("b", 5)
        puller = Puller("g", ask_lead, lambda: {"chat": 2}, endless)
        task = asyncio.create_task(puller.run())
        await asyncio.sleep(100)
        assert (puller.held, stopped) == (2, [])
        desk.look_up("b", cancel=True)
        await asyncio.sleep(3)
        assert (puller.held, sorted(stopped), task.done()) == (0, [0, 1], False)

    run_in_virtual_time(scenario())


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (RequestError(429, "busy"), Ending.RETURNED),
        (RequestError(503, "no worker"), Ending.RETURNED),
        (RequestError(400, "too long \ud800"), Ending.FAILED),
        (RequestError(422, "it crashed one", code="request_crashes_workers"), Ending.FAULTED),
        (RequestError(500, "refused"), Ending.FAULTED),
        (KeyError("a bug"), Ending.FAULTED),
    ],
)
async def test_what_an_error_means_for_an_item(error, ending):
    class Failing:
        async def generate(self, request):
            assert request.background and request.tenant == "ana"
            raise error
            yield

    origin, item = Origin("ana", "k", "", "chat", "chat"), LeasedItem(7, "b", 0, b'{"prompt": "Hi"}')
    outcome = await run_item(Failing(), origin, item)
    assert outcome.ending is ending
    assert ending is Ending.RETURNED or msgspec.json.decode(outcome.content).keys() == {"code", "message"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{}", "missing required field `requests`"),
        (b'{"requests": []}', "1 to 100,000 inputs"),
        (b'{"requests": [' + b"1," * 100_000 + b"1]}", "length <= 100000"),
        (b'{"requests": {}}', "Expected `array`"),
        (b'{"requests": [' + b"[" * 100_000 + b"]" * 100_000 + b"]}", "nested too deeply"),
        (b'{"requests": [{}, {"external_reference": 5}]}', r"requests\[1\].external_reference"),
        (b'{"requests": [{"external_reference": "\xff"}]}', r"requests\[0\].external_reference"),
    ],
    ids=range(7),
)
def test_a_bad_batch_is_refused_by_its_cause(body, words):
    with pytest.raises(RequestError, match=words) as refusal:
        _items_of(body)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("lost_answers", "failure"), [(2, UnreachableError), (99, UnreachableError), (99, StokerError)]
)
async def test_a_batch_whose_answer_is_lost_is_stored_once_and_its_id_is_told(
    tmp_path, monkeypatch, lost_answers, failure
):
    monkeypatch.setattr("stoker_gateway.queue.batches._RETRY_PAUSES_S", (0, 0, 0))
    desk, calls = Desk(tmp_path), []

    class Lead:
        async def ask(self, path, batch, answer_type, timeout_s):
            calls.append(batch.id)
            refusal = desk.use(lambda store: store.shelf.add(batch, desk.now))
            if len(calls) <= lost_answers:
                raise failure("cannot reach node-0 at http://10.0.0.1:7000")
            return refusal

    async def submit():
        try:
            return await LeadBatches(Lead()).submit(Target(Caller("ana"), "", "chat", "chat"), b'{"requests": [{}]}')
        except RequestError as error:
            return error.status, error.message

    answer = str(await submit())
    assert calls[0] in answer and "10.0.0.1" not in answer and desk.status.total.batches == 1
    assert answer.startswith("(503") == (lost_answers == 99)
