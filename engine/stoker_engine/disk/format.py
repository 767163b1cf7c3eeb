"""The names and bytes of the disk tier's files. docs/cache-disk.md has the layout."""

import re
import struct
import zlib
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from stoker_core.tiers.tier import Link

VERSION = 1
FOLDER_SUFFIX = ".stoker-kv"
CLAIM_FILE = "claim"
NAME_BYTES = 16
PAGE_BYTES = 4096
FOLDER_BYTES = 3 * PAGE_BYTES  # a folder, its claim, and its part of the folder above
LISTING_BYTES = 128  # a file's entry in its folder

_INDEX_MAGIC = b"STOKERIX"
_CLAIM_MAGIC = b"STOKERCL"
_RECORD = struct.Struct("<8sIQ")  # magic, version, a size
_ENTRY = struct.Struct("<16s16sQ")  # name, parent, checksum
_CRC_BYTES = 4
_FILE_NAME = re.compile(r"([0-9a-f]{16})\.v([1-9][0-9]*)\.([a-z]+)")

HEADER_BYTES = _RECORD.size + _CRC_BYTES
ENTRY_BYTES = _ENTRY.size + _CRC_BYTES


class Entry(NamedTuple):
    name: bytes
    parent: bytes | None
    checksum: int


def folder_name(worker_id: str) -> str:
    return quote(worker_id, safe="") + FOLDER_SUFFIX


def blocks_name(serial: int) -> str:
    return f"{serial:016x}.v{VERSION}.blocks"


def index_name(serial: int) -> str:
    return f"{serial:016x}.v{VERSION}.index"


def serial_of(file_name: str) -> int | None:
    """None unless this version writes a file of that name."""
    match = _FILE_NAME.fullmatch(file_name)
    return int(match[1], 16) if match and int(match[2]) == VERSION and match[3] in ("blocks", "index") else None


def is_newer(file_name: str) -> bool:
    match = _FILE_NAME.fullmatch(file_name)
    return match is not None and int(match[2]) > VERSION


def checksum_of(name: bytes, block: memoryview) -> int:
    digest = xxhash.xxh3_64(name)
    digest.update(block)
    return digest.intdigest()


def whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // PAGE_BYTES) * PAGE_BYTES


def segment_bytes(slots: int, block_bytes: int) -> int:
    """The most that a segment takes on disk, with an allowance for the file system's map of its extents."""
    data_bytes = slots * block_bytes
    extent_bytes = whole_pages(data_bytes // 1024)
    return whole_pages(data_bytes) + whole_pages(HEADER_BYTES + slots * ENTRY_BYTES) + extent_bytes + 2 * LISTING_BYTES


def encode_header(block_bytes: int) -> bytes:
    return _with_crc(_RECORD.pack(_INDEX_MAGIC, VERSION, block_bytes))


def decode_header(data: bytes) -> int | None:
    """The size of the segment's blocks, or None if the header is damaged."""
    return _decode_record(_INDEX_MAGIC, data)


def encode_claim(size_bytes: int) -> bytes:
    return _with_crc(_RECORD.pack(_CLAIM_MAGIC, VERSION, size_bytes))


def decode_claim(data: bytes) -> int | None:
    return _decode_record(_CLAIM_MAGIC, data)


def encode_entry(link: Link, block: memoryview) -> bytes:
    return _with_crc(_ENTRY.pack(link.name, link.parent or link.name, checksum_of(link.name, block)))


def decode_entry(entries: bytes | bytearray, slot: int) -> Entry | None:
    data = entries[slot * ENTRY_BYTES : (slot + 1) * ENTRY_BYTES]
    if len(data) < ENTRY_BYTES or not _crc_holds(data):
        return None
    name, parent, checksum = _ENTRY.unpack_from(data)
    return Entry(name, None if parent == name else parent, checksum)


def _decode_record(magic: bytes, data: bytes) -> int | None:
    if len(data) < HEADER_BYTES or not _crc_holds(data[:HEADER_BYTES]):
        return None
    found_magic, version, size_bytes = _RECORD.unpack_from(data)
    return size_bytes if (found_magic, version) == (magic, VERSION) else None


def _with_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def _crc_holds(data: bytes | bytearray) -> bool:
    return zlib.crc32(data[:-_CRC_BYTES]) == int.from_bytes(data[-_CRC_BYTES:], "little")
