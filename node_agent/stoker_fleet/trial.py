"""An operator's own prompt, to try the fleet with."""

from typing import Annotated

from msgspec import Meta, Struct


class Trial(Struct, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(max_length=4096)]
    prompt: Annotated[str, Meta(min_length=1, max_length=32_768)]
    max_tokens: Annotated[int, Meta(ge=1, le=4096)] = 128


class TrialDelta(Struct, frozen=True):
    request_id: str
    text: str
