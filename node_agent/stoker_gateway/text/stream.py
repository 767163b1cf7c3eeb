"""Turns one request's tokens into text as they arrive."""

import codecs
from collections.abc import Collection, Sequence

from stoker_gateway.text.codec import TextCodec
from stoker_gateway.text.stops import StopFilter

_REPLACE_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class TextStream:
    """Decodes bytes, not token windows, so it holds at most an unfinished character and an unfinished stop string."""

    def __init__(
        self,
        codec: TextCodec,
        prompt_token_ids: Sequence[int],
        stop: Sequence[str],
        shown_token_ids: Collection[int] = (),
    ) -> None:
        """Special tokens are no text, but for `shown_token_ids`."""
        self._codec = codec
        hidden = codec.special_token_ids
        self._hidden_token_ids = hidden.difference(shown_token_ids) if shown_token_ids else hidden
        self._stops = StopFilter(stop)
        # Sentencepiece writes a replacement character for each bad byte; byte-level BPE, for each bad sequence.
        self._replaces_each_byte = codec.spelling.byte_fallback
        self._utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape" if self._replaces_each_byte else "replace")
        # The space that a sentencepiece decoder drops is the first of the whole text, which is usually the prompt's.
        self._drops_next_space = codec.spelling.drops_first_space and not any(map(self._text_bytes, prompt_token_ids))

    @property
    def stopped(self) -> bool:
        """A stop string matched. The text ends before it, and later tokens add nothing."""
        return self._stops.stopped

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Return the text that is safe to send now."""
        data = self._text_bytes(token_id)
        if self._drops_next_space and data:
            self._drops_next_space = False
            data = data.removeprefix(b" ")
        text = self._decode(data, final=False)
        return self._stops.push(text) if may_stop else text

    def flush(self) -> str:
        """Return what was held back, once the output has ended. A cut-off character becomes U+FFFD."""
        return self._stops.push(self._decode(b"", final=True)) + self._stops.flush()

    def _text_bytes(self, token_id: int) -> bytes:
        return b"" if token_id in self._hidden_token_ids else self._codec.token_bytes(token_id)

    def _decode(self, data: bytes, *, final: bool) -> str:
        text = self._utf8.decode(data, final)
        return text.translate(_REPLACE_ESCAPED_BYTES) if self._replaces_each_byte else text
