"""What an agent tells its gateway without restarting it. It is a file, so that it outlasts either of them."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker_fleet.control import GatewaySpec
from stoker_fleet.saved import read_saved, save

_FILE_NAME = "gateway-notice.json"
_VERSION = 1


class GatewayNotice(Struct, frozen=True):
    nodes: dict[str, str]  # each agent's URL, by node id
    drained: bool = False  # `/health` fails, so that a load balancer sends it nothing new
    inter_token_ms: float | None = None  # the fleet's target
    version: int = _VERSION


def read_notice(directory: Path) -> GatewayNotice | None:
    return read_saved(directory / _FILE_NAME, GatewayNotice, _VERSION)


def save_notice(directory: Path, notice: GatewayNotice) -> None:
    save(directory / _FILE_NAME, msgspec.json.encode(notice))


def fixed_part(spec: GatewaySpec) -> GatewaySpec:
    """What cannot change without a new process."""
    return replace(spec, nodes={}, inter_token_ms=None)
