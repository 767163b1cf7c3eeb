"""`stoker incidents`."""

import typer

app = typer.Typer()
