"""From a file to a picture. Its size is read and judged before any pixel is decoded."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.Image import Image as Picture

from stoker_gateway.backend import RequestError
from stoker_gateway.images.errors import refusal

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 52_000_000  # a phone's 50-megapixel photograph
MAX_SIDE_PIXELS = 32_768
_MAX_JPEG_SCANS = 256  # each is a pass over the whole picture, and may take only a few bytes
_START_OF_SCAN = b"\xff\xda"
_LIMITS = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE_PIXELS:,} a side"

warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # what it warns of is refused here


def measure(file: bytes, param: str) -> tuple[int, int]:
    """Width and height, as stored."""
    with _opened(file, param) as picture:
        return picture.size


def decode(file: bytes, param: str) -> Picture:
    """RGB and upright, on white where it is transparent. Of an animation, the first frame."""
    with _opened(file, param) as picture:
        PIL.ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
            return PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8)).convert("RGB")
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        white = PIL.Image.new("RGBA", picture.size, "white")
        return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


@contextmanager
def _opened(file: bytes, param: str) -> Iterator[Picture]:
    try:
        with PIL.Image.open(io.BytesIO(file), formats=FORMATS) as picture:
            width, height = picture.size
            if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
                raise refusal(param, "image_too_large", f"has {width}x{height} pixels; {_LIMITS}")
            if picture.format in ("JPEG", "MPO") and file.count(_START_OF_SCAN) > _MAX_JPEG_SCANS:
                raise refusal(param, "image_too_large", f"has more than {_MAX_JPEG_SCANS} JPEG scans")
            yield picture
    except RequestError:
        raise
    except PIL.Image.DecompressionBombError:
        raise refusal(param, "image_too_large", f"has too many pixels; {_LIMITS}") from None
    except PIL.UnidentifiedImageError:
        raise refusal(param, "invalid_image", "is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # each of Pillow's formats fails in ways of its own
        raise refusal(param, "invalid_image", f"is damaged: {str(error)[:200] or type(error).__name__}") from None
