"""Writes a host's fleet file, and the secrets that it names."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from stoker_core.errors import StokerError
from stoker_core.network import http_url
from stoker_fleet.config import NEWEST_FLEET_FILE_VERSION, FleetConfig
from stoker_fleet.fleet_file.files import FILE_NAME

AGENT_PORT, GATEWAY_PORT = 7100, 8000
CA_KEY_NAME = "ca.key"
HOST_FILE_NAMES = (FILE_NAME, "token", "ca.pem", "host.pem", "host.key")


def fleet_text(name: str, source: str, networks: Sequence[str], state_dir: str) -> str:
    """All but the nodes."""
    return f"""\
# Every host has this file. Edit it on one, and run `stoker apply`. Paths count from its folder.
version = {NEWEST_FLEET_FILE_VERSION}
name = {_toml(name)}
# Whoever has this token controls the fleet. For people, see `stoker tokens`.
token_file = "token"
state_dir = {_toml(state_dir)}
# Where Mooncake and NCCL may listen. Their ports have no authentication: `stoker doctor` prints firewall rules.
trusted_networks = {_toml(networks)}
# With PostgreSQL, another agent takes over when the lead is lost.
# store = "postgresql://stoker@db.example/stoker"

# Each host has a certificate and a key of its own. {CA_KEY_NAME} signs them, and stays where `stoker init` ran.
[tls]
ca_file = "ca.pem"
cert_file = "host.pem"
key_file = "host.key"

# The p90 goals that the autopilot holds.
# [targets]
# ttft_ms = 500
# inter_token_ms = 50

[[models]]
source = {_toml(source)}
"""


def node_text(node_id: str, host: str, port: int, gateway_port: int | None, workers: int) -> str:
    """To be appended, which leaves the comments above it as they are."""
    text = f"\n[[nodes]]\nid = {_toml(node_id)}\nurl = {_toml(http_url(host, port, True))}\n"
    if gateway_port:
        text += f"\n[nodes.gateway]\nurl = {_toml(http_url(host, gateway_port, True))}\n"
        text += "require_key = true  # from `stoker keys create`\n"
    for number in range(workers):
        text += f"\n[[nodes.workers]]\nid = {_toml(f'{node_id}-{number}')}\n"
        text += 'role = "mixed"  # or "prefill", or "decode"\ndevice = "auto"  # the next GPU, else the CPU\n'
    return text


def shared_files(fleet: FleetConfig, node_id: str) -> list[Path]:
    """Those that the node needs, and that are the same on every host."""
    node = next(each for each in fleet.nodes if each.id == node_id)
    gateway = node.gateway
    paths = [fleet.token_file, fleet.tls.ca_file if fleet.tls else None, gateway.api_keys_file if gateway else None]
    paths += [fleet.store_password_file or None, fleet.queue.webhook_key_file]
    paths += [worker.api_key_file for worker in node.workers]
    paths += [path for webhook in fleet.webhooks for path in (webhook.url_file, webhook.key_file)]
    return [Path(path) for path in dict.fromkeys(paths) if path]


def check_free(paths: Iterable[Path]) -> None:
    if taken := [str(path) for path in paths if os.path.lexists(path)]:
        raise StokerError(f"nothing was written, since there is already {', '.join(taken)}")


def write_new(contents: Mapping[Path, bytes]) -> None:
    """All or none, for their owner's eyes only, and never over a file."""
    check_free(contents)
    written: list[Path] = []
    try:
        for path, content in contents.items():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                written.append(path)
                file.write(content)
    except OSError as error:
        for each in written:
            each.unlink()
        raise StokerError(f"cannot write {path}: {error.strerror}") from error


def _toml(value: str | Sequence[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # TOML reads JSON's strings and lists of them
