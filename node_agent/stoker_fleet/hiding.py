"""What is shown in place of a secret."""

import zlib

HIDDEN = "[hidden]"


def fingerprint(secret: str) -> str:
    """Enough to tell that it changed, and too little to test a guess against."""
    return f"{HIDDEN} {zlib.crc32(secret.encode()) & 0xFFFF:04x}"
