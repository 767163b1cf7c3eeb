"""Drill 5: the KV of one real prefill worker passes through a throttled relay."""

import asyncio
import itertools
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from stoker_fleet.state import State
from stoker_fleet.tracing import RequestsQuery
from support.arrivals import repeating
from support.fleet import fleet_up
from support.keyboard import live_console
from support.oracle import oracle_for

pytestmark = pytest.mark.full

RELAY = str(Path(__file__).parents[1] / "support/faulty_link")
SLOW_BYTES_PER_S = 50_000  # a prompt's KV takes about a second
PROMPT_TOKENS, MAX_TOKENS = 100, 4
SEEDS = itertools.count()  # no two prompts are alike, so that each one's KV has to move


class Answer(NamedTuple):
    id: str
    prefill: str
    prompt: tuple[int, ...]
    text: str


def ask(fleet):
    prompt = tuple(random.Random(next(SEEDS)).choices(range(250), k=PROMPT_TOKENS))
    raw = fleet.client.completions.with_raw_response.create(
        model="model", prompt=prompt, max_tokens=MAX_TOKENS, temperature=0, extra_body={"ignore_eos": True}
    )
    return Answer(raw.headers["x-request-id"], raw.headers["x-stoker-prefill"], prompt, raw.parse().choices[0].text)


def clients(fleet):
    return repeating(lambda _: ask(fleet), 3, 0.2)  # the pause leaves the console some of the cores


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """worker-0 and worker-1 prefill, worker-2 and worker-3 decode, each on a node of its own."""
    folder = tmp_path_factory.mktemp("links")
    env = {"PYTHONPATH": RELAY, "STOKER_TEST_FAULTS": str(folder)}
    with fleet_up(folder, tiny_model, "--prefill", 2, "--decode", 2, env=env) as fleet:
        yield fleet


async def test_a_slow_path_is_traced_to_its_node_and_cordoned(fleet, tiny_model):
    link = fleet.file.with_name(f"link-{fleet.workers()['worker-1']['pid']}")
    link.write_text(str(SLOW_BYTES_PER_S))
    async with live_console(fleet.file, (80, 24)) as operator:
        source = operator.source
        with clients(fleet) as answers:
            await operator.sees("KV transfers of node-1 take")
            await operator.burst(":transfers\n", sees="Pulls from worker-1 take")
            grid = json.loads((await asyncio.to_thread(fleet.run, "transfers", "--json")).stdout)
            assert {path["sender"] for path in grid["paths"] if path["state"] != "usual"} == {"worker-1"}

            await operator.burst(":requests\n", sees="►")
            assert re.search(r"►.* transfer ", operator.screen())
            await operator.press("enter", sees="⏎ node-1")
            assert re.search(r"►.*transfer +worker-1 → worker-[23]", operator.screen())
            assert "to worker-1 because" in operator.screen()
            await operator.press("enter", sees="C cordon")
            await operator.press("C", sees="stoker cordon node-1")

            link.write_text("0")
            stuck = await a_pull_from("worker-1", source)
            await operator.pilot.press("y")
            await operator.until(lambda _: source.view().workers[1].state is State.CORDONED)
            await asyncio.to_thread(fleet.wait_until_routed, 3)
            later = await asyncio.gather(*(asyncio.to_thread(ask, fleet) for _ in range(8)))
            assert {answer.prefill for answer in later} == {"worker-0"}

        await operator.burst(f":requests {stuck.id}\n", sees="recomputes what did not arrive")
        await operator.sees("✓ completed")
        await operator.until(lambda _: not source.view().open_incidents)
        assert [(each.kind, each.subject) for each in source.view().incidents] == [("slow_transfer", "node-1")]

    oracle, recomputed = oracle_for(tiny_model), next(answer for answer in answers if answer.id == stuck.id)
    assert recomputed.text == oracle.text(oracle.greedy(recomputed.prompt, MAX_TOKENS, False))
    link.unlink()
    fleet.wait_until_nothing_is_held()


async def a_pull_from(sender, source):
    """One that began after this call."""
    since = source.view().at
    async with asyncio.timeout(90):
        while True:
            for record in await source.requests.find(RequestsQuery()):
                if record.arrived_at > since and record.spans[-1].sender == sender:
                    return record
            await asyncio.sleep(0.05)
