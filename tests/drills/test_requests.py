"""The prompt box and the cancelling of a live request, on real workers."""

import asyncio
import json
from pathlib import Path

import openai
import pytest

from support.fleet import fleet_up
from support.keyboard import live_console
from support.oracle import oracle_for
from support.streams import MAX_TOKENS, PROMPTS, answer, reference_text, start

pytestmark = pytest.mark.full

FAULTY = str(Path(__file__).parents[1] / "support/faulty_engine")
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """worker-0 prefills and worker-1 decodes."""
    folder = tmp_path_factory.mktemp("requests")
    with fleet_up(folder, tiny_model, env={"PYTHONPATH": FAULTY, "STOKER_TEST_FAULTS": str(folder)}) as fleet:
        yield fleet


async def test_the_prompt_box_gives_the_models_answer_and_its_timeline(fleet, tiny_model):
    oracle = oracle_for(tiny_model)
    prompt = tuple(oracle.chat_ids([{"role": "user", "content": QUESTION}]))
    expected = oracle.text(oracle.greedy(prompt, 128))
    async with live_console(fleet.file) as operator:
        await operator.burst(":try\n", sees="leave the box")
        await operator.burst(f"{QUESTION}\n", sees="✓ completed")
        assert "worker-0 → worker-1" in operator.screen() and f"{len(prompt)} prompt tokens" in operator.screen()
        await operator.until(lambda _: operator.app.screen._attempt.ending)
        assert operator.app.screen._attempt.answer == expected
    printed = json.loads(fleet.run("prompt", QUESTION, "--json").stdout)
    assert (printed["text"], printed["request"]["tenant"]) == (expected, "operator")


async def test_a_live_request_is_cancelled_and_its_client_is_told(fleet, tiny_model):
    stuck = fleet.file.with_name(f"stuck-{fleet.workers()['worker-1']['pid']}")
    async with live_console(fleet.file, (80, 24)) as operator:
        await operator.burst(":requests\n\t", sees="No request is running")
        stuck.touch()  # so that the answer cannot end before the operator has acted
        stream = await asyncio.to_thread(start, fleet, PROMPTS[0], MAX_TOKENS)
        request_id = stream.response.headers["x-request-id"]
        await operator.sees(f"►{request_id[:8]}")
        await operator.burst("X", sees=f"Cancel request {request_id}")
        await operator.press("y", sees="Cancelled 1 request")
        stuck.unlink()
        with pytest.raises(openai.APIError) as told:
            await asyncio.to_thread(list, stream)
        assert told.value.code == "request_cancelled"
        await operator.sees("cancelled")
        await operator.burst(":audit\n", sees=f"request {request_id[:8]}")
    fleet.wait_until_nothing_is_held()
    assert fleet.metric("stoker_requests_total", outcome="cancelled") == 1
    again = fleet.run("requests", "--cancel", request_id, "--yes")
    assert again.returncode == 1 and "has already ended (cancelled)" in again.stderr
    assert answer(fleet, PROMPTS[0]) == reference_text(tiny_model, PROMPTS[0])
