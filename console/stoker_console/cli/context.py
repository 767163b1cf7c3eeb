"""`stoker context`."""

import typer

app = typer.Typer()
