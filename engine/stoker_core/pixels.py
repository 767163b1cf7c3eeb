"""Pixels on their way to a worker, without loss: each row as its difference from the one above, deflated."""

import zlib

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, RGB]


def pack(pixels: Pixels) -> bytes:
    differences = pixels.copy()
    differences[1:] -= pixels[:-1]
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)  # looking for more than runs is slow, and gains little here
    return deflater.compress(differences.data) + deflater.flush()


def unpack(packed: bytes, height: int, width: int) -> Pixels:
    data = bytearray(zlib.decompressobj().decompress(packed, height * width * 3))
    pixels = np.frombuffer(data, np.uint8).reshape(height, width, 3)
    for row in range(1, height):  # several times as fast as `cumsum` along this axis
        pixels[row] += pixels[row - 1]
    return pixels
