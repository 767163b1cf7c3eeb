"""`stoker doctor`."""

import asyncio
import os
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, JsonOption, fleet_of, print_json
from stoker_console.cli.output import Output
from stoker_console.contexts import context_in_use
from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.doctor.network import nodes_here
from stoker_console.doctor.rounds import examine
from stoker_console.doctor.security import firewall_rules
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.lines import Line, fit, hanging, space, text, width_of
from stoker_fleet.config import FleetConfig
from stoker_fleet.fleet_file.files import FLEET_VARIABLE, FleetFileError, find_fleet_file

_STYLES = {
    Verdict.OK: palette.GOOD,
    Verdict.WARNING: palette.WARNING,
    Verdict.FAILED: palette.BAD + palette.STRONG,
    Verdict.SKIPPED: palette.MUTED,
}


def doctor(
    context: typer.Context,
    fleet: FleetOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Do not time the disks and the links.")] = False,
    as_json: JsonOption = False,
    firewall: Annotated[bool, typer.Option("--firewall", help="Only print nftables rules for this host.")] = False,
) -> None:
    """Check this host's set-up, and how it agrees with the fleet's. Exits 1 if a check fails."""
    if firewall:
        guarded = fleet_of(context, fleet)
        rules = firewall_rules(guarded, nodes_here(guarded))
        print_json({"nftables": rules}) if as_json else print(rules)
        return
    named = fleet or context.obj.fleet or os.environ.get(FLEET_VARIABLE) or context_in_use()
    config = fleet_of(context, fleet) if named or _has_default_fleet() else None
    findings = asyncio.run(_report(config, not quick, None if as_json else Output()))
    failed = any(finding.verdict is Verdict.FAILED for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": findings})
    raise typer.Exit(int(failed))


def _has_default_fleet() -> bool:
    try:
        find_fleet_file(None)
    except FleetFileError:
        return False
    return True


async def _report(config: FleetConfig | None, timed: bool, output: Output | None) -> list[Finding]:
    findings = []
    async for finding in examine(config, timed):
        findings.append(finding)
        if output:
            output.draw(_lines(finding, output.width))
    return findings


def _lines(finding: Finding, width: int) -> list[Line]:
    lead = fit(text(finding.verdict, _STYLES[finding.verdict]), 9) + fit(text(finding.check, palette.STRONG), 10)
    fix = hanging(space(width_of(lead)) + text("Fix: ", palette.BRAND), finding.fix, width) if finding.fix else []
    return hanging(lead, finding.detail, width) + fix
