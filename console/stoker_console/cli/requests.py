"""`stoker requests`."""


def requests() -> None:
    """List requests."""
    raise NotImplementedError
