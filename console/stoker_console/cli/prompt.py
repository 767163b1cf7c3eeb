"""`stoker prompt`."""


def prompt() -> None:
    """Try the fleet."""
    raise NotImplementedError
