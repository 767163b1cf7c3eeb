"""Drill 2 again: a new checkpoint writes tool calls that do not parse, and every answer is a 200."""

import asyncio
import re

import pytest
import torch
from tokenizers import Tokenizer

from support.arrivals import arriving
from support.checkpoints import edit_tensors, write_tiny_checkpoint
from support.fleet import fleet_up
from support.keyboard import live_console
from support.streams import do
from support.tool_models import TOOLS, files_of

pytestmark = pytest.mark.full

CALL = '{"name":"weather","arguments":{"city":"Oslo"}}'
BROKEN_CALL = "{name:weather,city:Oslo}"


def write_caller(folder, call):
    """Its next token depends only on the last one, so it answers every prompt with this call."""
    write_tiny_checkpoint(folder)
    for name, text in files_of("hermes").items():
        (folder / name).write_text(text)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([CALL, BROKEN_CALL])
    tokenizer.save(str(folder / "tokenizer.json"))
    answer = [tokenizer.token_to_id(token) for token in ("<tool_call>", call, "</tool_call>", "<|end|>")]

    def recite(tensors):
        tensors = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        embeddings, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        tensors["model.norm.weight"] += 1
        embeddings[:, 0] = 1
        for position, token_id in enumerate(answer):
            head[token_id, position] = 4
            embeddings[token_id] = torch.eye(embeddings.shape[1])[position + 1]
        return tensors

    edit_tensors(folder, recite)
    return folder


async def test_a_canary_with_broken_tool_calls_is_named_and_rolled_back(tmp_path):
    old, new = write_caller(tmp_path / "old", CALL), write_caller(tmp_path / "new", BROKEN_CALL)

    def ask(number):
        messages = [{"role": "user", "content": f"The weather on day {number}?"}]
        answer = fleet.client.chat.completions.create(model="model", messages=messages, tools=TOOLS, temperature=0)
        message = answer.choices[0].message
        return message.tool_calls[0].function.name if message.tool_calls else message.content

    with fleet_up(tmp_path / "fleet", old, "--mixed", 2) as fleet, arriving(ask, 10) as answers:
        do(fleet, "reload", new, "--canary", "10%", "--canary-for", 600, "--no-wait")
        async with live_console(fleet.file) as operator:
            view = operator.source.view
            await operator.sees("Bad canary of model")
            await operator.press("enter", sees="tool call that did not parse")

            await operator.burst(":rollout\n", sees="bad tool calls")
            await operator.until(lambda screen: re.search(r"bad tool calls\D+0%\D+100%", screen))
            await operator.press("A", sees="$ stoker rollback")
            await operator.burst("model\n", sees="Operations")
            await operator.until(lambda _: view().lead.models[0].candidate is None)

            assert {await asyncio.to_thread(ask, number) for number in range(24)} == {"weather"}
            await operator.until(lambda _: not view().open_incidents)
            assert [each.kind for each in view().incidents] == ["bad_canary"]

    unparsed = [text for text in answers if text != "weather"]
    assert unparsed and all(BROKEN_CALL in text for text in unparsed)
