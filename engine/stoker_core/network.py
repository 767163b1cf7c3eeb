"""Addresses and listening sockets."""

import errno
import ipaddress
import socket

from stoker_core.errors import StokerError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def http_url(host: str, port: int, secure: bool = False) -> str:
    scheme = "https" if secure else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(host: str, port: int = 0) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        return socket.create_server((host, port), family=family_of(host), backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StokerError(f"port {port} on {host} is already in use") from error
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise StokerError(f"cannot listen on {host} port {port}: {reason}") from error


def fill(connection: socket.socket, buffer: memoryview) -> None:
    """Blocks until all of it has arrived."""
    while buffer:
        if not (count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the peer closed the connection")
        buffer = buffer[count:]
