"""`stoker doctor`."""


def doctor() -> None:
    """Check this host."""
    raise NotImplementedError
