"""`stoker speculation`."""

import asyncio
import time
from typing import Annotated, Any

import msgspec
import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    parsed,
    print_json,
    read_view,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.inputs import parse_draft_length
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.panels.speculation import NONE_DRAFTS, summary_lines, worker_table
from stoker_core.errors import StokerError
from stoker_core.speculation.settings import MAX_DRAFT_TOKENS, DraftLength, SpeculationReport
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.speculation import drafting_of, no_proposer, preview_draft_change, speculating
from stoker_fleet.view import FleetView

_RESULT_WAIT_S = 15.0
_POLL_S = 0.2


@with_manner()
def speculation(
    context: typer.Context,
    length: Annotated[
        str | None, typer.Argument(metavar="[K|auto|off]", help=f"How far to draft: 0 to {MAX_DRAFT_TOKENS} tokens.")
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="MODEL", help="Which model, when several speculate.")] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Show acceptance, tokens per step and net gain, or set the draft length live."""
    tokens = None if length is None else parsed(parse_draft_length, length)
    config = fleet_of(context, fleet)
    if name is not None and name not in (names := [model.name for model in config.models]):
        raise unknown_name("model", name, names)
    view = read_view(config)
    if tokens is None:
        _show(view, name, manner.as_json)
        return
    model = _chosen_model(config, name)
    preview = preview_draft_change(view, model, tokens)
    if manner.agrees_to(preview):
        asyncio.run(_set_length(config, model, tokens, wait=not manner.no_wait))
    manner.conclude({"model": model, "tokens": tokens, "preview": preview})


def speculation_json(report: SpeculationReport | None) -> dict[str, Any]:
    return msgspec.structs.asdict(report) if report else {"drafted_tokens": 0, "accepted_tokens": 0}


def _show(view: FleetView, name: str | None, as_json: bool) -> None:
    workers, output = speculating(view, name), Output()
    models = [drafting_of(view, model) for model in dict.fromkeys(worker.model for worker, _ in workers)]
    if as_json:
        listed = [{"id": worker.id, "model": worker.model, **speculation_json(report)} for worker, report in workers]
        print_json({"models": models, "workers": listed})
        return
    output.label_if_simulated(view)
    for each in models:
        shares = " ".join(f"{share:.0%}" for share in each.acceptance_by_position) or "nothing drafted yet"
        first, second = summary_lines(each, UNFOLDED_COLUMNS)
        output.draw([text(f"{each.model}: ") + first, text("  ") + second, text(f"  accepted by position: {shares}")])
    none = f"No worker of {name} speculates." if speculating(view) else NONE_DRAFTS
    output.draw([[], *worker_table(workers, UNFOLDED_COLUMNS)] if workers else [text(none)])
    output.say(*(f"! {node.id} at {node.url}: {node.error}" for node in view.nodes if node.error))


def _chosen_model(config: FleetConfig, name: str | None) -> str:
    names = [model.name for model in config.models if model.speculate and name in (None, model.name)]
    if not names:
        raise no_proposer(name or config.models[0].name)
    if len(names) > 1:
        raise typer.BadParameter(f"give one of {', '.join(names)}", param_hint="--name")
    return names[0]


async def _set_length(config: FleetConfig, model: str, tokens: DraftLength, wait: bool) -> None:
    async with connect(config) as client:
        await client.set_draft_length(model, tokens)
        deadline_s = time.monotonic() + _RESULT_WAIT_S
        while wait:
            workers = speculating(await client.refresh(), model)
            if not (behind := [worker.id for worker, report in workers if report.order != tokens]):
                return
            if time.monotonic() > deadline_s:
                raise StokerError(f"the new length is recorded, and has not reached {', '.join(behind)} yet")
            await asyncio.sleep(_POLL_S)
