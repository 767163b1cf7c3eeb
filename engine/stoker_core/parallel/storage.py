"""How each weight is stored: as a checkpoint's headers say, or, with only a config at hand, as that implies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.checkpoint.quantisation import WHOLE
from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError
from stoker_core.kv_format import FLOAT_DTYPES


@dataclass(frozen=True)
class Encoding:
    """Of one projection's weights. A suffix completes the projection's name to a tensor's."""

    dtype: str
    suffix: str = ".weight"
    scale_suffix: str | None = None
    scale_dtype: str = "float32"
    block: tuple[int, int] = (1, 1)  # the rows and columns that share a scale

    @property
    def columns_per_element(self) -> int:
        return 8 if self.dtype == "int32" else 1


class Storage(Protocol):
    def dtype(self, tensor: str) -> str:
        """Of a tensor that is never quantised."""

    def encoding(self, projection: str) -> Encoding: ...

    def has(self, tensor: str) -> bool: ...


class DeclaredStorage:
    def __init__(self, config: ModelConfig) -> None:
        self._dtype = config.dtype
        self._quantisation = config.quantisation
        self._is_spared = cache(self._look_for)

    def dtype(self, tensor: str) -> str:
        return self._dtype

    def encoding(self, projection: str) -> Encoding:
        quantisation = self._quantisation
        if quantisation is None or projection == "lm_head" or self._is_spared(projection):
            return Encoding(self._dtype)
        if quantisation.kind == "int4":
            return Encoding("int32", ".weight_packed", ".weight_scale", self._dtype, quantisation.block)
        return Encoding("float8", ".weight", ".weight_scale_inv", "float32", quantisation.block)

    def has(self, tensor: str) -> bool:
        return False

    def _look_for(self, projection: str) -> bool:
        assert self._quantisation
        names = (projection, f"language_model.{projection}")
        try:
            return any(
                re.match(spared[3:], name) if spared.startswith("re:") else f".{spared}." in f".{name}."
                for spared in self._quantisation.spared
                for name in names
            )
        except re.error as error:
            raise StokerError(f"the quantisation's ignore list has a bad pattern: {error}") from error


class FoundStorage:
    """A config's list of what is spared may be incomplete, so a projection counts as quantised if it has scales."""

    def __init__(self, config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> None:
        self._quantisation = config.quantisation
        self._tensors = tensors

    def dtype(self, tensor: str) -> str:
        if (dtype := self._find(tensor).dtype) not in FLOAT_DTYPES:
            raise StokerError(f"{tensor} is stored as {dtype}; supported: {', '.join(FLOAT_DTYPES)}")
        return dtype

    def encoding(self, projection: str) -> Encoding:
        suffix = ".weight_packed" if self.has(f"{projection}.weight_packed") else ".weight"
        dtype = self._find(projection + suffix).dtype
        kind = {(".weight_packed", "int32"): "int4", (".weight", "float8"): "fp8"}.get((suffix, dtype))
        if kind is None:
            return Encoding(self.dtype(f"{projection}.weight"))
        if self._quantisation is None or self._quantisation.kind != kind:
            raise StokerError(f"{projection} is stored as {kind}, which quantization_config does not declare")
        scale_suffix = ".weight_scale_inv" if self.has(f"{projection}.weight_scale_inv") else ".weight_scale"
        scale_dtype = self.dtype(projection + scale_suffix)
        has_one_scale = self._tensors[projection + scale_suffix].shape in ((), (1,))
        block = (WHOLE, WHOLE) if has_one_scale else self._quantisation.block
        return Encoding(dtype, suffix, scale_suffix, scale_dtype, block)

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def _find(self, tensor: str) -> StoredTensor:
        if tensor not in self._tensors:
            raise StokerError(f"the checkpoint has no tensor {tensor}")
        return self._tensors[tensor]
