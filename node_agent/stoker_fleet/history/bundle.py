"""A stretch of a fleet's history, in one file that opens offline. Nothing in it is trusted."""

import re
import sqlite3
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from sqlite_utils import Database

from stoker_fleet.fleet_file.files import FleetFileError
from stoker_fleet.history import bundle_format as layout
from stoker_fleet.history.archive import Archive, Moment, Seek, Stretch, TrafficRow
from stoker_fleet.history.bundle_format import Label, Manifest
from stoker_fleet.history.frames import DamagedError, inflate
from stoker_fleet.history.reel import SCHEMA, Reel
from stoker_fleet.history.replay import Replay, Scene
from stoker_fleet.history.scene import view_of
from stoker_fleet.timeline import TimelineEntry

_MAX_MANIFEST_BYTES = 2**20
_MAX_DIRECTORY_BYTES = 2 * 2**20
_ZIP_END = re.compile(rb"PK\x05\x06.{8}(.{4}).{4}\0\0\Z", re.DOTALL)  # the group is the size of the zip's directory
_ZIP_END_BYTES = 22
_ZIP64_END = b"PK\x06\x07"
# Numbers that no agent writes, and that a screen could not draw: a time out of range, a figure that overflows when
# it is summed, a histogram's bucket beyond any latency.
_ABSURD = [
    re.compile(pattern)
    for pattern in (
        rb'(?:at|until)":(?:-|\d{11}|[\d.]+[eE]\+?\d)',
        rb"[:,\[]-?(?:\d{24}|[\d.]{1,40}[eE]\+?0*(?:[3-9]\d|\d{3}))[\d.eE+]*[,\]}]",
        rb'\[\{(?:"\d{1,3}":\d+,){0,999}"\d{4}',
    )
]
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    sqlite3.Error,
    DamagedError,
    ValueError,
    LookupError,
    EOFError,
    OverflowError,
    RuntimeError,  # encrypted, or nested too deeply
    OSError,
)


class BundleError(FleetFileError):
    """The file is no bundle that this Stoker can open."""


class Bundle(Archive):
    def __init__(self, path: Path, manifest: Manifest, reel: Reel, entries: list[TimelineEntry]) -> None:
        self.manifest = manifest
        self._path = path
        self._reel = reel
        self._entries = sorted(entries, key=lambda entry: entry.at)

    def moment_now(self, seek: Seek) -> Moment:
        moment = self._reel.moment(seek)
        try:
            if moment.at is not None:
                for packed in (moment.frame, *(packed for _, packed in moment.caches)):
                    _check_numbers(inflate(packed))
                _check_numbers(b"".join(row.sample for row in moment.traffic))
        except DamagedError as error:
            raise BundleError(f"{self._path} is damaged: {error}") from error
        return moment

    async def moment(self, seek: Seek) -> Moment:
        return self.moment_now(seek)

    async def entries(self, stretch: Stretch) -> list[TimelineEntry]:
        within = [
            each for each in self._entries if each.at <= stretch.until and stretch.since <= (each.until or each.at)
        ]
        return [entry for entry in within if stretch.incident in (None, entry.incident)]

    async def traffic(self, stretch: Stretch) -> list[TrafficRow]:
        return self._reel.traffic(stretch, count=-1)


@contextmanager
def open_bundle(path: Path) -> Iterator[Replay]:
    """Raises `BundleError` if it is damaged, or is no bundle."""
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        try:
            bundle = _load(path, Reel(Database(connection, execute_plugins=False)))
            moment = bundle.moment_now(Seek(bundle.manifest.opens_at))
            if moment.at is None:
                moment = bundle.moment_now(Seek(bundle.manifest.frames[0][0]))
            scene = Scene(view_of(moment), moment.first_at or 0.0, moment.last_at or 0.0)
        except _UNREADABLE as error:
            raise BundleError(f"{path} is damaged: {error}; copy or export it again") from error
        yield Replay(bundle, scene, path.name)


def _load(path: Path, reel: Reel) -> Bundle:
    _check_file(path)
    with zipfile.ZipFile(path) as archive:
        manifest = _manifest(path, archive)
        entries = msgspec.json.decode(_read(archive, layout.TIMELINE, layout.MAX_PART_BYTES), type=list[TimelineEntry])
        traffic = msgspec.json.decode(_read(archive, layout.TRAFFIC, layout.MAX_PART_BYTES), type=list[TrafficRow])
        reel.database.executescript(SCHEMA)
        reel.add_entries(entry for entry in entries if entry.node)
        reel.add_traffic(traffic)
        room_bytes = 2 * layout.MAX_FRAMES_BYTES
        for index, (at, run) in enumerate(manifest.frames):
            frame, caches = (_read(archive, name, room_bytes // 2) for name in layout.frame_names(index))
            room_bytes -= len(frame) + len(caches)
            reel.add_frame(at, run, frame, caches)
    return Bundle(path, manifest, reel, entries)


def _check_file(path: Path) -> None:
    """Before `zipfile` reads its directory, which it would do whatever the size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BundleError(f"{path} is not a file")
        with path.open("rb") as file:
            head = file.read(2)
            file.seek(max(0, status.st_size - _ZIP_END_BYTES - 20))
            tail = file.read()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from error
    if head != b"PK":
        hint = ": it is the timeline, and the bundle lies beside it" if path.suffix == ".md" else ""
        raise BundleError(f"{path} is not a Stoker bundle{hint}")
    if status.st_size > layout.MAX_FILE_BYTES:
        raise BundleError(f"{path} is not a Stoker bundle: none is over {layout.MAX_FILE_BYTES >> 20} MiB")
    if (end := _ZIP_END.search(tail)) is None:
        raise BundleError(f"{path} is cut short, or is not a Stoker bundle; copy or export it again")
    if int.from_bytes(end[1], "little") > _MAX_DIRECTORY_BYTES or tail.startswith(_ZIP64_END):
        raise BundleError(f"{path} is damaged, or is not a Stoker bundle: it lists too many files")


def _manifest(path: Path, archive: zipfile.ZipFile) -> Manifest:
    if layout.MANIFEST not in archive.namelist():
        raise BundleError(f"{path} is not a Stoker bundle: it has no {layout.MANIFEST}")
    text = _read(archive, layout.MANIFEST, _MAX_MANIFEST_BYTES)
    try:
        label = msgspec.json.decode(text, type=Label)
    except msgspec.DecodeError:
        label = Label("", 0)
    if label.format != layout.FORMAT:
        raise BundleError(f"{path} is not a Stoker bundle")
    if label.version > layout.BUNDLE_VERSION:
        known = layout.BUNDLE_VERSION
        raise BundleError(f"{path} has format {label.version}, from a newer Stoker; this one reads {known}")
    return msgspec.json.decode(text, type=Manifest)


def _read(archive: zipfile.ZipFile, name: str, most_bytes: int) -> bytes:
    """`zipfile` checks the checksum, and unpacks no more than it is asked for."""
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise DamagedError(f"{name} is missing") from None
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DamagedError(f"{name} is compressed in an unknown way")
    if member.file_size > most_bytes:
        raise DamagedError(f"{name} unpacks to more than any bundle holds")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _check_numbers(json: bytes) -> None:
    if any(pattern.search(json) for pattern in _ABSURD):
        # Text may hold anything, so only what is outside it counts.
        bare = re.sub(rb'"(?:[^"\\]|\\.)*+"(:?)', lambda text: text[0] if text[1] else b'""', json)
        if any(pattern.search(bare) for pattern in _ABSURD):
            raise DamagedError("it holds a number out of all range")
