"""The tensors that one rank allocates, and the parts of a checkpoint's tensors that fill them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from stoker_core.checkpoint.quantisation import WHOLE
from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError
from stoker_core.kv_format import DTYPE_BYTES, FLOAT_DTYPES
from stoker_core.parallel.storage import Encoding, Storage


class LayoutError(StokerError):
    """The model cannot be divided this way, though it can be in another."""


class Cut(NamedTuple):
    """A rectangle of a stored tensor, whose rows are all its axes but the last."""

    name: str
    shape: tuple[int, ...]  # that the whole tensor must have
    rows: range
    columns: range
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Held:
    """Its cuts fill it end to end. They are listed only on demand, since a large model has some 100,000."""

    shape: tuple[int, ...]
    dtype: str
    cuts: Callable[[], Iterable[Cut]]
    on_host: bool = False  # even where the rank has a GPU

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class HeldMatrix:
    data: Held
    scales: Held | None = None
    block: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Product:
    """Projections of one input, with their outputs side by side. They are one matrix where their storage allows."""

    matrices: tuple[HeldMatrix, ...]
    bias: Held | None = None


class Slice(NamedTuple):
    """A rank's part of one [out, in] projection."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range

    @classmethod
    def of_rows(cls, name: str, shape: tuple[int, int], rows: range | None = None) -> "Slice":
        return cls(name, shape, range(shape[0]) if rows is None else rows, range(shape[1]))

    @classmethod
    def of_columns(cls, name: str, shape: tuple[int, int], columns: range) -> "Slice":
        return cls(name, shape, range(shape[0]), columns)


class Manifest:
    def __init__(self, storage: Storage, cast: str | None) -> None:
        """Weights that are not quantised take the dtype `cast`, or with None keep the checkpoint's."""
        self.storage = storage
        self._cast = cast
        self.held: list[Held] = []

    def plain(self, shape: tuple[int, ...], stored_as: str, cuts: Callable[[], Iterable[Cut]]) -> Held:
        """`stored_as` names one of the tensors that it is cut from."""
        return self._hold(shape, self._cast or self.storage.dtype(stored_as), cuts)

    def vector(self, name: str, size: int, dtype: str | None = None) -> Held:
        cuts = [Cut(name, (size,), range(1), range(size))]
        return self._hold((size,), dtype or self._cast or self.storage.dtype(name), lambda: cuts)

    def table(self, name: str, shape: tuple[int, int], rows: range) -> Held:
        return self.plain((len(rows), shape[1]), name, lambda: [Cut(name, shape, rows, range(shape[1]))])

    def product(self, slices: Sequence[Slice], *, biased: bool = False) -> Product:
        groups = [slices] if self._can_fuse(slices) else [[each] for each in slices]
        matrices = tuple(self._matrix(group, [""], ()) for group in groups)
        if not biased:
            return Product(matrices)
        cuts = [Cut(f"{each.name}.bias", each.shape[:1], range(1), each.rows) for each in slices]
        return Product(matrices, self.plain((sum(len(each.rows) for each in slices),), cuts[0].name, lambda: cuts))

    def stack(self, slices: Sequence[Slice], experts: range) -> HeldMatrix:
        """In the slices' names, {} stands for an expert's number."""
        first = [each._replace(name=each.name.format(experts[0])) for each in slices]
        if not self._can_fuse(first):
            raise StokerError(f"{first[0].name} is quantised unlike its expert's up_proj, or in part of a block")
        return self._matrix(slices, experts, (len(experts),))

    def _can_fuse(self, slices: Sequence[Slice]) -> bool:
        encodings = {self.storage.encoding(each.name) for each in slices}
        scale_rows = _scale_rows(next(iter(encodings)), slices[0])
        if scale_rows < next(iter(encodings)).block[0] and any(len(each.rows) != scale_rows for each in slices):
            return False
        return len(encodings) == 1 and not any(len(each.rows) % scale_rows for each in slices[:-1])

    def _matrix(self, slices: Sequence[Slice], numbers: Sequence[object], leading: tuple[int, ...]) -> HeldMatrix:
        encoding = self.storage.encoding(slices[0].name.format(numbers[0]))

        def hold(suffix: str, dtype: str, block: tuple[int, int]) -> Held:
            cuts = [_in_blocks(each, suffix, block) for each in slices]

            def numbered() -> Iterator[Cut]:
                return (cut._replace(name=cut.name.format(number)) for number in numbers for cut in cuts)

            return self._hold((*leading, sum(len(cut.rows) for cut in cuts), len(cuts[0].columns)), dtype, numbered)

        if encoding.scale_suffix is None:
            return HeldMatrix(hold(encoding.suffix, self._cast or encoding.dtype, (1, 1)))
        return HeldMatrix(
            hold(encoding.suffix, encoding.dtype, (1, encoding.columns_per_element)),
            hold(encoding.scale_suffix, encoding.scale_dtype, encoding.block),
            (_scale_rows(encoding, slices[0]), encoding.block[1]),
        )

    def _hold(self, shape: tuple[int, ...], dtype: str, cuts: Callable[[], Iterable[Cut]]) -> Held:
        self.held.append(held := Held(shape, dtype, cuts))
        return held


def stored_for(cut: Cut, held: Held, tensors: Mapping[str, StoredTensor]) -> StoredTensor:
    """Raises `StokerError` unless the checkpoint has what the cut expects."""
    stored = tensors.get(cut.name)
    if stored is None:
        raise StokerError(f"the checkpoint has no tensor {cut.name}")
    dtypes = FLOAT_DTYPES if held.dtype in FLOAT_DTYPES else (held.dtype,)
    if stored.dtype not in dtypes:
        raise StokerError(f"{cut.name} is stored as {stored.dtype}; supported: {', '.join(dtypes)}")
    if stored.shape != cut.shape and not prod(stored.shape) == prod(cut.shape) == 1:
        raise StokerError(f"{cut.name} has the shape {list(stored.shape)}, but config.json implies {list(cut.shape)}")
    return stored


def _scale_rows(encoding: Encoding, first: Slice) -> int:
    return len(first.rows) if encoding.block[0] == WHOLE else encoding.block[0]


def _in_blocks(part: Slice, suffix: str, block: tuple[int, int]) -> Cut:
    """The same part of a tensor that has one element for each block of weights."""
    spans = []
    for span, side in zip((part.rows, part.columns), block, strict=True):
        if side != WHOLE and span.start % side:
            raise LayoutError(f"it would cut {part.name.format('N')} inside a quantisation block of {side}")
        spans.append(range(span.start // side, -(-span.stop // side)))
    shape = tuple(-(-size // side) for size, side in zip(part.shape, block, strict=True))
    return Cut(part.name + suffix, shape, spans[0], spans[1])
