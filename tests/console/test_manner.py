"""What every command that changes something has in common."""

from functools import partial

import pytest
import typer.main
from typer.testing import CliRunner

from stoker_console.cli import build_app, incidents
from stoker_console.cli.manner import Manner
from stoker_core.errors import StokerError

_WORK_HERE = ("apply", "upgrade", "backup", "restore", "store", "tokens")  # so they cannot be left to go on alone


def leaves(command, path=()):
    yield path, {name for each in command.params for name in each.opts}
    for name, each in getattr(command, "commands", {}).items():
        yield from leaves(each, (*path, name))


def test_every_command_that_asks_takes_the_options_that_the_manual_promises():
    asking = {path: options for path, options in leaves(typer.main.get_command(build_app())) if "--yes" in options}
    assert {("split",), ("cache", "flush"), ("drain",)} <= asking.keys()
    for path, options in asking.items():
        assert {"--dry-run", "--json"} <= options and ("--no-wait" in options) != (path[0] in _WORK_HERE), path


@pytest.mark.parametrize(
    ("manner", "name", "outcome"),
    [
        (Manner(yes=True), None, True),
        (Manner(dry_run=True), "chat", False),
        (Manner(typed_name=" chat "), "chat", True),
        (Manner(), None, "add --yes"),
        (Manner(yes=True), "chat", "--confirm chat"),
        (Manner(yes=True, typed_name="code"), "chat", "--confirm chat"),
    ],
)
def test_with_no_terminal_only_the_right_option_goes_ahead(manner, name, outcome):
    if isinstance(outcome, bool):
        assert manner.goes_ahead(name) is outcome
    else:
        with pytest.raises(StokerError, match=outcome):
            manner.goes_ahead(name)


@pytest.mark.parametrize(
    ("typed", "call"),
    [
        ("--last 5 --fleet ack", ("_read",)),
        ("--json i-1", ("_find", ["i-1"])),
        ("--for 5m -y silence i-2", ("_find", ["i-2"])),
    ],
)
def test_an_options_value_is_never_taken_for_a_subcommand_or_an_id(typed, call, monkeypatch):
    def stop(name, _, *ids):
        raise StokerError(name, *ids)

    for name in ("_read", "_find"):
        monkeypatch.setattr(incidents, name, partial(stop, name))
    monkeypatch.setattr(incidents, "fleet_of", lambda *_: None)
    assert CliRunner().invoke(build_app("incidents"), ["incidents", *typed.split()]).exception.args == call
