"""How often Python looks for reference cycles."""

import gc

# At the default of 700, importing torch or reading one status of a large fleet sets off dozens of collections.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def collect_seldom() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
