"""`stoker store`."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from stoker_agent.database.choice import postgres_of
from stoker_agent.database.contents import snapshot, tally
from stoker_agent.database.loading import check_vacant, fingerprint, last_migrated, load_postgres
from stoker_agent.database.members import Member, read_members
from stoker_agent.store import open_store
from stoker_console.cli.backup import NodeOption, files_of, require_state
from stoker_console.cli.common import (
    FleetOption,
    JsonOption,
    fleet_file_of,
    fleet_of,
    print_json,
    say,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.ui.drawing.lines import text as drawn
from stoker_console.ui.drawing.table import table
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig
from stoker_fleet.file_stamp import digest_of_file
from stoker_fleet.fleet_file.files import parse_fleet, read_fleet_text
from stoker_fleet.history.times import iso_time

if TYPE_CHECKING:
    from stoker_agent.database.postgres import PostgresStore

app = typer.Typer(rich_markup_mode=None, help="Move a fleet to PostgreSQL, and read its members and audit.")

_FLAG_WORDS = {
    "not_in_file": "not in this fleet file",
    "other_file": "runs another fleet file",
    "silent": "silent",
}


@app.command()
@with_manner(always_waits=True)
def migrate(
    context: typer.Context,
    node: NodeOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Copy the lead's SQLite files into the fleet file's `store`. Run it on the lead's host, with its agent stopped."""
    config = fleet_of(context, fleet)
    target, files = _postgres(config), files_of(config, node)
    require_state(files)
    with snapshot(files) as rows:
        counts = tally(rows)
    with snapshot(files) as rows:
        is_repeat = fingerprint(rows) == last_migrated(target)
    if is_repeat:
        manner.say(f"{files.directory} is in the store already.")
        manner.conclude({**asdict(counts), "already_migrated": True}, "Nothing was changed.")
        return
    check_vacant(target)
    manner.say(f"Copy {files.directory} into {config.store}", f"  {counts}")
    if manner.goes_ahead():
        with open_store(files.directory):  # so that no agent adds to them meanwhile
            with snapshot(files) as rows:
                source = fingerprint(rows)
            with snapshot(files) as rows:
                load_postgres(target, rows, replace=False, migrated=source)
    manner.conclude({**asdict(counts), "already_migrated": False}, "Copied. The files are left as they were.")


@app.command()
def audit(
    context: typer.Context,
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=100_000, help="The newest this many.")] = 50,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Who led, and who changed keys and the queue."""
    with closing(_postgres(fleet_of(context, fleet)).connect()) as database, database.transaction():
        rows = database.execute("SELECT at, subject, text, actor FROM audit ORDER BY id DESC LIMIT ?", [count])
    lines = [(iso_time(at), subject, text, actor) for at, subject, text, actor in reversed(rows)]
    if as_json:
        print_json([dict(zip(("at", "subject", "text", "actor"), line, strict=True)) for line in lines])
    else:
        said = [
            f"{at}  {subject:<5}  {text}" + (f", by {actor}" if actor else "") for at, subject, text, actor in lines
        ]
        say(said or ["The audit is empty."], as_json)


@app.command()
def members(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """The nodes that have reported to the store, and how they differ from this fleet file."""
    path = fleet_file_of(context, fleet)
    file_text = read_fleet_text(path)
    config, digest = parse_fleet(file_text, path), digest_of_file(file_text)
    with closing(_postgres(config).connect()) as database, database.transaction():
        found = {member.id: member for member in read_members(database)}
    listed = {node.id for node in config.nodes}
    flags = {member.id: _flags(member, listed, digest) for member in found.values()}
    absent = [node.id for node in config.nodes if node.id not in found]
    if as_json:
        shown = [_member_json(member, flags[member.id]) for member in found.values()]
        print_json({"digest": digest, "members": shown, "never_seen": absent})
        return
    output = Output()
    rows = [[drawn(cell) for cell in _member_cells(member, flags[member.id])] for member in found.values()]
    output.draw(table(["NODE", "URL", "ZONE", "JOINED", "LAST SEEN", "FILE", ""], rows, UNFOLDED_COLUMNS))
    output.say(*(f"! {node} is in this fleet file, and has never reported" for node in absent))
    if any("other_file" in each for each in flags.values()):
        output.say(f"! This fleet file is {digest}. If it is the current one, run `stoker apply`")


def _flags(member: Member, listed: set[str], digest: str) -> list[str]:
    holds = {
        "not_in_file": member.id not in listed,
        "other_file": member.digest not in ("", digest),
        "silent": member.is_silent,
    }
    return [flag for flag in holds if holds[flag]]


def _member_json(member: Member, flags: list[str]) -> dict[str, object]:
    place = {"id": member.id, "url": member.url, "zone": member.zone or None}
    times = {"joined_at": iso_time(member.joined_at), "seen_at": iso_time(member.seen_at)}
    return {**place, **times, "digest": member.digest or None, "flags": flags}


def _member_cells(member: Member, flags: list[str]) -> list[str]:
    times = [iso_time(member.joined_at), iso_time(member.seen_at)]
    return [member.id, member.url, member.zone, *times, member.digest, ", ".join(_FLAG_WORDS[flag] for flag in flags)]


def _postgres(config: FleetConfig) -> "PostgresStore":
    if config.store is None:
        raise StokerError(
            'the fleet file names no PostgreSQL; add store = "postgresql://USER@HOST/DATABASE" at its top'
        )
    return postgres_of(config)
