"""Bindings as the footer, the help and the palette name them."""

from textual.binding import Binding
from textual.keys import key_to_character

_NAMES = {
    "escape": "Esc",
    "slash": "/",
    "backslash": "\\",
    "minus": "-",
    "plus": "+",
    "space": "Space",
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
}


def key_name(key: str) -> str:
    if key in _NAMES:
        return _NAMES[key]
    character = key_to_character(key)
    return character if character and character.isprintable() else key.title()


def keys_of(binding: Binding) -> str:
    return binding.key_display or " ".join(map(key_name, binding.key.split(",")))
