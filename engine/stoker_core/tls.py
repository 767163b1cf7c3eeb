"""TLS between hosts: each proves its name with a certificate from the fleet's own authority."""

import logging
import os
import ssl
from contextlib import suppress

import msgspec
from msgspec import Struct

from stoker_core.errors import StokerError

log = logging.getLogger(__name__)

TLS_VARIABLE = "STOKER_TLS"  # how a child process gets its agent's `TlsFiles`, as JSON; empty without TLS

_NOT_OURS = "its certificate is not signed by the fleet's CA"
_VERIFY_FAILURES = {  # by OpenSSL's X509_V_ERR codes
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _NOT_OURS),
    9: "its certificate is not valid yet; check both clocks",
    10: "its certificate, or the CA's, has expired",
    **dict.fromkeys((62, 64), "its certificate is for another name or address"),
}


class TlsFiles(Struct, frozen=True, forbid_unknown_fields=True):
    """All in PEM. A host that runs no agent needs only the first."""

    ca_file: str
    cert_file: str
    key_file: str


def inherited_tls() -> TlsFiles | None:
    """Of a process that an agent started."""
    text = os.environ.get(TLS_VARIABLE)
    return msgspec.json.decode(text, type=TlsFiles) if text else None


def client_context(ca_file: str) -> ssl.SSLContext:
    """Trusts that authority alone, and checks names."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise StokerError(f"{ca_file} holds no certificate in PEM") from error
    except OSError as error:
        raise StokerError(f"cannot read the fleet's CA from {ca_file}: {error.strerror}") from error


def server_context(files: TlsFiles) -> ssl.SSLContext:
    """A certificate that is renewed on disk is used from the next connection on."""
    stamps, first = _stamps(files), _load(files)
    current = first

    def use_newest(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        nonlocal stamps, current
        if (now := _stamps(files)) != stamps:
            stamps = now
            try:
                current = _load(files)
            except StokerError as error:  # perhaps only one of the two is replaced yet
                log.warning("keeping the certificate in use: %s", error)
        connection.context = current

    first.sni_callback = use_newest  # called even for a client that names no server
    return first


def describe_tls_failure(error: BaseException) -> str | None:
    """None if it is about something else."""
    cause = getattr(error, "certificate_error", error)  # as aiohttp wraps it
    if isinstance(cause, ssl.SSLCertVerificationError):
        return _VERIFY_FAILURES.get(cause.verify_code, f"its certificate is refused: {cause.verify_message}")
    if isinstance(cause, ssl.SSLError):
        return "the TLS handshake failed; does its fleet file have [tls]?"
    return None


def _stamps(files: TlsFiles) -> list[tuple[int, int]]:
    with suppress(OSError):
        return [(stat.st_ino, stat.st_mtime_ns) for stat in map(os.stat, (files.cert_file, files.key_file))]
    return []


def _load(files: TlsFiles) -> ssl.SSLContext:
    context, pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), f"{files.cert_file} and {files.key_file}"
    try:
        context.load_cert_chain(files.cert_file, files.key_file, password="")  # or OpenSSL would ask for one
    except ssl.SSLError as error:
        raise StokerError(f"{pair} are not a certificate and its key, in PEM and with no password") from error
    except OSError as error:
        raise StokerError(f"cannot read {pair}: {error.strerror}") from error
    return context
