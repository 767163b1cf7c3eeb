"""`stoker usage`."""

import asyncio
import csv
import sys
import time
from typing import Annotated

import msgspec
import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json
from stoker_console.cli.history import SinceOption, UntilOption, stretch_of
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.panels.usage import running_cost_lines, unpriced_note, usage_table
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.history.times import iso_time, utc_range
from stoker_fleet.usage_report import COUNTS, Grouping, RunningCost, UsageQuery, UsageReport, UsageRow
from stoker_fleet.view import FleetView

_USUAL_RANGE_S = 30 * 86_400
_FIGURES = (*COUNTS, "hit_rate", "affinity_rate", "cost", "saved", "unpriced_tokens")
_FORMULA_STARTS = ("=", "+", "-", "@")


def usage(
    context: typer.Context,
    fleet: FleetOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    by: Annotated[
        str, typer.Option(metavar="GROUPS", help="Any of key, tenant, model, and day or hour, with commas.")
    ] = "key,model",
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    key: Annotated[str | None, typer.Option(metavar="ID", help="Only this key.")] = None,
    name: Annotated[str | None, typer.Option("--name", "--model", metavar="MODEL", help="Only this model.")] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show tokens, cache hits and cost for each key and model; by default, over 30 days."""
    if as_json and as_csv:
        raise typer.BadParameter("give one of them", param_hint="--json, --csv")
    groups, (start, end) = _groups(by), stretch_of(since, until, time.time())
    config = fleet_of(context, fleet)
    query = UsageQuery(
        start if since else max(0.0, end - _USUAL_RANGE_S),
        end if until else None,
        groups,
        tenant and plain(tenant).strip().lower(),
        key and plain(key).strip().lower(),
        name and next((model.name for model in config.models if name in model.aliases), plain(name)),
    )
    view, report = asyncio.run(_read(config, query))
    _warn_of_gaps(view, query, report)
    output = Output(as_json or as_csv)
    output.label_if_simulated(view)
    if as_json:
        print_json(_report_json(report, groups, simulated=config.simulation is not None))
    elif as_csv:
        _print_csv(report, groups)
    else:
        rows = usage_table(report.rows, report.total, groups, UNFOLDED_COLUMNS) if report.rows else [text("No usage.")]
        costs = running_cost_lines(report, UNFOLDED_COLUMNS, by_model=True)
        output.draw([text(utc_range(report.since, report.until)), *rows, *unpriced_note(report.total), [], *costs])


def _groups(typed: str) -> frozenset[Grouping]:
    try:
        groups = frozenset(map(Grouping, typed.lower().replace(",", " ").split()))
    except ValueError:
        raise typer.BadParameter(f"list any of {', '.join(Grouping)}, with commas", param_hint="--by") from None
    if not groups or {Grouping.DAY, Grouping.HOUR} <= groups:
        raise typer.BadParameter("give at least one group, and day or hour but not both", param_hint="--by")
    return groups


async def _read(config: FleetConfig, query: UsageQuery) -> tuple[FleetView, UsageReport]:
    async with connect(config) as client:
        return await asyncio.gather(client.refresh(), client.accounts.usage(query))


def _warn_of_gaps(view: FleetView, query: UsageQuery, report: UsageReport) -> None:
    if query.since < report.since:
        complain(f"warning: usage is kept in that detail only from {iso_time(report.since)}")
    if away := [node.id for node in view.nodes if node.error]:
        complain(f"warning: cannot reach {', '.join(away)}; a gateway there may hold usage that is not counted yet")


def _fields(groups: frozenset[Grouping]) -> list[str]:
    labels = {
        "start": {Grouping.DAY, Grouping.HOUR},
        "tenant": {Grouping.TENANT, Grouping.KEY},
        "key": {Grouping.KEY},
        "key_name": {Grouping.KEY},
        "model": {Grouping.MODEL},
    }
    return [*(label for label, needs in labels.items() if needs & groups), *_FIGURES]


def _record(row: UsageRow, fields: list[str]) -> dict[str, object]:
    return {name: iso_time(row.start or 0) if name == "start" else getattr(row, name) for name in fields}


def _report_json(report: UsageReport, groups: frozenset[Grouping], simulated: bool) -> object:
    def running(cost: RunningCost) -> dict[str, object]:
        return msgspec.structs.asdict(cost) | {
            "cost_per_million_tokens": cost.per_million_tokens,
            "cost_per_million_output_tokens": cost.per_million_output_tokens,
        }

    return {
        "since": iso_time(report.since),
        "until": iso_time(report.until),
        "simulated": simulated,
        "usage": [_record(row, _fields(groups)) for row in report.rows],
        "total": _record(report.total, list(_FIGURES)),
        "fleet": running(report.fleet),
        "models": list(map(running, report.models)),
    }


def _print_csv(report: UsageReport, groups: frozenset[Grouping]) -> None:
    writer, fields = csv.writer(sys.stdout, lineterminator="\n"), _fields(groups)
    writer.writerow(fields)
    writer.writerows(map(_cell, _record(row, fields).values()) for row in report.rows)


def _cell(value: object) -> object:
    """A spreadsheet must take no text for a formula, nor any part of one that it splits at semicolons."""
    if isinstance(value, str):
        parts = plain(value).split(";")
        return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)
    return f"{value:.12f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
