"""`stoker models`: list, pull, cancel, verify and remove."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from stoker_console.cli.common import (
    FleetOption,
    Globals,
    JsonOption,
    complain,
    fleet_of,
    parsed,
    print_json,
)
from stoker_console.cli.manner import Manner, detaching, with_manner
from stoker_console.cli.model_stores import Outcome, Store, ask_each, read_stores, wait_for
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.formatting import doing, duration, size
from stoker_console.inputs import parse_source
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.drawing.table import table
from stoker_core.errors import StokerError
from stoker_core.words import named
from stoker_fleet.client.agents import operator_name
from stoker_fleet.inventory import (
    BY_HAND_PREFIX,
    CancelRequest,
    Holding,
    Inventory,
    PullRequest,
    RemoveRequest,
    Verification,
    VerifyRequest,
)
from stoker_fleet.stored import Pull, SourceFacts

_SHORTEST_PREFIX = 4
_MOST_SENDERS = 4

NodeOption = Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help="Only this node. Repeatable.")]
_VERSION_HELP = "A version's id, or the start of it."

app = typer.Typer(rich_markup_mode=None)


@dataclass(frozen=True)
class _Scope(Globals):
    """Options given before the subcommand's name."""

    nodes: list[str]
    as_json: bool


class _Command:
    """What the subcommands share: the stores, and an outcome for each, which decide the exit status."""

    def __init__(self, context: typer.Context, fleet: Path | None, nodes: list[str] | None, as_json: bool) -> None:
        self.as_json = as_json or context.obj.as_json
        self.output = Output(self.as_json)
        self.config = fleet_of(context, fleet)
        self.stores, silent = read_stores(self.config, [*context.obj.nodes, *(nodes or ())])
        self.outcomes = {node: Outcome(reason, failed=True) for node, reason in silent.items()}

    def holders_of(self, typed: str) -> tuple[str, list[tuple[Store, Holding]]]:
        held = [(store, holding) for store in self.stores for holding in store.inventory.versions]
        found = [(store, holding) for store, holding in held if holding.version.id.startswith(typed)]
        version_ids = sorted({holding.version.id for _, holding in found})
        if len(typed) < _SHORTEST_PREFIX or not found:
            raise StokerError(f"no store that answers has a version {typed!r}; `stoker models` lists them")
        if len(version_ids) > 1:
            raise StokerError(f"{typed!r} could be {' or '.join(version_ids)}")
        return version_ids[0], found

    def note(self, answers: Mapping[str, object], success: str) -> list[str]:
        """The nodes that agreed."""
        for node, answer in answers.items():
            failed = isinstance(answer, StokerError)
            self.outcomes[node] = Outcome(str(answer) if failed else success, failed=failed)
        return [node for node in answers if not self.outcomes[node].failed]

    def wait(self, nodes: Iterable[str], outcome_of: Callable[[str, Inventory], Outcome]) -> None:
        with detaching("The nodes go on: `stoker models` shows them, and `stoker models cancel` stops a pull"):
            self.outcomes |= wait_for(self.config, nodes, outcome_of, self.output)

    def finish(self, dry_run: bool, **facts: object) -> None:
        if self.as_json:
            nodes = [
                {"node": node, "ok": not outcome.failed, "message": outcome.text, **(outcome.details or {})}
                for node, outcome in self.outcomes.items()
            ]
            print_json({**facts, "dry_run": dry_run, "nodes": nodes})
        else:
            self.output.say(*(f"{node}: {each.text}" for node, each in self.outcomes.items() if not each.failed))
            self.output.say(*(["Nothing was changed."] if dry_run else []))
        failures = [f"{node}: {outcome.text}" for node, outcome in self.outcomes.items() if outcome.failed]
        for failure in failures:
            complain(failure)
        if failures:
            raise typer.Exit(1)


@app.callback(invoke_without_command=True)
def models(
    context: typer.Context, fleet: FleetOption = None, node: NodeOption = None, as_json: JsonOption = False
) -> None:
    """List, pull, verify and remove the model versions that the nodes store."""
    context.obj = _Scope(fleet or context.obj.fleet, node or [], as_json)
    if context.invoked_subcommand is None:
        list_versions(context)


@app.command("list")
def list_versions(
    context: typer.Context, fleet: FleetOption = None, node: NodeOption = None, as_json: JsonOption = False
) -> None:
    """Show each store's versions, its running pulls and its free space."""
    command = _Command(context, fleet, node, as_json)
    silent = {node: outcome.text for node, outcome in command.outcomes.items()}
    if command.as_json:
        print_json({"stores": [_store_json(store) for store in command.stores], "unreachable": silent})
        return
    for store in command.stores:
        _print_store(store, command.output)
    command.output.say(*(f"! {reason}" for reason in silent.values()))


@app.command()
@with_manner()
def pull(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="owner/name, owner/name@revision, or a folder on the nodes.")],
    fleet: FleetOption = None,
    node: NodeOption = None,
    *,
    manner: Manner,
) -> None:
    """Fetch a model into the stores, where it stays until it is removed. What is served does not change."""
    source = parsed(parse_source, source, "SOURCE")
    command = _Command(context, fleet, node, manner.as_json)
    first = command.stores[0].node
    facts = ask_each(command.config, "describe", {first: PullRequest(source, operator_name())}, SourceFacts)[first]
    if isinstance(facts, StokerError):
        raise StokerError(f"{first}: {facts}")
    command.output.say(f"Pull {facts.source}: {facts.family}, {size(facts.weight_bytes)} of weights")
    command.output.say(*(f"  to {store.name}: {size(store.inventory.free_bytes)} free" for store in command.stores))
    if manner.goes_ahead():
        requests = {store.node: PullRequest(facts.source, operator_name()) for store in command.stores}
        answers = ask_each(command.config, "pull", requests, Pull)
        keys = {node: answer.key for node, answer in answers.items() if isinstance(answer, Pull)}
        started = command.note(answers, "started")
        if not manner.no_wait:
            command.wait(started, lambda node, inventory: _pull_outcome(keys[node], inventory))
    command.finish(manner.dry_run, action="pull", source=facts.source, weight_bytes=facts.weight_bytes)


@app.command()
@with_manner()
def cancel(
    context: typer.Context,
    fleet: FleetOption = None,
    node: NodeOption = None,
    *,
    manner: Manner,
) -> None:
    """Stop the pulls that `stoker models pull` began. What they have fetched is kept for the next."""
    command = _Command(context, fleet, node, manner.as_json)
    running = [each for store in command.stores for each in _running_pulls(store)]
    pulls = [(node_id, each) for node_id, each in running if each.key.startswith(BY_HAND_PREFIX)]
    if not pulls:
        raise StokerError("no pull that `stoker models pull` began is running")
    command.output.say(*(f"Stop the pull of {each.source} on {node_id}" for node_id, each in pulls))
    if manner.goes_ahead():
        for node_id, each in pulls:
            request = CancelRequest(each.key, operator_name())
            command.note(ask_each(command.config, "cancel", {node_id: request}, object), "cancelled")
    command.finish(manner.dry_run, action="cancel", sources=sorted({each.source for _, each in pulls}))


@app.command()
@with_manner()
def verify(
    context: typer.Context,
    version: Annotated[str | None, typer.Argument(help=f"{_VERSION_HELP} By default, all.")] = None,
    fleet: FleetOption = None,
    node: NodeOption = None,
    *,
    manner: Manner,
) -> None:
    """Compare stored files with their checksums. A damaged version is not used until a pull repairs it."""
    command = _Command(context, fleet, node, manner.as_json)
    version_id, stores = None, command.stores
    if version is not None:
        version_id, holders = command.holders_of(version)
        stores = [store for store, _ in holders]
    command.output.say(*(f"Verify {version_id or 'every version'} on {store.name}" for store in stores))
    if not manner.dry_run:
        requests = {store.node: VerifyRequest(version_id, operator_name()) for store in stores}
        answers = ask_each(command.config, "verify", requests, Verification)
        keys = {node: answer.key for node, answer in answers.items() if isinstance(answer, Verification)}
        started = command.note(answers, "started")
        if not manner.no_wait:
            command.wait(started, lambda node, inventory: _verification_outcome(keys[node], inventory))
    command.finish(manner.dry_run, action="verify", version=version_id)


@app.command()
@with_manner()
def remove(
    context: typer.Context,
    version: Annotated[str, typer.Argument(help=_VERSION_HELP)],
    fleet: FleetOption = None,
    node: NodeOption = None,
    *,
    manner: Manner,
) -> None:
    """Delete a version that no node needs."""
    command = _Command(context, fleet, node, manner.as_json)
    version_id, holders = command.holders_of(version)
    fleet_nodes = [each.id for each in command.config.nodes]
    if needing := [each for _, holding in holders for each in holding.needed_by if each in fleet_nodes]:
        raise StokerError(f"version {version_id} is needed by {', '.join(needing)}, to serve or for a rollback")
    for store, holding in holders:
        command.output.say(
            f"Remove {version_id} ({holding.version.source}, {size(holding.size_bytes)}) from {store.name}"
        )
    if manner.goes_ahead():
        requests = {store.node: RemoveRequest(version_id, operator_name(), fleet_nodes) for store, _ in holders}
        command.note(ask_each(command.config, "remove", requests, object), f"removed {version_id}")
    command.finish(manner.dry_run, action="remove", version=version_id)


def _pull_outcome(key: str, inventory: Inventory) -> Outcome:
    found = next((each for each in inventory.pulls if each.key == key), None)
    if found is None or found.error:
        return Outcome(found.error if found and found.error else "the pull was cancelled", failed=True)
    if found.version:
        return Outcome(f"stored version {found.version.id}{_senders(found)}", details={"version": found.version.id})
    return Outcome(doing(found.progress) + _senders(found), found.progress)


def _senders(pull: Pull) -> str:
    return f", sent by {named(pull.senders, _MOST_SENDERS)}" if pull.senders else ""


def _verification_outcome(key: str, inventory: Inventory) -> Outcome:
    found = inventory.verification
    if found is None or found.key != key:
        return Outcome("its agent has restarted, or has begun another verification", failed=True)
    if found.error:
        return Outcome(found.error, failed=True)
    if found.damaged_files is None:
        return Outcome(doing(found.progress), found.progress)
    verdicts = [
        f"{version_id} is damaged in {', '.join(files)}; pull it again" if files else f"{version_id} is whole"
        for version_id, files in found.damaged_files.items()
    ]
    failed = any(found.damaged_files.values())
    return Outcome("; ".join(verdicts) or "its store is empty", None, failed, {"damaged_files": found.damaged_files})


def _running_pulls(store: Store) -> list[tuple[str, Pull]]:
    pulls = [(node, each) for node, inventory in store.inventories.items() for each in inventory.pulls]
    return [(node, each) for node, each in pulls if not (each.version or each.error)]


def _store_json(store: Store) -> dict[str, object]:
    fields = msgspec.structs.asdict
    return {
        "nodes": list(store.inventories),
        "path": store.inventory.path,
        "free_bytes": store.inventory.free_bytes,
        "versions": [
            fields(each.version) | {name: value for name, value in fields(each).items() if name != "version"}
            for each in store.inventory.versions
        ],
        "pulls": [{"node": node, **fields(each)} for node, own in store.inventories.items() for each in own.pulls],
    }


def _print_store(store: Store, output: Output) -> None:
    inventory = store.inventory
    output.say(f"{store.name}: {inventory.path}, {size(inventory.free_bytes)} free")
    rows = [
        [
            each.version.id,
            size(each.size_bytes),
            duration(time.time() - each.stored_at),
            _state(each),
            each.version.source,
        ]
        for each in inventory.versions
    ]
    headings = ["VERSION", "SIZE", "AGE", "STATE", "SOURCE"]
    lines = table(headings, [[text(cell) for cell in row] for row in rows], UNFOLDED_COLUMNS, right=(1, 2))
    output.draw(lines if rows else [text("no versions")])
    for node, own in store.inventories.items():
        for each in own.pulls:
            if not each.version:
                state = f"failed: {each.error}" if each.error else f"is {doing(each.progress)}{_senders(each)}"
                output.say(f"{node}: the pull of {each.source} {state}")
        if own.verification and (outcome := _verification_outcome(own.verification.key, own)).progress:
            output.say(f"{node}: {outcome.text}")


def _state(holding: Holding) -> str:
    if holding.damaged_files:
        return f"damaged: {', '.join(holding.damaged_files)}"
    if holding.needed_by:
        return f"needed by {', '.join(holding.needed_by)}"
    return "pulled by hand" if holding.by_hand else "spare"
