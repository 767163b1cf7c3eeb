"""`python -m stoker_console` is the `stoker` command."""

from stoker_console.cli import main

main()
