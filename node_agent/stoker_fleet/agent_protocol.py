"""The version of what agents say to each other, to gateways and to consoles.

A release that only adds fields and routes keeps the number. One that an older reader would misread raises it.
"""

import msgspec

AGENT_PROTOCOL = 1


class _Versioned(msgspec.Struct):
    protocol: int = 1  # releases from before the field


def check_protocol(status: bytes | str) -> None:
    """Before a status is decoded, since one of another version may have any shape."""
    theirs = msgspec.json.decode(status, type=_Versioned).protocol
    if theirs != AGENT_PROTOCOL:
        older = "this Stoker" if theirs > AGENT_PROTOCOL else "that agent"
        versions = f"it speaks version {theirs} of the agents' protocol, and this Stoker version {AGENT_PROTOCOL}"
        raise msgspec.DecodeError(f"{versions}: upgrade {older}")
