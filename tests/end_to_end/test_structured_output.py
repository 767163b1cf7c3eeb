"""An answer keeps to its schema from worker to worker, whatever their layouts."""

import os
import signal

import pytest

from support.fleet import eventually
from support.own_fleet import own_fleet
from support.schemas import assert_valid
from support.streams import UNHURRIED

pytestmark = pytest.mark.full

# Each item is different, so a worker that lost its place in the grammar could not finish it.
ITEMS = [{"type": "string", "pattern": f"^{index}-[a-z]{{8}}$"} for index in range(30)]
SCHEMA = {"type": "array", "prefixItems": ITEMS, "minItems": len(ITEMS), "items": False}


def answer_despite(fleet, disturb):
    stream = fleet.client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": "List them."}],
        response_format={"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}},
        max_tokens=2000,
        seed=1,
        stream=True,
    )
    with stream:
        assert [stream.response.headers[f"x-stoker-{role}"] for role in ("prefill", "decode")] == ["w00", "w01"]
        text = ""
        while len(text) < 20:
            text += next(stream).choices[0].delta.content or ""
        disturb()
        rest = [chunk.choices[0] for chunk in stream]
    assert rest[-1].finish_reason == "stop"
    return text + "".join(choice.delta.content or "" for choice in rest)


def test_a_schema_holds_across_a_hand_off_a_crash_and_a_drain(tiny_model, tmp_path):
    def act(verb, worker):
        fleet.ask_agent("node-0", "/v1/actions", {"verb": verb, "node": "node-0", "worker": worker})

    def drain():
        act("uncordon", "w02")
        act("drain", "w01")

    def generated(worker):
        return fleet.workers()[worker]["generated_tokens"]

    workers = [{"pp": 2, "role": "prefill"}, {"tp": 2, "role": "decode"}, {"overlap": True, "role": "decode"}]
    with own_fleet(tmp_path, [tiny_model], [workers], UNHURRIED) as fleet:
        fleet.wait_until_routed(3)
        act("cordon", "w02")
        fleet.wait_until_routed(2)
        assert_valid(answer_despite(fleet, drain), SCHEMA)
        eventually(lambda: generated("w02"), "the overlapped worker to have ended the answer")

        act("cordon", "w02")
        fleet.wait_until_routed(1)
        act("uncordon", "w01")
        fleet.wait_until_routed(2)
        pid = fleet.workers()["w01"]["pid"]
        assert_valid(answer_despite(fleet, lambda: os.kill(pid, signal.SIGKILL)), SCHEMA)
        eventually(lambda: generated("w00") > 10, "the pipeline to have taken the answer over")
