"""`stoker history`."""


def history() -> None:
    """Show what happened."""
    raise NotImplementedError
