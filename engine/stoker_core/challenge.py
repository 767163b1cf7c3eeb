"""Proving the fleet's token on a bare socket. On a fleet with TLS, the token itself must never travel on one.

There, the listening end first sends random bytes, and is answered with their HMAC under the token. What follows is
neither encrypted nor signed, which is why these sockets are confined to `trusted_networks`.
"""

import asyncio
import hmac
import secrets
import socket

from stoker_core.tls import inherited_tls

CHALLENGE_BYTES = 32


def challenge_bytes() -> int:
    """How many the connecting end must read before it speaks."""
    return CHALLENGE_BYTES if inherited_tls() else 0


def proof(token: str, challenge: bytes | bytearray) -> str:
    return hmac.digest(token.encode(), b"challenge" + challenge, "sha256").hex() if challenge else token


async def send_challenge(connection: socket.socket, token: str) -> str:
    """Returns what the other end must say."""
    if challenge := secrets.token_bytes(challenge_bytes()):
        await asyncio.get_running_loop().sock_sendall(connection, challenge)
    return proof(token, challenge)
