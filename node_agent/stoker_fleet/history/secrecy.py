"""Keeps secrets out of what leaves the fleet: those that its files hold, and whatever looks like one."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker_core.auth import readonly_token
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig
from stoker_fleet.fleet_file.external_entries import secrets_in
from stoker_fleet.fleet_file.files import as_plain_data, read_fleet_text, read_token
from stoker_fleet.hiding import HIDDEN
from stoker_fleet.history.frames import decode, inflate, pack
from stoker_fleet.timeline import TimelineEntry

_SHORTEST_SECRET_CHARS = 8
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_PLAIN_PATH = re.compile(r"[a-z_]{,24}")  # such as "incidents": hiding that word everywhere would garble the frames
_PATTERNS = [  # the group stays, and the rest is hidden; each begins with plain text, which is quick to search for
    re.compile(pattern)
    for pattern in (
        r"(://)[^\s/\"]{1,512}(?=@)",  # a user and a password
        r"(://[^\s?#\"]{1,2000}[?#])[^\s\"'`]+",  # signatures and keys travel in the query
        r"(hooks\.slack\.com/)[^\s\"'`]+",
        r"(Bearer )[^\s\"'`]{8,}",
        r"(hf_)[A-Za-z0-9]{20,}",
        r"(stk_k[0-9a-f]{8}_)[0-9a-f]{48}",  # an API key
    )
]


def secrets_of(fleet: FleetConfig) -> list[str]:
    """Those that this host can read."""
    found = [os.environ.get(name, "") for name in _SECRET_VARIABLES] + [hook.url or "" for hook in fleet.webhooks]
    found.append(fleet.queue.webhook_url or "")
    found += [secret for node in fleet.nodes for worker in node.workers for secret in secrets_in(worker)]
    for file in set(_secret_files(as_plain_data(fleet))):
        with suppress(OSError, ValueError, StokerError):
            if Path(file).is_file():
                lines = [line.strip() for line in read_fleet_text(Path(file)).splitlines()]
                is_password = file == fleet.store_password_file  # which has no comments, and may begin with "#"
                found += [line for line in lines if is_password or not line.startswith("#")]
    with suppress(StokerError):
        found.append(readonly_token(read_token(fleet)))
    paths = [url.split("/", 3)[3] for url in found if "://" in url and url.count("/") > 2]
    found += [path for path in paths if not _PLAIN_PATH.fullmatch(path)]
    return [secret for secret in found if len(secret) >= _SHORTEST_SECRET_CHARS]


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(set(secrets), key=len, reverse=True)
        self._in_json = [msgspec.json.encode(secret).decode()[1:-1] for secret in self._secrets]

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return text

    def entry(self, entry: TimelineEntry) -> TimelineEntry:
        actor = entry.actor and self.text(entry.actor)
        return replace(entry, subject=self.text(entry.subject), text=self.text(entry.text), actor=actor)

    def packed(self, packed: bytes) -> bytes:
        """Of a frame. Raises `DamagedError`."""
        json = inflate(packed)
        text = json.decode(errors="replace")
        if any(each in text for each in self._in_json) or any(pattern.search(text) for pattern in _PATTERNS):
            return pack(self.data(decode(json, object)))
        return packed

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self.data(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        return key if key.isidentifier() and key not in self._secrets else self.text(key)


def _secret_files(settings: Any) -> Iterator[str]:
    """Every key of the fleet file that ends in `_file` names one."""
    if isinstance(settings, list):
        for each in settings:
            yield from _secret_files(each)
    elif isinstance(settings, dict):
        for key, value in settings.items():
            yield from [value] if key.endswith("_file") and isinstance(value, str) else _secret_files(value)
