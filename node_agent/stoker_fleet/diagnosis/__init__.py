"""Turns views of a fleet into incidents. Pure: the only clock is each view's own time."""
