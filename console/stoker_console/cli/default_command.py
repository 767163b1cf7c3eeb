"""A group of commands, one of which needs no name."""

from typing import Any, ClassVar

from typer.core import TyperGroup


class DefaultCommandGroup(TyperGroup):
    """Options may come before the subcommand, and any other first word is an argument of `show`."""

    WITH_NO_WORD: ClassVar[str] = "show"

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for command in self.commands.values() for each in command.params if hasattr(each, "is_flag"))
        valued = {name for option in options if not option.is_flag for name in option.opts}
        words = [at for at, arg in enumerate(args) if arg[:1] != "-" and (not at or args[at - 1] not in valued)]
        if words and args[words[0]] in self.commands:
            args = [args[words[0]], *args[: words[0]], *args[words[0] + 1 :]]
        elif args != ["--help"]:
            args = ["show" if words else self.WITH_NO_WORD, *args]
        return super().parse_args(ctx, args)
