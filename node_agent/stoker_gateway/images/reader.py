"""Reads the chats with images that are sent to one version of a model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from stoker_core.errors import StokerError
from stoker_core.images import Image, Patching
from stoker_gateway.backend import Chat
from stoker_gateway.images.errors import refusal
from stoker_gateway.images.placing import place
from stoker_gateway.images.sources import Fetcher, inline_file, is_inline
from stoker_gateway.text.codec import TextCodec

if TYPE_CHECKING:
    from stoker_gateway.images.preparing import Preparer


class ImageReader:
    """Building one never fails: a model whose images cannot be read still serves text."""

    def __init__(
        self, patching: Patching | None = None, files: Mapping[str, str] = {}, hosts: Sequence[str] = ()
    ) -> None:
        self._hosts = hosts
        self._preparer: Preparer | None = None
        self._problem = "this model takes only text"
        if patching is None:
            return
        from stoker_gateway.images import framing, preparing  # Pillow and NumPy would slow every gateway's start

        try:
            self._preparer = preparing.Preparer(patching, framing.framing_for(patching, files))
        except StokerError as error:
            self._problem = f"this model's {error}"

    async def fetch(self, chat: Chat) -> dict[str, bytes]:
        """The files of its remote images, by URL."""
        if self._preparer is None:
            raise refusal(chat.images[0].param, "images_not_supported", f"cannot be read: {self._problem}")
        return await Fetcher(self._hosts).fetch([image for image in chat.images if not is_inline(image)])

    def encode(
        self, chat: Chat, fetched: Mapping[str, bytes], codec: TextCodec, tenant: str, limit_tokens: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Blocks, but lets other threads run. `fetched` is what `fetch` gave."""
        assert self._preparer
        token_id = self._preparer.patching.token_id
        if token_id not in codec.encode_rendered(codec.token_bytes(token_id).decode(errors="replace")):
            cause = f"cannot be read: this model's tokenizer lacks the placeholder, token {token_id}"
            raise refusal(chat.images[0].param, "images_not_supported", cause)
        files = [(image, inline_file(image) if is_inline(image) else fetched[image.url]) for image in chat.images]
        return place(chat, self._preparer.prepare(files, tenant, limit_tokens), codec, token_id, limit_tokens)
