"""`stoker transfers`."""


def transfers() -> None:
    """Show hand-offs."""
    raise NotImplementedError
