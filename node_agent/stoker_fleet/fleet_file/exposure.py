"""What a fleet file leaves open to the network. Version 2 refuses it, and version 1 is warned."""

import ipaddress
from collections.abc import Iterator

from stoker_core.network import is_loopback
from stoker_fleet.config import FleetConfig, host_and_port

GUARDED_VERSION = 2
UNGUARDED_PORTS = "KV transfers, Mooncake, NCCL, gloo and torch's store"

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def check_exposure(fleet: FleetConfig) -> None:
    """Raises `ValueError`."""
    for node in fleet.nodes:
        if fleet.tls and not is_secure(node.url):
            raise ValueError(f"node {node.id}: with [tls], its url must begin with https://")
        if not fleet.tls and any(map(is_secure, (node.url, node.gateway.url if node.gateway else ""))):
            raise ValueError(f"node {node.id}: an https:// url needs [tls], with ca_file, cert_file and key_file")
    if (problems := list(exposures(fleet))) and fleet.version >= GUARDED_VERSION:
        raise ValueError(problems[0])


def exposures(fleet: FleetConfig) -> Iterator[str]:
    """Names are not looked up here: each agent checks the address that it has bound."""
    networks = trusted_networks(fleet)
    hosts = {f"node {node.id}": host_and_port(node.url)[0] for node in fleet.nodes}
    hosts = {owner: host for owner, host in hosts.items() if not is_loopback(host)}
    if hosts and not fleet.tls:
        yield f"{next(iter(hosts))} listens beyond loopback, so it needs [tls] and an https:// url to hide the token"
    gateways = {node.id: node.gateway.url for node in fleet.nodes if node.gateway and not is_secure(node.gateway.url)}
    if plain := [node_id for node_id, url in gateways.items() if not is_loopback(host_and_port(url)[0])]:
        yield f"the gateway of {plain[0]} listens beyond loopback, so it needs an https:// url to hide keys and prompts"
    if fleet.cluster_cache:
        hosts["cluster_cache.master"] = host_and_port(f"http://{fleet.cluster_cache.master}")[0]
    if outside := [owner for owner, host in hosts.items() if not may_be_trusted(host, networks)]:
        yield untrusted(outside[0], hosts[outside[0]])


def untrusted(owner: str, host: str) -> str:
    return (
        f"{owner} is at {host}, which trusted_networks does not cover; {UNGUARDED_PORTS} are not encrypted, "
        'so name the private network that they use, as in trusted_networks = ["10.0.0.0/24"]'
    )


def trusted_networks(fleet: FleetConfig) -> list[Network]:
    """Raises `ValueError`."""
    try:
        networks = [ipaddress.ip_network(text) for text in fleet.trusted_networks]
    except ValueError as error:
        raise ValueError(f"trusted_networks: {error}; each is of the form 10.0.0.0/24") from None
    if any(network.prefixlen == 0 or "%" in str(network) for network in networks):
        raise ValueError("trusted_networks: each must be one network, with no %zone, and not the whole internet")
    return networks


def may_be_trusted(host: str, networks: list[Network]) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return is_loopback(host) or bool(networks)
    return address.is_loopback or any(address in network for network in networks)


def is_secure(url: str) -> bool:
    return url.lower().startswith("https://")
