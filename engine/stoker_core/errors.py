"""The one kind of error that is shown to people as it is."""


class StokerError(Exception):
    """A failure whose message names the cause, so that it is printed without a traceback."""
