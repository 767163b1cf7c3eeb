"""Where each tensor lies in a checkpoint's safetensors files.

The headers are read here, not by the `safetensors` package, because it does not tell offsets. With them, the engine
reads each tensor straight into place, and holds no mapping of a file that may be overwritten.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from stoker_core.errors import StokerError
from stoker_core.kv_format import DTYPE_BYTES

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100 * 2**20
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8", "I32": "int32"}
_WRAPPINGS = {
    "language_model.model.blocks.": "model.layers.",
    "language_model.": "",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    # `transformers` saves a Kimi that it did not load under other names than the published ones.
    "model.mm_projector.": "mm_projector.",
    "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
}

_Count = Annotated[int, Meta(ge=0)]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Index(Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    size_bytes: int
    dtype: str  # a key of `DTYPE_BYTES` for the kinds that the engine reads, else the file's own name
    shape: tuple[int, ...]


def shard_names(folder: Path) -> list[str]:
    index = folder / INDEX_FILE
    if not index.exists():
        return [SINGLE_FILE]
    try:
        return indexed_shards(index.read_bytes(), index)
    except OSError as error:
        raise StokerError(f"cannot read {index}: {error.strerror}") from error


def indexed_shards(data: bytes, index: Path) -> list[str]:
    try:
        names = sorted(set(msgspec.json.decode(data, type=_Index).weight_map.values()))
    except ValueError as error:
        raise StokerError(f"cannot read {index}: {error}") from error
    if not names or any(name in ("", ".", "..") or "/" in name or "\0" in name for name in names):
        raise StokerError(f"{index} must name files in its own folder")
    return names


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(folder):
        path = folder / name
        try:
            with path.open("rb") as file:
                tensors |= read_header(file, path, path.stat().st_size)
        except FileNotFoundError:
            raise StokerError(f"the checkpoint {path} is missing; weights must be in safetensors") from None
        except OSError as error:
            raise StokerError(f"cannot read {path}: {error.strerror}") from error
    return tensors


def read_header(file: BinaryIO, path: Path, file_bytes: int) -> dict[str, StoredTensor]:
    """`file` need hold no more than the header."""
    try:
        return _parse_header(file, path, file_bytes)
    except ValueError as error:
        raise StokerError(f"{path} is corrupt: its safetensors header is not valid ({error})") from error


def _parse_header(file: BinaryIO, path: Path, file_bytes: int) -> dict[str, StoredTensor]:
    start = file.read(8)
    if start == b"version ":
        raise StokerError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
    header_bytes = int.from_bytes(start, "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise StokerError(f"{path} is corrupt, or not a safetensors file")
    data_start = 8 + header_bytes
    if data_start > file_bytes:
        raise StokerError(f"{path} is truncated: it ends inside its header, after {file_bytes:,} bytes")
    header = msgspec.json.decode(file.read(header_bytes), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)

    tensors = {}
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        begin, end = entry.data_offsets
        dtype = _DTYPES.get(entry.dtype, entry.dtype)
        if dtype in DTYPE_BYTES and end - begin != prod(entry.shape) * DTYPE_BYTES[dtype]:
            raise ValueError(f"the size of {name} does not fit its shape")
        tensors[_text_name(name)] = StoredTensor(path, data_start + begin, end - begin, dtype, entry.shape)
    expected_bytes = max((tensor.offset + tensor.size_bytes for tensor in tensors.values()), default=0)
    if expected_bytes > file_bytes:
        raise StokerError(f"{path} is truncated: it has {file_bytes:,} of {expected_bytes:,} bytes")
    return tensors


def _text_name(name: str) -> str:
    """A text model's tensors go by the same names, whether or not it is wrapped in one that takes images."""
    for wrapped, plain in _WRAPPINGS.items():
        if name.startswith(wrapped):
            return plain + name.removeprefix(wrapped)
    return name
