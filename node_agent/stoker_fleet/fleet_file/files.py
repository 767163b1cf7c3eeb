"""Finds, reads and writes fleet files."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.config import ByteCount, FleetConfig, NodeEntry, WebhookEntry
from stoker_fleet.fleet_file import checks, external_entries
from stoker_fleet.fleet_file.completing import completed, tidied
from stoker_fleet.fleet_file.errors import explain, line_of
from stoker_fleet.fleet_file.webhook_urls import (
    PAGERDUTY_URL,
    check_url,
    masked,
)
from stoker_fleet.hiding import fingerprint
from stoker_fleet.sizes import parse_size

FLEET_VARIABLE = "STOKER_FLEET"
FILE_NAME = "fleet.toml"
_MAX_FILE_BYTES = 4 * 2**20
_MIN_SECRET_LENGTH = 16


class FleetFileError(StokerError):
    """The fleet file, or a file that it names, is missing or wrong."""


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "stoker"


def find_fleet_file(given: Path | None) -> Path:
    if named := given or os.environ.get(FLEET_VARIABLE):
        return expand_home(named)
    default = default_state_dir() / FILE_NAME
    if not default.exists():
        raise FleetFileError(f"no fleet at {default}: run `stoker up`, or give --fleet FILE or {FLEET_VARIABLE}")
    return default


def load_fleet(path: Path) -> FleetConfig:
    return parse_fleet(read_fleet_text(path), path)


def parse_fleet(text: str, path: Path) -> FleetConfig:
    """For a caller that needs the text too, since a pipe can be read only once."""
    try:
        raw = tidied(tomllib.loads(text))
        checks.check_version(raw.get("version"))
        fleet = msgspec.convert(raw, FleetConfig, strict=False, dec_hook=_decode_size)
        checks.check_as_typed(fleet)
        return checks.checked(completed(fleet, path.absolute().parent))
    except msgspec.ValidationError as error:
        raise FleetFileError(f"{path}: {explain(error)}") from error
    except tomllib.TOMLDecodeError as error:
        raise FleetFileError(f"{path}: {error}{line_of(error, text)}") from error
    except (ValueError, RecursionError, OSError) as error:
        raise FleetFileError(f"{path}: {error}") from error


def as_plain_data(fleet: FleetConfig) -> Any:
    """For showing: a webhook's URL is cut after its host, and a server's environment is hidden."""

    def shown(node: NodeEntry) -> NodeEntry:
        workers = (external_entries.with_secrets_hidden(worker, fingerprint) for worker in node.workers)
        return replace(node, workers=tuple(workers))

    webhooks = tuple(replace(each, url=each.url and masked(each.url)) for each in fleet.webhooks)
    queue = replace(fleet.queue, webhook_url=fleet.queue.webhook_url and masked(fleet.queue.webhook_url))
    return _builtins(replace(fleet, webhooks=webhooks, queue=queue, nodes=tuple(map(shown, fleet.nodes))))


def _builtins(fleet: FleetConfig) -> Any:
    return msgspec.json.decode(msgspec.json.encode(fleet, enc_hook=int))


def save_fleet(fleet: FleetConfig, path: Path, comment: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(fleet_text(fleet, comment), "utf-8")
    draft.replace(path)


def fleet_text(fleet: FleetConfig, comment: str) -> str:
    return f"# {comment}\n{tomli_w.dumps(_without_none(_builtins(fleet)))}"


def read_secrets(path: str) -> list[str]:
    """One a line; blank lines and `#` comments are skipped."""
    secrets = _meant_lines(path)
    if not secrets or not all(re.fullmatch(rf"[!-~]{{{_MIN_SECRET_LENGTH},512}}", secret) for secret in secrets):
        raise FleetFileError(
            f"{path} must hold secrets of {_MIN_SECRET_LENGTH} to 512 ASCII characters without spaces, one a line"
        )
    return secrets


def read_token(fleet: FleetConfig) -> str:
    token, *others = read_secrets(fleet.token_file)
    if others:
        raise FleetFileError(f"{fleet.token_file} must hold one token, not {1 + len(others)}")
    return token


def read_webhook(entry: WebhookEntry) -> tuple[str, str | None]:
    """Its URL, and its key if it has one."""
    url = entry.url or PAGERDUTY_URL
    if entry.url_file:
        url = _read_one_line(entry.url_file, "URL")
        try:
            check_url(url)
        except ValueError as error:
            raise FleetFileError(f"{entry.url_file}: {error}") from None
    key = _read_one_line(entry.key_file, "key") if entry.key_file else None
    if key and not re.fullmatch(r"[A-Za-z0-9._~+/-]{1,4096}=*", key):
        raise FleetFileError(f"{entry.key_file} must hold the key alone, without a name, quotes or spaces")
    return url, key


def _read_one_line(path: str, what: str) -> str:
    lines = _meant_lines(path)
    if len(lines) != 1:
        raise FleetFileError(f"{path} must hold one {what} on one line, and has {len(lines)} lines")
    return lines[0]


def _meant_lines(path: str) -> list[str]:
    lines = [line.strip() for line in read_fleet_text(Path(path)).splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def read_fleet_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise FleetFileError(f"{path} is over {_MAX_FILE_BYTES // 2**20} MiB")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise FleetFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise FleetFileError(f"{path} is not UTF-8 text: {error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_size(_: type, value: object) -> ByteCount:
    return ByteCount(parse_size(str(value)))


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item not in (None, {}, "")}
        return {key: item if key == "environment" else _without_none(item) for key, item in kept.items()}
    return [_without_none(item) for item in value] if isinstance(value, list) else value
