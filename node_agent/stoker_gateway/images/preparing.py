"""Turns files into what a worker takes, and remembers them, since each turn of a chat brings its images again."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from stoker_core.images import MAX_PACKED_BYTES, Image, Patching
from stoker_core.pixels import pack
from stoker_core.recent import Recent
from stoker_gateway.backend import ImageUrl
from stoker_gateway.images.decoding import decode, measure
from stoker_gateway.images.errors import refusal
from stoker_gateway.images.framing import Framed, Framing
from stoker_gateway.refusals import too_long

MAX_REQUEST_PIXELS = 320_000_000
KEPT_BYTES = 256 * 2**20
_ENTRY_BYTES = 4096  # counted for each, so that tiny images are not kept without end


@dataclass(frozen=True)
class Prepared:
    frames: list[Image]  # not yet placed in a prompt
    texts: list[str]  # around them

    @property
    def size_bytes(self) -> int:
        return sum(len(frame.packed) for frame in self.frames)


class Preparer:
    """For one version of a model. Safe to share between threads."""

    def __init__(self, patching: Patching, framing: Framing) -> None:
        self.patching, self._framing = patching, framing
        self._kept = Recent[Prepared](KEPT_BYTES)

    def prepare(self, files: Sequence[tuple[ImageUrl, bytes]], tenant: str, limit_tokens: int) -> list[Prepared]:
        """Blocks, but lets other threads run."""
        self._refuse_by_headers(files, limit_tokens)
        prepared, size_bytes = [], 0
        for image, file in files:
            prepared.append(self._prepare(image, file, tenant))
            size_bytes += prepared[-1].size_bytes
            if size_bytes > MAX_PACKED_BYTES:
                cause = f"takes this request's images past {MAX_PACKED_BYTES:,} bytes, once resized and packed"
                raise refusal(image.param, "image_too_large", f'{cause}; send fewer, or with `detail` "low"')
        return prepared

    def _refuse_by_headers(self, files: Sequence[tuple[ImageUrl, bytes]], limit_tokens: int) -> None:
        pixels = tokens = 0
        for image, file in files:
            width, height = measure(file, image.param)
            pixels += width * height
            tokens += self._framing.token_count((width, height), image.low_detail)
            if pixels > MAX_REQUEST_PIXELS:
                raise refusal(image.param, "image_too_large", f"takes this request past {MAX_REQUEST_PIXELS:,} pixels")
            if tokens > limit_tokens:
                raise too_long(f"its images alone take more than the {limit_tokens} tokens that fit", image.param)

    def _prepare(self, image: ImageUrl, file: bytes, tenant: str) -> Prepared:
        # Tenants share nothing, or the time of an answer would tell one what another has sent.
        key = _digest(tenant, image.low_detail, hashlib.sha256(file).digest())
        if kept := self._kept.get(key):
            return kept
        picture = decode(file, image.param)
        content = _digest(tenant, picture.size, hashlib.sha256(picture.tobytes()).digest())
        prepared = self._packed(self._framing.frame(picture, image.low_detail), content)
        self._kept.put(key, prepared, prepared.size_bytes + _ENTRY_BYTES)
        return prepared

    def _packed(self, framed: Framed, content: bytes) -> Prepared:
        """A digest covers the frame's own pixels too, since the settings that made them may change."""
        frames = []
        for frame in framed.frames:
            pixels, (width, height) = np.asarray(frame), frame.size
            digest = _digest(content, frame.size, hashlib.sha256(pixels.data).digest())
            frames.append(Image(0, digest, self.patching.token_count(height, width), height, width, pack(pixels)))
        return Prepared(frames, framed.texts)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()
