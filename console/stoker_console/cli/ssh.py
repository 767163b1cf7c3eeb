"""The `--ssh` option."""

from typing import Annotated

import typer

from stoker_console.cli.common import parsed_by
from stoker_fleet.client.bastion import check_destination

SshOption = Annotated[
    str | None,
    typer.Option(
        "--ssh", metavar="[USER@]HOST", parser=parsed_by(check_destination), help="Reach the agents through it."
    ),
]
