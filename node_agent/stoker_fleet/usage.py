"""What each key has used, and how that reaches the lead."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.client.agent_link import AgentLink

CREDIT_PATH = "/v1/usage/credit"
MAX_CREDIT_ROWS = 1000
MAX_CREDIT_BYTES = 2**20  # of any body that an agent takes

Count = Annotated[int, Meta(ge=0, le=2**50)]
Label = Annotated[str, Meta(max_length=4096)]


class Use(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Of one request, or of any number with the same labels and minute."""

    at: Annotated[float, Meta(ge=0, le=2**40)]  # Unix time
    key: Label  # its id; "" without one
    tenant: Label
    model: Label  # its name, never an alias
    requests: Count = 0
    input_tokens: Count = 0  # the cached ones included
    cached_tokens: Count = 0
    output_tokens: Count = 0
    affinity_requests: Count = 0  # those that named a session
    queued_requests: Count = 0  # those that came through the queue
    limited_requests: Count = 0  # refused by a rate limit, and not among `requests`


class Credit(Struct, frozen=True, forbid_unknown_fields=True):
    """The lead keeps each source's highest serial, and ignores a credit that is not above it.

    So a source has one credit under way at a time, and sends it unchanged until the lead has taken it.
    """

    source: Annotated[str, Meta(min_length=1, max_length=200)]  # must change if its serials ever start again
    serial: Annotated[int, Meta(ge=1, le=2**62)]
    uses: Annotated[list[Use], Meta(max_length=MAX_CREDIT_ROWS)]


async def send_credit(lead: AgentLink, credit: Credit) -> None:
    """Returns once it is on the lead's disk, by this call or an earlier one. After a `StokerError`, send it again."""
    await lead.post(CREDIT_PATH, credit)
