"""What `stoker doctor` asks of an agent."""

from importlib import metadata

from msgspec import Struct

from stoker_fleet.control import READ_PREFIX

ABOUT_PATH = f"{READ_PREFIX}about"
FILLER_PATH = f"{READ_PREFIX}filler"
FILLER_BYTES = 64 * 2**20  # to time a link with

_PACKAGES = ("stoker", "torch", "triton")


class About(Struct, frozen=True):
    node: str
    at: float  # Unix time
    versions: dict[str, str]  # by package, as they were when the agent started


def installed_versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
