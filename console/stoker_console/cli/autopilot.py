"""`stoker autopilot`."""

from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    print_json,
)
from stoker_console.cli.lead import ask, read_led_fleet
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.ui.figures.lead import advice_of, advised
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.operation import Advice, AutopilotMode, LeadStatus
from stoker_fleet.previews.direct import advised_command, preview_autopilot
from stoker_fleet.view import FleetView


@with_manner()
def autopilot(
    context: typer.Context,
    mode: Annotated[AutopilotMode | None, typer.Argument(case_sensitive=False, show_default=False)] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Switch the autopilot. With no mode, show the mode and the advice."""
    config = fleet_of(context, fleet)
    view, lead = read_led_fleet(config)
    output = Output(manner.as_json)
    output.label_if_simulated(view)
    if mode is None:
        if manner.as_json:
            advice = [{"change": a.change, "reason": a.reason, "command": _command(a, lead)} for a in advice_of(view)]
            notes = {model.name: model.autopilot_note for model in lead.models if model.autopilot_note}
            print_json({"mode": lead.autopilot, "advice": advice, "notes": notes})
        else:
            output.say(*autopilot_lines(view, lead))
        return

    refuse_if_watching(view.watch_only)
    manner.show(preview_autopilot(lead.autopilot, mode))
    changes = mode is not lead.autopilot
    if changes and manner.goes_ahead():
        ask(config, lambda client: client.set_autopilot(mode))
    if changes or manner.as_json:
        manner.conclude({"from": lead.autopilot, "to": mode}, "Done.")


def autopilot_lines(view: FleetView, lead: LeadStatus) -> list[str]:
    lines = []
    for advice in advice_of(view):
        lines += [f"  advice: {advised(view, advice.change)}: {advice.reason}", f"    $ {_command(advice, lead)}"]
    lines += [f"  {model.name}: {model.autopilot_note}" for model in lead.models if model.autopilot_note]
    content = not lines and lead.autopilot is not AutopilotMode.OFF
    return [f"autopilot: {lead.autopilot}{'; no change is advised' if content else ''}", *lines]


def _command(advice: Advice, lead: LeadStatus) -> str:
    return advised_command(advice.change, len(lead.models) > 1)
