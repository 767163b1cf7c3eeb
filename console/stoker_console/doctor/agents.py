"""What only the other agents can tell: their clocks, their versions, and the speed of the links to them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import aiohttp

from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.formatting import duration
from stoker_core.words import named
from stoker_fleet.checkup import ABOUT_PATH, FILLER_PATH, About
from stoker_fleet.client.agent_link import LINK_ERRORS, AgentLink, describe_failure
from stoker_fleet.client.agents import each
from stoker_fleet.config import NodeEntry, host_of
from stoker_fleet.view import FleetView

_MOST_SKEW_S = 1.0  # traffic is merged second by second
_MOST_TIMED_LINKS = 4
_LINK_DEADLINE_S = 10.0
_SLOWEST_LINK_BITS_PER_S = 2e9  # this way of timing tops out at several times that


@dataclass(frozen=True)
class Reply:
    about: About
    asked_at: float  # Unix time, here
    answered_at: float

    @property
    def skew_s(self) -> float:
        """The least that explains it: the agent read its clock at some time between the two."""
        return self.about.at - min(max(self.about.at, self.asked_at), self.answered_at)


async def ask_agents(links: list[AgentLink]) -> list[Reply]:
    async def ask(link: AgentLink) -> Reply:
        asked_at = time.time()
        return Reply(await link.ask(ABOUT_PATH, None, About), asked_at, time.time())

    return (await each(map(ask, links)))[0]


def check_reach(view: FleetView) -> Iterator[Finding]:
    by_error = defaultdict(list)
    for node in view.nodes:
        by_error[node.error].append(node.id)
    answering = by_error.pop(None, [])
    if answering:
        yield Finding("agents", Verdict.OK, f"{len(answering)} of {len(view.nodes)} answer")
    for error, nodes in by_error.items():
        if "token" in str(error):
            yield Finding("agents", Verdict.FAILED, f"{named(nodes)}: {error}", "copy one token file to every host")
        elif "certificate" in str(error) or "TLS" in str(error):
            fix = "run `stoker doctor` there, and give every host the same ca_file"
            yield Finding("agents", Verdict.FAILED, f"{named(nodes)}: {error}", fix)
        else:  # with none up, this is a check before the first start
            fix = "start `stoker agent` there, and let its port through any firewall"
            yield Finding("agents", Verdict.FAILED if answering else Verdict.WARNING, f"{named(nodes)}: {error}", fix)


def check_clocks(replies: list[Reply]) -> Iterator[Finding]:
    if skewed := [reply for reply in replies if abs(reply.skew_s) > _MOST_SKEW_S]:
        offsets = [
            f"{reply.about.node} is {duration(abs(reply.skew_s))} {'ahead' if reply.skew_s > 0 else 'behind'}"
            for reply in skewed
        ]
        fix = "`sudo timedatectl set-ntp true`, there and here"
        yield Finding("clocks", Verdict.FAILED, f"against this host, {named(offsets)}", fix)
    elif replies:
        within_s = max(abs(reply.skew_s) + reply.answered_at - reply.asked_at for reply in replies)
        yield Finding("clocks", Verdict.OK, f"all are within {duration(within_s)} of this host's")


def check_versions(replies: list[Reply], here: dict[str, str]) -> Iterator[Finding]:
    findings = []
    for package, version in here.items():
        nodes_by_version = defaultdict(list)
        for reply in replies:
            nodes_by_version[reply.about.versions.get(package, "none")].append(reply.about.node)
        ours = package == "stoker"  # this host's torch does not matter unless it has a node
        if len(nodes_by_version.keys() | ({version} if ours else set())) > 1:
            others = "; ".join(f"{each} on {named(nodes)}" for each, nodes in nodes_by_version.items())
            detail = f"{package} is {version} here; {others}"
            fix = f"install one version of {package} everywhere, then restart those agents and their workers"
            findings.append(Finding("versions", Verdict.FAILED if ours else Verdict.WARNING, detail, fix))
    installed = ", ".join(f"{package} {version}" for package, version in here.items())
    yield from findings or [Finding("versions", Verdict.OK, installed + ("; the agents agree" if replies else ""))]


async def check_links(nodes: list[NodeEntry], session: aiohttp.ClientSession) -> list[Finding]:
    """To a few of their hosts, one at a time."""
    by_host = {host_of(node): node for node in reversed(nodes)}
    return [await _link(node, session) for node in list(by_host.values())[-_MOST_TIMED_LINKS:]]


async def _link(node: NodeEntry, session: aiohttp.ClientSession) -> Finding:
    fix = "check both ends' speed with `ethtool`, and their MTU; have the node's url name its fastest interface"
    total_bytes = 0
    try:
        async with asyncio.timeout(_LINK_DEADLINE_S), session.post(node.url + FILLER_PATH) as response:
            response.raise_for_status()
            began_s = time.perf_counter()
            async for chunk in response.content.iter_any():
                total_bytes += len(chunk)
            bits_per_s = 8 * total_bytes / (time.perf_counter() - began_s)
    except LINK_ERRORS as error:
        return Finding("link", Verdict.FAILED, f"from {node.id}: {describe_failure(error)}", fix)
    detail = f"from {node.id} at {host_of(node)}: {bits_per_s / 1e9:.2f} Gbit/s on one TCP stream"
    if bits_per_s < _SLOWEST_LINK_BITS_PER_S and host_of(node) != "localhost":
        return Finding("link", Verdict.WARNING, detail, fix)
    return Finding("link", Verdict.OK, detail)
