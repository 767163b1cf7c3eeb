"""The lead's operations on a simulated fleet under traffic, through the client that the console uses."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import openai
import pytest

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.operation import LEAD, Rebalance, Reload, Rollback, Scale, StepState
from stoker_fleet.orders import Order, SetRole
from stoker_fleet.state import Pin, State
from support.fleet import DEADLINE_S, simulated_fleet

FLAGS = ("--autopilot", "off", "--max-wait", 120)


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    with simulated_fleet(tmp_path_factory.mktemp("twelve"), 12, *FLAGS, slowdown=0.1) as fleet:
        yield fleet


class Operator:
    def __init__(self, fleet, client, api):
        self.fleet, self.client, self.api = fleet, client, api

    @property
    def workers(self):
        return {worker.id: worker for worker in self.client.view().workers}

    @property
    def model(self):
        return self.client.view().lead.models[0]

    async def until(self, probe, deadline_s=DEADLINE_S):
        async with asyncio.timeout(deadline_s):
            while not (result := probe()):
                await asyncio.sleep(0.02)
        return result

    def operation(self, number):
        return next((each for each in self.client.view().lead.operations if each.id == number), None)

    async def ended(self, number, deadline_s=DEADLINE_S):
        return await self.until(lambda: (each := self.operation(number)) and each.ended_at and each, deadline_s)

    async def do(self, change, **options):
        return await self.ended((await self.client.submit(change, **options)).id)

    async def fault(self, *arguments):
        await asyncio.to_thread(self.fleet.fault, *arguments)

    async def settled_on(self, version):
        def settled():
            states = {(each.version, each.state, each.replacement, each.leaving) for each in self.workers.values()}
            return states == {(version.id, State.READY, None, 0)}

        assert (self.model.current.id, self.model.candidate) == (version.id, None)
        await self.until(settled)

    async def ask(self, prompt, max_tokens=40):
        answer = await self.api.completions.create(
            model="model", prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body={"ignore_eos": True}
        )
        return answer.choices[0].text

    @asynccontextmanager
    async def traffic(self, versions=2, may_fail=False):
        """One prompt has one answer for each version, so any other is a stream that crossed over."""
        answers, stop = set(), asyncio.Event()

        async def client():
            while not stop.is_set():
                try:
                    answers.add(await self.ask("the river and the road " * 10))
                except openai.APIStatusError:
                    assert may_fail

        clients = [asyncio.create_task(client()) for _ in range(8)]
        try:
            yield
            stop.set()
            await asyncio.gather(*clients)
        finally:
            for each in clients:
                each.cancel()
        assert 1 <= len(answers) <= versions


@asynccontextmanager
async def operating(fleet):
    api = openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0, timeout=2 * DEADLINE_S)
    async with connect(load_fleet(fleet.file)) as client, api:
        await client.refresh()
        async with client.following():
            yield Operator(fleet, client, api)


@pytest.fixture
async def operator(twelve):
    async with operating(twelve) as operator:
        yield operator


async def test_a_canary_that_does_well_goes_through_the_fleet_a_quarter_at_a_time(operator):
    old, most_out = operator.model.current, 0
    change = Reload("model", "good", canary_share=0.5, canary_s=6)  # a busy host must fit an answer into it
    assert "Draining and swapping, 3 at a time: 12 workers" in (await operator.client.preview(change)).effects
    async with operator.traffic():
        number = (await operator.client.submit(change)).id
        with pytest.raises(StokerError, match=f"stoker cancel {number}"):
            await operator.client.submit(Rebalance("model", 6, 6))
        while not ((operation := operator.operation(number)) and operation.ended_at):
            most_out = max(
                most_out, sum(step.state is StepState.RUNNING for step in operation.steps[2:]) if operation else 0
            )
            await asyncio.sleep(0.02)
    assert (operation.state, operation.cause, 0 < most_out <= 3) == ("done", None, True)
    assert [side.answered > 0 for side in operation.canary] == [True, True]
    assert {"loading", "draining"} <= operation.steps[-1].phases_s.keys()
    assert operator.model.previous.id == old.id
    await operator.settled_on(operator.model.current)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (Reload("model", "v-corrupt"), "checksum"),
        (Reload("model", "v-nan"), "NaN"),
        (Reload("model", "v-crash", canary_share=0.3, canary_s=600), "crashed|requests failed|illegal memory access"),
    ],
)
async def test_a_bad_version_is_rolled_back_with_the_cause(operator, change, cause):
    before, text = operator.model, await operator.ask("a note")
    async with operator.traffic(may_fail="crash" in change.source):
        operation = await operator.do(change)
    assert operation.state == "failed" and any(word in operation.cause for word in cause.split("|"))
    assert "not undone" not in operation.cause
    await operator.settled_on(before.current)
    assert (operator.model.previous, await operator.ask("a note")) == (before.previous, text)


@pytest.mark.full
async def test_a_canary_that_gets_no_request_does_not_pass(operator):
    old = operator.model.current
    assert "answered no request" in (await operator.do(Reload("model", "unseen", canary_share=0.1, canary_s=1))).cause
    await operator.settled_on(old)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (Reload("model", "v-huge"), "has room for"),
        (Reload("model", "v-missing"), "v-missing"),
        (Reload("other", "v2"), "no model 'other'"),
        (Rebalance("model", 7, 7), "12"),
        (Scale("model", 17), "4 spare GPUs"),
        (Scale("model", 0), "confirm that by giving its name"),
    ],
)
async def test_what_cannot_be_done_is_refused_before_anything_changes(operator, change, cause):
    history = await operator.client.history(1)
    with pytest.raises(StokerError, match=cause):
        await operator.client.submit(change)
    assert await operator.client.history(1) == history


async def test_a_rollout_that_is_cancelled_halfway_is_undone(operator):
    old = operator.model.current
    async with operator.traffic():
        number = (await operator.client.submit(Reload("model", "regretted"))).id
        await operator.until(lambda: any(each.version != old.id for each in operator.workers.values()))
        await operator.client.cancel(number)
        operation = await operator.ended(number)
    assert (operation.state, "@" in operation.cancelled_by) == ("cancelled", True)
    await operator.settled_on(old)


@pytest.mark.full
async def test_scaling_keeps_the_proportions_and_the_pins_and_outlasts_an_agent(operator):
    def sizes():
        return [sum(each.role is role for each in operator.workers.values()) for role in (Role.PREFILL, Role.DECODE)]

    async with operator.traffic(versions=1):
        assert (await operator.do(Scale("model", 16))).state == "done"
        assert sizes() == [4, 12]
        await operator.client.act(Action(Verb.PIN, "node-1", "worker-15"))
        await operator.until(lambda: operator.workers["worker-15"].pin is Pin.PINNED)
        assert (await operator.do(Scale("model", 8))).state == "done"
        pids = {each.id: each.pid for each in operator.workers.values()}
        assert (sizes(), "worker-15" in pids) == ([2, 6], True)

        await operator.fault("agent-crash", "node-1")
        await operator.until(lambda: operator.client.view().nodes[1].error)
        await operator.until(lambda: not operator.client.view().nodes[1].error)
        await operator.until(lambda: {each.id: each.pid for each in operator.workers.values()} == pids)
        await operator.settled_on(operator.model.current)
        assert (await operator.do(Scale("model", 12))).state == "done"
    assert len({(each.node, each.device) for each in operator.workers.values()}) == 12


@pytest.mark.full
async def test_a_rollout_outlasts_the_agents_of_the_lead_and_of_a_worker_in_mid_swap(operator):
    async with operator.traffic():
        number = (await operator.client.submit(Reload("model", "persistent"))).id
        await operator.until(lambda: any(each.replacement for each in operator.workers.values()))
        await asyncio.gather(operator.fault("agent-crash", "node-1"), operator.fault("agent-crash", "node-0"))
        assert (await operator.ended(number)).state == "done"
    assert operator.model.current.source == "persistent"
    await operator.settled_on(operator.model.current)


@pytest.mark.full
async def test_a_swap_is_called_off_before_it_cuts_a_stream_and_an_old_lead_is_not_obeyed(tmp_path):
    with simulated_fleet(tmp_path, 1, *FLAGS, slowdown=0.1) as fleet:
        async with operating(fleet) as operator:
            old = operator.model.current
            with pytest.raises(StokerError, match="no version to go back to"):
                await operator.client.submit(Rollback("model"))
            with pytest.raises(StokerError, match="needs two ready workers"):
                await operator.client.submit(Reload("model", "v2", canary_share=0.5))
            stream = asyncio.create_task(operator.ask("a long one", max_tokens=30_000))
            await operator.until(lambda: operator.workers["worker-0"].report.running)
            assert "still running after 1 s" in (await operator.do(Reload("model", "v2", drain_s=1))).cause
            await operator.settled_on(old)
            assert not stream.done() and await operator.ask("a short one")
            stream.cancel()

            link, epoch = operator.client.link("node-0"), operator.client.view().nodes[0].status.epoch
            await link.post("/v1/orders", Order(epoch + 1, LEAD))
            with pytest.raises(StokerError, match="follows a later lead"):
                await link.post("/v1/orders", Order(epoch, LEAD, SetRole("worker-0", Role.DECODE)))
            await operator.until(lambda: operator.client.view().lead.error)
            with pytest.raises(StokerError, match="a later lead has taken over"):
                await operator.client.submit(Scale("model", 2))


@pytest.mark.full
async def test_a_dead_gpu_and_an_operators_restarts_do_not_stop_a_rollout(operator):
    victim = next(each for each in operator.workers.values() if each.node == "node-1")
    await operator.fault("gpu-error", victim.id)
    await operator.until(lambda: (each := operator.workers[victim.id]).halted and each.state is State.DOWN)
    change = Reload("model", "despite", canary_share=0.5, canary_s=3)
    assert victim.id in (await operator.client.preview(change)).warning
    async with operator.traffic():
        number = (await operator.client.submit(change)).id
        await operator.until(lambda: (each := operator.operation(number)) and each.canary)
        for worker in [each for each in operator.workers.values() if each.version == operator.model.candidate.id][:2]:
            await operator.client.act(Action(Verb.RESTART, worker.node, worker.id, drain_s=60))
        operation = await operator.ended(number)
    assert (operation.state, [step.subject for step in operation.steps if step.note]) == ("done", [victim.id])
    await operator.fault("clear")
    await operator.until(lambda: not operator.workers[victim.id].halted)
    await operator.client.act(Action(Verb.UNCORDON, victim.node, victim.id))
    assert (await operator.ended(number + 1)).actor == LEAD
    await operator.settled_on(operator.model.current)


async def test_a_scale_down_does_not_count_on_a_silent_node(operator):
    silent = sum(each.node == "node-1" for each in operator.workers.values())
    await operator.fault("lost-node", "node-1")
    await operator.until(lambda: operator.client.view().nodes[1].error)
    async with asyncio.timeout(DEADLINE_S):  # the lead notices by itself
        while (await operator.client.preview(Scale("model", silent))).name_to_type != "model":
            await asyncio.sleep(0.05)
    with pytest.raises(StokerError, match="that can be reached"):
        await operator.client.preview(Scale("model", silent - 1))
    await operator.fault("clear")
    await operator.until(lambda: not operator.client.view().nodes[1].error)
    await operator.settled_on(operator.model.current)


@pytest.mark.full
async def test_requests_are_held_through_a_failed_swap_of_the_only_worker_and_a_new_gateway(tmp_path):
    with simulated_fleet(tmp_path, 1, "--max-wait", 0, slowdown=5) as fleet:
        async with operating(fleet) as operator:
            text = await operator.ask("a note", 2)
            number = (await operator.client.submit(Reload("model", "v-nan"))).id
            await operator.until(lambda: operator.workers["worker-0"].state is State.LOADING)
            os.kill(pid := operator.client.view().gateways[0].pid, signal.SIGKILL)
            await operator.until(lambda: (each := operator.client.view().gateways[0]).pid != pid and each.report)
            assert await operator.ask("a note", 2) == text
            assert "NaN" in (await operator.ended(number)).cause


@pytest.mark.full
async def test_a_slow_canary_is_rolled_back(tmp_path):
    with simulated_fleet(tmp_path, 4, *FLAGS, slowdown=1) as fleet:
        async with operating(fleet) as operator, operator.traffic():
            operation = await operator.do(Reload("model", "v-slow", canary_share=0.5, canary_s=12))
    assert "p90 inter-token latency" in operation.cause


@pytest.mark.full
async def test_a_node_that_was_lost_during_a_rollout_catches_up_when_it_is_back(tmp_path):
    with simulated_fleet(tmp_path, 12, *FLAGS, slowdown=0.1) as fleet:
        async with operating(fleet) as operator, operator.traffic():
            await operator.fault("lost-node", "node-1")
            number = (await operator.client.submit(Reload("model", "v2"))).id
            operation = await operator.ended(number, 2 * DEADLINE_S)
            assert (operation.state, sum(step.state is StepState.SKIPPED for step in operation.steps)) == ("done", 5)
            await operator.fault("clear")
            catching_up = await operator.ended(number + 1)
            assert (catching_up.state, catching_up.actor) == ("done", LEAD)
            await operator.settled_on(operator.model.current)
