"""This host's certificates, and the ports that only a firewall can guard."""

import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from stoker_console.doctor.finding import Finding, Verdict
from stoker_core.errors import StokerError
from stoker_core.tls import TlsFiles, client_context, describe_tls_failure, server_context
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port, host_of
from stoker_fleet.fleet_file.exposure import UNGUARDED_PORTS, exposures, trusted_networks

WARNING_DAYS = 30
_RENEW = "replace this host's cert_file and key_file; see docs/security.md"
_SSH_PORT = 22


def check_exposure(fleet: FleetConfig | None) -> Iterator[Finding]:
    if fleet is None:
        return
    problems = list(exposures(fleet))
    for problem in problems:
        yield Finding("exposure", Verdict.WARNING, problem, "add that, then set version = 2; see docs/security.md")
    if not problems and any(host_of(node) != "localhost" for node in fleet.nodes):
        rules = "`stoker doctor --firewall` prints the rules that keep others out"
        yield Finding("exposure", Verdict.OK, f"{UNGUARDED_PORTS} trust {', '.join(fleet.trusted_networks)}; {rules}")


def check_certificates(fleet: FleetConfig | None, here: list[NodeEntry]) -> Iterator[Finding]:
    if fleet is None or fleet.tls is None:
        return
    from stoker_fleet.certificates import expiry_of

    try:
        client_context(fleet.tls.ca_file)
        for host in {host_and_port(node.url)[0] for node in here}:
            _shake_hands(fleet.tls, host)
    except (StokerError, ssl.SSLError) as error:
        reason = describe_tls_failure(error)
        yield Finding("TLS", Verdict.FAILED, f"this host would be refused: {reason}" if reason else str(error), _RENEW)
        return
    fixes = {fleet.tls.ca_file: "give every host a new CA and certificate; see docs/security.md"}
    for file, fix in (fixes | ({fleet.tls.cert_file: _RENEW} if here else {})).items():
        expiry = expiry_of(Path(file).read_bytes())
        days, detail = (expiry - datetime.now(UTC)).days, f"{file} is valid until {expiry:%Y-%m-%d}"
        if days < WARNING_DAYS:
            yield Finding("TLS", Verdict.FAILED if days < 0 else Verdict.WARNING, detail, fix)
        else:
            yield Finding("TLS", Verdict.OK, detail)


def firewall_rules(fleet: FleetConfig, here: list[NodeEntry]) -> str:
    """For `nft -f`. Mooncake, NCCL and gloo choose their own ports, so it lists those that stay open instead."""
    if not (networks := trusted_networks(fleet)):
        raise StokerError("the fleet file has no trusted_networks to make rules for")
    urls = [url for node in here or fleet.nodes for url in (node.url, node.gateway and node.gateway.url) if url]
    ports = sorted({_SSH_PORT, *(host_and_port(url)[1] for url in urls)})
    rules = [
        "type filter hook input priority filter; policy accept;",
        'iifname "lo" accept',
        "ct state established,related accept",
        *(f"{'ip' if each.version == 4 else 'ip6'} saddr {each} accept" for each in networks),
        f"tcp dport {{ {', '.join(map(str, ports))} }} accept  # ssh, agents and gateways: add this host's others",
        "meta l4proto tcp drop",
    ]
    head = ["table inet stoker", "delete table inet stoker", "table inet stoker {", "    chain input {"]
    return "\n".join([*head, *(f"        {rule}" for rule in rules), "    }", "}"])


def _shake_hands(files: TlsFiles, host: str) -> None:
    """In memory, as another host would over the network. Raises `ssl.SSLError`."""
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context(files.ca_file).wrap_bio(to_client, to_server, server_hostname=host)
    server = server_context(files).wrap_bio(to_server, to_client, server_side=True)
    for end in (client, server) * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
