"""`stoker export`."""


def export() -> None:
    """Write a bundle."""
    raise NotImplementedError
