"""The quantisations that the kernels compute on as they are stored, and how a config declares them."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stoker_core.errors import StokerError

WHOLE = 2**30  # as the side of a scale's block: all that there is
_SUPPORTED = "supported: FP8 (e4m3) and symmetric INT4 in groups, as compressed-tensors packs it"


@dataclass(frozen=True)
class Quantisation:
    kind: Literal["int4", "fp8"]
    block: tuple[int, int]  # the rows and columns that share a scale
    spared: tuple[str, ...] = ()  # names of modules that are not quantised, or `re:` and a pattern


class _Scheme(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _Scheme


class _Declared(Struct):
    quant_method: str = "unknown"
    format: str | None = None
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = None
    config_groups: dict[str, _Group] = {}
    ignore: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None
    modules_to_not_convert: tuple[str, ...] | None = None


def parse_quantisation(raw: dict[str, Any]) -> Quantisation | None:
    """Activations are never quantised, so whatever a checkpoint says of them is passed over."""
    if not raw:
        return None
    if (method := raw.get("quant_method", "unknown")) not in ("fp8", "compressed-tensors"):
        raise StokerError(f"this quantised checkpoint has quant_method {method!r}; {_SUPPORTED}")
    declared = msgspec.convert(raw, _Declared)
    spared = declared.ignore or declared.ignored_layers or declared.modules_to_not_convert or ()
    if method == "fp8":
        if declared.fmt != "e4m3":
            raise StokerError(f"this quantised checkpoint has fmt {declared.fmt!r}; {_SUPPORTED}")
        found = {Quantisation("fp8", declared.weight_block_size or (WHOLE, WHOLE), spared)}
    else:
        found = {_compressed(group.weights, declared.format, spared) for group in declared.config_groups.values()}
    if len(found) != 1:
        raise StokerError(f"this quantised checkpoint has {len(found)} schemes in config_groups, and must have one")
    rows, columns = (quantisation := found.pop()).block
    if rows < 1 or columns < 8 or columns.bit_count() != 1:
        raise StokerError(f"a scale covers {rows} by {columns} weights; the columns must be a power of two from 8")
    return quantisation


def _compressed(scheme: _Scheme, packing: str | None, spared: tuple[str, ...]) -> Quantisation:
    blocks = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, scheme.group_size or 0),
        "block": scheme.block_structure or (0, 0),
    }
    block = blocks.get(scheme.strategy or "")
    if block and scheme.symmetric and scheme.actorder in (None, False, "weight", "static"):
        if (scheme.type, scheme.num_bits, packing) == ("int", 4, "pack-quantized"):
            return Quantisation("int4", block, spared)
        if (scheme.type, scheme.num_bits) == ("float", 8):
            return Quantisation("fp8", block, spared)
    raise StokerError(
        f"this quantised checkpoint has {scheme.num_bits}-bit {scheme.type} weights (format {packing!r}, strategy "
        f"{scheme.strategy!r}, symmetric {scheme.symmetric}, actorder {scheme.actorder!r}); {_SUPPORTED}"
    )
