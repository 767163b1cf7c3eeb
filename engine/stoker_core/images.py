"""An image in a prompt, as a gateway sends it to a worker."""

from msgspec import Struct


class Image(Struct, frozen=True):
    start: int  # the position of its first token
    digest: bytes  # of all that decides its embeddings
