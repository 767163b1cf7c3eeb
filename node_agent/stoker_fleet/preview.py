"""What a change would do, in the words that the console and the command line both show."""

import shlex
from dataclasses import dataclass

from stoker_fleet.forecast import Forecast


@dataclass(frozen=True)
class Preview:
    summary: str
    effects: list[str]
    warning: str | None
    command: str
    name_to_type: str | None = None  # the model that would be left with no worker
    forecast: Forecast | None = None


def command(*words: object) -> str:
    """As an operator would type it."""
    return shlex.join(["stoker", *map(str, words)])
