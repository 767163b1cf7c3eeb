"""A GPU falls off the bus. The GPUs are simulated; the agents, the lead and the gateway are real."""

import asyncio

import pytest

from stoker_fleet.gpu import GPU_GUARD
from stoker_fleet.state import State
from support.arrivals import repeating
from support.fleet import simulated_fleet
from support.keyboard import live_console

pytestmark = pytest.mark.full

VICTIM, NODE = "worker-11", "node-1"


def clients(fleet, count=16):
    def ask(number):
        messages = [{"role": "user", "content": f"Note {number}."}]
        answer = fleet.client.chat.completions.create(model="model", messages=messages, max_tokens=200)
        assert answer.usage.completion_tokens == 200

    return repeating(ask, count)


async def test_one_incident_a_replacement_a_ticket_and_a_cordon_that_outlasts_the_reboot(tmp_path):
    with simulated_fleet(tmp_path, 18, "--autopilot", "off") as fleet:
        async with live_console(fleet.file, (120, 50)) as operator:
            view = operator.source.view

            def workers():
                return {worker.id: worker for worker in view().workers}

            await operator.until(lambda _: all(worker.state is State.READY for worker in workers().values()))
            uuid = next(gpu.uuid for gpu in view().nodes[1].status.host.gpus if gpu.workers == [VICTIM])
            with clients(fleet):
                await operator.until(lambda _: workers()[VICTIM].report.running)
                fleet.fault("gpu-error", VICTIM)
                await operator.sees(f"Xid 79 on GPU 3 of {NODE}")
            await operator.until(lambda _: workers()[VICTIM].halted and workers()[VICTIM].state is State.DOWN)
            halted = workers()[VICTIM]
            assert [event.subject for event in view().events if event.actor == GPU_GUARD] == [VICTIM]

            await operator.press("enter", sees="Restarts are already halted")
            for phrase in (uuid, VICTIM, "restart the host", "Capacity left: 4 prefill, 13 decode"):
                await operator.sees(phrase)

            await operator.press("D", sees=f"stoker drain {NODE}")
            await operator.pilot.press("y")
            await operator.until(lambda _: any(w.added_by and w.state is State.READY for w in workers().values()))
            (replacement,) = [worker for worker in workers().values() if worker.added_by]
            assert (replacement.node, replacement.role) == ("node-2", halted.role)

            await operator.press("c", sees="Copied")
            assert all(phrase in operator.app.clipboard for phrase in ("Xid 79", NODE, uuid, "restart the host"))
            assert workers()[VICTIM].incarnation == halted.incarnation
            assert [incident.kind for incident in view().incidents] == ["gpu_fault"]

            fleet.fault("lost-node", NODE)
            await operator.until(lambda _: view().nodes[1].error)
            fleet.fault("clear", NODE)
            await operator.until(lambda _: workers()[VICTIM].state is State.CORDONED and not workers()[VICTIM].halted)
            assert all(worker.cordoned for worker in view().nodes[1].workers)
            await asyncio.to_thread(fleet.wait_until_routed, 11)
            await operator.until(lambda _: not view().open_incidents)

            await operator.burst(f":nodes\n/{NODE}\n", sees=f"►{NODE}")
            await operator.press("C", sees=f"stoker uncordon {NODE}")
            await operator.pilot.press("y")
            await asyncio.to_thread(fleet.wait_until_routed, 19)
