"""The store's folder, which all agents of a host share.

    catalog.json        changed only under the folder's lock
    blobs/SHA256        each content once; a worker takes the checksum from the name
    versions/ID/NAME    links to blobs: what a worker is given
    incoming/           see `staging`

A version is whole when each of its links leads to a file of the right size. So a blob that fails its checksum is
simply removed, and whichever pull brings it back repairs every version that uses it.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker_agent.models.catalog import FORMAT, Catalog, Entry
from stoker_agent.models.files import explain, size_of, try_lock
from stoker_core.errors import StokerError
from stoker_fleet.saved import flush_folder, write_whole

_LOCK_WAIT_S = 60.0
_LOCK_POLL_S = 0.005


class _Format(Struct):
    format: int


class Shelf:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs = root / "blobs"
        self.incoming = root / "incoming"
        self._versions = root / "versions"
        self._catalog_file = root / "catalog.json"

    def folder(self, version_id: str) -> Path:
        return self._versions / version_id

    def stamp(self) -> object:
        """Differs once the catalog has changed."""
        try:
            stat = os.stat(self._catalog_file)  # noqa: PTH116
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def read(self) -> Catalog:
        try:
            data = self._catalog_file.read_bytes()
            if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
                raise StokerError(f"{self.root} has format {found}, from a newer Stoker; this one reads {FORMAT}")
            catalog = msgspec.json.decode(data, type=Catalog)
        except FileNotFoundError:
            return Catalog(FORMAT, "")
        except OSError as error:
            raise StokerError(f"cannot read the model store: {explain(error)}") from error
        except ValueError as error:
            raise StokerError(f"{self._catalog_file} is damaged ({error}); move its folder away") from error
        catalog.versions = {name: entry for name, entry in catalog.versions.items() if self.folder(name).is_dir()}
        return catalog

    def damaged_files(self, entry: Entry) -> list[str]:
        folder = self.folder(entry.version.id)
        return [name for name, blob in entry.files.items() if size_of(folder / name) != blob.size_bytes]

    @contextmanager
    def changing(self) -> Iterator[Catalog]:
        """Files go before the catalog is written, so that a full disk can be emptied."""
        try:
            with self._locked():
                catalog = self.read()
                before = msgspec.json.encode(catalog)
                yield catalog
                catalog.store_id = catalog.store_id or secrets.token_hex(8)
                catalog.collect()
                if before != msgspec.json.encode(catalog):
                    self._sweep(catalog)
                    write_whole(self._catalog_file, msgspec.json.encode(catalog))
        except OSError as error:
            raise StokerError(f"cannot change the model store {self.root}: {explain(error)}") from error

    def install(self, entry: Entry, staged: Path) -> None:
        """Call it while `changing`. `staged` holds each of the entry's blobs."""
        folder = self.folder(entry.version.id)
        folder.mkdir(0o700, exist_ok=True)
        for name, blob in entry.files.items():
            if size_of(self.blobs / blob.sha256) != blob.size_bytes:
                (staged / blob.sha256).replace(self.blobs / blob.sha256)
            link, target = folder / name, Path("../..", self.blobs.name, blob.sha256)
            if not link.is_symlink() or link.readlink() != target:
                link.unlink(missing_ok=True)
                link.symlink_to(target)
        for changed in (self.blobs, folder, self._versions):
            flush_folder(changed)

    def _sweep(self, catalog: Catalog) -> None:
        for folder in self._versions.iterdir():
            if folder.name not in catalog.versions:
                shutil.rmtree(folder, ignore_errors=True)
        used = {blob.sha256 for entry in catalog.versions.values() for blob in entry.files.values()}
        for path in self.blobs.iterdir():
            if path.name not in used:
                path.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        for folder in (self.root, self.blobs, self._versions, self.incoming):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        deadline_s = time.monotonic() + _LOCK_WAIT_S
        while (descriptor := try_lock(self.root)) is None:
            if time.monotonic() > deadline_s:
                raise StokerError(f"another agent has held the lock of {self.root} for {_LOCK_WAIT_S:g} s")
            time.sleep(_LOCK_POLL_S)
        try:
            yield
        finally:
            os.close(descriptor)
