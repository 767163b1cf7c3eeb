"""An image in a prompt, as a gateway sends it to a worker."""

from collections.abc import Sequence

from msgspec import Struct

MAX_PACKED_BYTES = 56 * 2**20  # of one request's images, so that it fits in a message


class Image(Struct, frozen=True):
    """What the vision tower takes in one pass: a whole picture, or one tile of it."""

    start: int  # the position of its first token
    digest: bytes  # of all that decides its embeddings
    token_count: int = 0
    height: int = 0
    width: int = 0
    packed: bytes = b""  # by `stoker_core.pixels`

    @property
    def end(self) -> int:
        return self.start + self.token_count


class Patching(Struct, frozen=True):
    """The images that a model takes. Each token stands for one square of an image, row by row."""

    token_id: int  # the placeholder, whose embeddings are replaced
    token_pixels: int  # the side of that square
    max_tokens: int  # of one image
    tile_pixels: int = 0  # the side of every image, or 0 if they may have any shape

    def token_count(self, height: int, width: int) -> int:
        return (height // self.token_pixels) * (width // self.token_pixels)


def images_within(images: Sequence[Image], start: int, end: int) -> tuple[Image, ...]:
    """Those with a token at one of these positions."""
    return tuple(image for image in images if image.start < end and start < image.end)


def images_problem(images: Sequence[Image], prompt_length: int, patching: Patching | None) -> str | None:
    """Why a worker cannot take them."""
    free_from = 0
    for image in images:
        if patching is None:
            return "this model takes no images"
        if not free_from <= image.start < image.end < prompt_length:  # its last token may be planned as a stream's
            return "images must lie in the prompt, in order, and before its last token"
        is_tile = image.height == image.width == patching.tile_pixels
        fits = image.height > 0 and image.token_count == patching.token_count(image.height, image.width)
        if not fits or image.token_count > patching.max_tokens or (patching.tile_pixels and not is_tile):
            return f"this model takes no image of {image.width}x{image.height} pixels as {image.token_count} tokens"
        free_from = image.end
    return None
