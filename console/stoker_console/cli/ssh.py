"""The `--ssh` option."""

from typing import Annotated

import typer

from stoker_fleet.client.bastion import check_destination


def checked_destination(text: str) -> str:
    try:
        return check_destination(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


SshOption = Annotated[
    str | None,
    typer.Option("--ssh", metavar="[USER@]HOST", parser=checked_destination, help="Reach the agents through it."),
]
