"""`stoker prompt`."""

import asyncio
import re
import sys
from contextlib import aclosing, suppress
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, JsonOption, fleet_of, print_json, require_an_agent, unknown_name
from stoker_console.cli.output import Output
from stoker_console.cli.requests import timeline_lines
from stoker_console.formatting import plain
from stoker_console.ui.figures.lead import model_names
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.tracing import RequestsQuery
from stoker_fleet.trial import MAX_PROMPT_CHARS, MAX_TRIAL_TOKENS, Trial


def prompt(
    context: typer.Context,
    text: Annotated[str, typer.Argument(help="What to ask; - reads it from standard input.")],
    name: Annotated[str | None, typer.Option(metavar="MODEL", help="Needed if the fleet serves several.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=MAX_TRIAL_TOKENS, metavar="N", help="Of the answer.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send the fleet a prompt with its own token. The answer streams to stdout, and its timeline to stderr."""
    if text == "-":
        text = sys.stdin.buffer.read(4 * MAX_PROMPT_CHARS + 1).decode(errors="replace") if sys.stdin else ""
    if not text.strip() or len(text) > MAX_PROMPT_CHARS:
        raise typer.BadParameter(f"it is 1 to {MAX_PROMPT_CHARS:,} characters", param_hint="TEXT")
    trial = Trial(name or "", text.encode(errors="replace").decode(), max_tokens, raw)
    asyncio.run(_ask(fleet_of(context, fleet), trial, as_json))


async def _ask(config: FleetConfig, trial: Trial, as_json: bool) -> None:
    aside = Output(as_json=True)
    async with connect(config) as client:
        require_an_agent(view := await client.refresh())
        trial = Trial(_model(trial.model, model_names(view)), trial.prompt, trial.max_tokens, trial.raw)
        aside.label_if_simulated(view)
        request_id, answer, finish_reason = await _stream(client, trial, echo=not as_json)
        record = None
        with suppress(StokerError):  # the answer stands without it
            record = next(iter(await client.requests.find(RequestsQuery(count=1, request_id=request_id))), None)
    if as_json:
        print_json({"id": request_id, "text": answer, "finish_reason": finish_reason, "request": record})
    elif record:
        aside.draw([[], *timeline_lines(record, aside.width)])


def _model(given: str, names: list[str]) -> str:
    if given and given not in names:
        raise unknown_name("model", given, names)
    if not given and len(names) != 1:
        raise StokerError(f"say which model with --name: {', '.join(names)}" if names else "no model is known yet")
    return given or names[0]


async def _stream(client: FleetClient, trial: Trial, echo: bool) -> tuple[str, str, str | None]:
    request_id, answer, finish_reason = "", "", None
    try:
        async with aclosing(client.requests.try_prompt(trial)) as deltas:
            async for delta in deltas:
                request_id, answer, finish_reason = delta.request_id, answer + delta.text, delta.finish_reason
                if echo:
                    print(_harmless(delta.text), end="", flush=True)
    finally:
        if echo and answer:
            print(flush=True)
    return request_id, answer, finish_reason


def _harmless(piece: str) -> str:
    """A character at a time, since an escape sequence may come in several pieces. Line breaks and tabs stay."""
    return re.sub(r"[^\n\t]", lambda found: plain(found[0]), piece)
