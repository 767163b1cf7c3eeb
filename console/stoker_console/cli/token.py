"""`stoker token`."""


def token() -> None:
    """Print a token."""
    raise NotImplementedError
