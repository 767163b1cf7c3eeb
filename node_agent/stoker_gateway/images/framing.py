"""How each family of models wants a picture sized and cut, and what stands for it in the prompt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import msgspec
import PIL.Image
from msgspec import Meta, Struct
from PIL.Image import Image as Picture
from PIL.Image import Resampling

from stoker_core.checkpoint.hub import PREPROCESSOR_FILE
from stoker_core.checkpoint.vision import KIMI_PATCHES, KIMI_SIDE_PATCHES
from stoker_core.errors import StokerError
from stoker_core.images import Patching

_LOW_DETAIL_PIXELS = 512
_MAX_TILED_PIXELS = 4096
_USUAL_TILES = 4  # along the longer side, in every published Idefics3
_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Framed:
    frames: list[Picture]  # each takes one pass of the tower
    texts: list[str]  # before each frame's tokens, and after the last's


class Framing(Protocol):
    def token_count(self, size: Size, low_detail: bool) -> int:
        """Of all its frames."""

    def frame(self, picture: Picture, low_detail: bool) -> Framed: ...


def framing_for(patching: Patching, files: Mapping[str, str]) -> Framing:
    if not patching.tile_pixels:
        return WholeFraming(patching)
    try:
        return TiledFraming(patching, msgspec.json.decode(files.get(PREPROCESSOR_FILE, "{}"), type=Tiling))
    except ValueError as error:
        raise StokerError(f"{PREPROCESSOR_FILE} is not supported: {error}") from error


class WholeFraming:
    """Kimi K2.5's: one frame in the picture's own shape, never enlarged, and padded with black to whole tokens."""

    def __init__(self, patching: Patching) -> None:
        self._patching = patching

    def token_count(self, size: Size, low_detail: bool) -> int:
        return self._patching.token_count(*self._padded(self._shrunk(size, low_detail)))

    def frame(self, picture: Picture, low_detail: bool) -> Framed:
        size = self._shrunk(picture.size, low_detail)
        frame = PIL.Image.new("RGB", self._padded(size))
        frame.paste(picture.resize(size, Resampling.BICUBIC))
        return Framed([frame], ["", ""])

    def _shrunk(self, size: Size, low_detail: bool) -> Size:
        (width, height), patch_pixels = size, self._patching.token_pixels // 2
        most_pixels = _LOW_DETAIL_PIXELS if low_detail else KIMI_SIDE_PATCHES * patch_pixels
        patches = max(1, width // patch_pixels) * max(1, height // patch_pixels)
        scale = min(1.0, math.sqrt(KIMI_PATCHES / patches), most_pixels / max(size))
        return max(1, int(width * scale)), max(1, int(height * scale))

    def _padded(self, size: Size) -> Size:
        return _rounded_up(size[0], self._patching.token_pixels), _rounded_up(size[1], self._patching.token_pixels)


class _Edge(Struct):
    longest_edge: Annotated[int, Meta(gt=0)]


_Half = Annotated[float, Meta(ge=0.5, le=0.5)]


class Tiling(Struct):
    """An Idefics3's `preprocessor_config.json`. The tower scales pixels itself, and in only one way."""

    size: _Edge | None = None
    do_image_splitting: bool = True
    resample: Resampling = Resampling.LANCZOS
    image_mean: tuple[_Half, ...] = ()
    image_std: tuple[_Half, ...] = ()
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class TiledFraming:
    """Idefics3's: the picture is stretched over a grid of square tiles, which an overview of it follows."""

    def __init__(self, patching: Patching, tiling: Tiling) -> None:
        self._tile_pixels, self._tile_tokens = patching.tile_pixels, patching.max_tokens
        self._longest_pixels = tiling.size.longest_edge if tiling.size else _USUAL_TILES * patching.tile_pixels
        self._tiling = tiling

    def token_count(self, size: Size, low_detail: bool) -> int:
        tiles = math.prod(self._grid(self._scaled(size), low_detail))
        return (tiles + (tiles > 1)) * self._tile_tokens

    def frame(self, picture: Picture, low_detail: bool) -> Framed:
        side, resample = self._tile_pixels, self._tiling.resample
        picture = picture.resize(self._scaled(picture.size), resample)
        columns, rows = self._grid(picture.size, low_detail)
        picture = picture.resize((columns * side, rows * side), resample)
        if columns == rows == 1:
            return Framed([picture], [_AROUND + _OVERVIEW, _AROUND])
        frames, texts = [], []
        for row in range(rows):
            for column in range(columns):
                frames.append(picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                texts.append(("\n" if row and not column else "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>")
        overview = picture.resize((side, side), resample)
        return Framed([*frames, overview], [*texts, "\n\n" + _AROUND + _OVERVIEW, _AROUND])

    def _scaled(self, size: Size) -> Size:
        shorter = _rounded_up(_shorter_side(size, self._longest_pixels), 2)
        size = _shaped_like(size, self._longest_pixels, max(1, shorter))
        if self._longest_pixels <= _MAX_TILED_PIXELS:
            return size
        return _shaped_like(size, _MAX_TILED_PIXELS, max(1, _shorter_side(size, _MAX_TILED_PIXELS)))

    def _grid(self, size: Size, low_detail: bool) -> Size:
        if low_detail or not self._tiling.do_image_splitting:
            return 1, 1
        tiles = math.ceil(max(size) / self._tile_pixels)
        shorter = _shorter_side(size, tiles * self._tile_pixels)
        return _shaped_like(size, tiles, max(1, math.ceil(shorter / self._tile_pixels)))


def _shorter_side(size: Size, longer: int) -> int:
    """Once the longer is this long. It rounds as the model's own processor does, which may be a pixel short."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _shaped_like(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit
