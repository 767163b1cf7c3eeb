"""Makes a fleet's certificate authority and its hosts' certificates, all as PEM. Import it late: it loads slowly."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from stoker_core.errors import StokerError

CA_DAYS = 3650
HOST_DAYS = 825  # the longest that macOS accepts
_BACKDATED = timedelta(hours=1)  # for hosts whose clocks are behind
_PEM = serialization.Encoding.PEM


class Pair(NamedTuple):
    certificate: bytes
    key: bytes


def make_ca(fleet_name: str, days: float = CA_DAYS) -> Pair:
    key, name = _new_key(), _name(f"Stoker CA of {fleet_name}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # certificates and CRLs
    builder = _builder(name, name, key.public_key(), days).add_extension(x509.BasicConstraints(True, 0), True)
    return Pair(builder.add_extension(usage, True).sign(key, hashes.SHA256()).public_bytes(_PEM), _key_pem(key))


def make_request() -> tuple[bytes, bytes]:
    """A signing request, and its key, which need never leave the host."""
    key = _new_key()
    request = x509.CertificateSigningRequestBuilder(_name("Stoker host")).sign(key, hashes.SHA256())
    return request.public_bytes(_PEM), _key_pem(key)


def sign_request(ca: Pair, request: bytes, hosts: Iterable[str], days: float = HOST_DAYS) -> bytes:
    """Only the key is taken from the request: the signer says which names and addresses it is for."""
    try:
        parsed, issuer = x509.load_pem_x509_csr(request), x509.load_pem_x509_certificate(ca.certificate)
        key = serialization.load_pem_private_key(ca.key, None)
        names = [_alternative_name(host) for host in dict.fromkeys(hosts)]
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise ValueError("the CA's key is neither EC nor RSA")
        if key.public_key() != issuer.public_key():
            raise ValueError("the CA's key is not that of its certificate")
        if not (parsed.is_signature_valid and names):
            raise ValueError("the request's signature is wrong" if names else "it would be for no host")
        builder = _builder(_name(str(names[0].value)), issuer.subject, parsed.public_key(), days)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise StokerError(f"cannot make a certificate: {error}") from error
    builder = (
        builder.add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(x509.SubjectAlternativeName(names), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), False)
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def make_host(ca: Pair, hosts: Iterable[str], days: float = HOST_DAYS) -> Pair:
    request, key = make_request()
    return Pair(sign_request(ca, request, hosts, days), key)


def expiry_of(certificates: bytes) -> datetime:
    """Of the first. Raises `ValueError`."""
    return x509.load_pem_x509_certificate(certificates).not_valid_after_utc


def der_of(certificates: bytes) -> bytes:
    """Of the first, whatever text is around it. Raises `ValueError`."""
    return x509.load_pem_x509_certificate(certificates).public_bytes(serialization.Encoding.DER)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text.encode()[:64].decode(errors="ignore"))])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    end = now + timedelta(days)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(min(now, end) - _BACKDATED)
        .not_valid_after(end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
    )
