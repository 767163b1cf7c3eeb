"""An operator's own prompt, to try the fleet with."""

from typing import Annotated

from msgspec import Meta, Struct

OPERATOR_TENANT = "operator"
MAX_PROMPT_CHARS = 32_768
MAX_TRIAL_TOKENS = 4096
TRIAL_PATIENCE_S = 120.0  # for each token


class Trial(Struct, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(max_length=4096)]
    prompt: Annotated[str, Meta(min_length=1, max_length=MAX_PROMPT_CHARS)]
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_TRIAL_TOKENS)] = 128
    raw: bool = False  # text to continue, with no chat template
    version: Annotated[str, Meta(max_length=128)] | None = None  # of the model; refused if no worker has it


class TrialDelta(Struct, frozen=True):
    request_id: str
    text: str  # empty in the first, which comes before the request has a worker
    finish_reason: str | None = None  # on the last, unless that has an `error`
    error: str | None = None
