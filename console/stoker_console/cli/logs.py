"""`stoker logs`."""


def logs() -> None:
    """Read logs."""
    raise NotImplementedError
