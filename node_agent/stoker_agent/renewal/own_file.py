"""The fleet file that an agent was started with."""

import asyncio
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker_agent.access import check_bound_address
from stoker_agent.cache.capacity import shortage
from stoker_agent.external.server import read_key
from stoker_agent.renewal.difference import entry_of
from stoker_core.errors import StokerError
from stoker_core.network import listen
from stoker_core.tls import client_context, server_context
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port
from stoker_fleet.file_stamp import FileStamp, digest_of_file
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet, read_fleet_text, read_secrets, read_webhook

_IMPORT_WAIT_S = 50.0


class OwnFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.text = read_fleet_text(path)  # as it runs: the file may have been edited since
        self.stamp = FileStamp(digest_of_file(self.text), _saved_at(path))

    def load(self, text: str) -> FleetConfig:
        self._check_ordinary()
        return load_as(self.path, text)

    def check_unedited(self) -> None:
        self._check_ordinary()
        if read_fleet_text(self.path) != self.text:
            raise StokerError(f"{self.path} was edited since its agent started: run `stoker apply` first")

    def replace(self, text: str) -> None:
        """A crash leaves the old file or the new one."""
        target = self.path.resolve()
        for path, content in ((target.with_name(f"{target.name}.previous"), self.text), (target, text)):
            with _draft(content, target.parent) as draft:
                before = target.stat()
                with suppress(PermissionError):  # what root saves must stay readable to the agent's user
                    os.chown(draft, before.st_uid, before.st_gid)
                draft.chmod(stat.S_IMODE(before.st_mode))
                draft.replace(path)

    def _check_ordinary(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise StokerError(f"{self.path} is not an ordinary file, so it can be neither read again nor replaced")


def _saved_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return time.time()


def load_as(path: Path, text: str) -> FleetConfig:
    """As if that file held it. Relative paths count from the file's folder, so it is tried there."""
    with _draft(text, path.parent) as draft:
        try:
            return load_fleet(draft)
        except FleetFileError as error:
            raise FleetFileError(str(error).replace(str(draft), str(path))) from error


@contextmanager
def _draft(text: str, folder: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".stoker-", dir=folder) as holder:
            draft = Path(f"{holder}.toml")  # beside the folder, whose unique name it borrows
            try:
                with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(text.encode(errors="replace"))
                    file.flush()
                    os.fsync(file.fileno())
                yield draft
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StokerError(f"cannot write in {folder}: {error.strerror}") from error


def check_can_start(old: FleetConfig, new: FleetConfig, node_id: str) -> None:
    """Raises `StokerError` for what would stop the next agent on this host. It blocks."""
    if (node := entry_of(new, node_id)) is None:
        return
    _check_named_files(new, node)
    with listen(host_and_port(node.url)[0]) as probe:
        check_bound_address(new, node_id, probe.getsockname()[0])
    before = entry_of(old, node_id)
    if (problem := shortage(new, node)) and not (before and shortage(old, before)):  # or no file could mend it by steps
        raise StokerError(problem)


def _check_named_files(fleet: FleetConfig, node: NodeEntry) -> None:
    if fleet.store_password_file:
        read_fleet_text(Path(fleet.store_password_file))
    if node.gateway and node.gateway.api_keys_file:
        read_secrets(node.gateway.api_keys_file)
    for worker in node.workers:
        read_key(worker.api_key_file)
    if fleet.tls:
        client_context(fleet.tls.ca_file)
        server_context(fleet.tls)
    for webhook in fleet.webhooks:
        read_webhook(webhook)


async def check_installed_code(path: Path) -> None:
    """An agent must not replace itself with one that cannot start."""
    trial = "import sys, pathlib, stoker_agent.agent, stoker_gateway.server, stoker_fleet.fleet_file as file; "
    trial += "file.load_fleet(pathlib.Path(sys.argv[1]))"
    pipes = asyncio.subprocess
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", trial, path, stdin=pipes.DEVNULL, stdout=pipes.DEVNULL, stderr=pipes.PIPE
    )
    try:
        _, errors = await asyncio.wait_for(process.communicate(), _IMPORT_WAIT_S)
    except TimeoutError:
        raise StokerError(f"the installed Stoker does not load within {_IMPORT_WAIT_S:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise StokerError(f"the installed Stoker does not start: {last_line}")
