"""The words that may follow `:`."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker_core.errors import StokerError

_LONGEST_QUOTED_CHARS = 40


@dataclass(frozen=True)
class Command:
    names: tuple[str, ...]  # the usual one first
    meaning: str
    run: Callable[[str], None]  # takes the rest of the line; may raise `StokerError`
    argument: str = ""  # as the help shows it: "WHEN" is needed, "[FILE]" is not
    choices: Callable[[], Sequence[str]] = tuple  # of the argument

    @property
    def usage(self) -> str:
        return f":{self.names[0]} {self.argument}".strip()

    @property
    def needs_argument(self) -> bool:
        return self.argument[:1].isalpha()


def resolve(commands: Sequence[Command], line: str) -> tuple[Command, str]:
    """By a name, or by any start of one that no other command shares."""
    word, _, argument = line.strip().partition(" ")
    found = _matches(commands, word)
    if len(found) > 1:
        raise StokerError(f":{word} could be {' or '.join(f':{name}' for name in found)}")
    if not found:
        close = difflib.get_close_matches(word.casefold(), [name for each in commands for name in each.names], n=1)
        hint = f"did you mean :{close[0]}?" if close else "Tab after : lists them"
        raise StokerError(f"There is no command :{word[:_LONGEST_QUOTED_CHARS]}; {hint}")
    (command,) = found.values()
    if command.needs_argument and not argument.strip():
        raise StokerError(f"Say {command.usage}: {command.meaning}")
    return command, argument.strip()


def completions(commands: Sequence[Command], line: str) -> list[str]:
    """Whole lines."""
    word, has_argument, argument = line.lstrip().partition(" ")
    found = _matches(commands, word)
    if not has_argument:
        return list(found)
    if len(found) != 1:
        return []
    ((name, command),) = found.items()
    return [f"{name} {choice}" for choice in command.choices() if choice.startswith(argument.lstrip())]


def _matches(commands: Sequence[Command], word: str) -> dict[str, Command]:
    """Each by the first of its names that fits. A whole name rules out longer ones."""
    word = word.casefold()
    if whole := next((command for command in commands if word in command.names), None):
        return {word: whole}
    named = ((next((name for name in each.names if name.startswith(word)), None), each) for each in commands)
    return {name: command for name, command in named if name}
