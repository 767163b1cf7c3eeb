"""What model stores say to each other."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.stored import Version

STOCK_PATH = "/v1/models/stock"
BLOB_PATH = "/v1/models/blob"
_MAX_FILES = 4200

_Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
_FileName = Annotated[str, Meta(pattern=r"^(?!\.\.?\Z)[^/\x00]{1,255}\Z")]
_Bytes = Annotated[int, Meta(ge=0, le=2**60)]


class Want(Struct, frozen=True):
    source: str  # pinned to a commit, unless the version is known
    version_id: str | None = None

    def agrees_with(self, source: str, version_id: str | None) -> bool:
        return self.version_id == version_id if self.version_id and version_id else self.source == source


class Manifest(Struct, frozen=True):
    version: Version
    files: Annotated[dict[_FileName, tuple[_Sha256, _Bytes]], Meta(max_length=_MAX_FILES)]


class Part(StrEnum):
    """That a node plays in getting a version."""

    NONE = "none"
    FOLLOWING = "following"  # it takes what its peers have
    CLAIMING = "claiming"  # it will read the source, unless another does
    READING = "reading"


class StockQuery(Struct, frozen=True):
    want: Want
    needs_manifest: bool = True


class Stock(Struct, frozen=True):
    part: Part = Part.NONE
    version_id: str | None = None
    manifest: Manifest | None = None
    blobs: frozenset[str] = frozenset()  # those of that version that it has checked
    done_bytes: int = 0  # changes for as long as its pull advances
    sending: int = 0  # files, of any version


class BlobQuery(Struct, frozen=True):
    sha256: _Sha256
    offset: _Bytes = 0
