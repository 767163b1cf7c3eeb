"""Runs every check, so that none can hang or end the others."""

import asyncio
import resource
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

import pynvml

from stoker_console.doctor import agents
from stoker_console.doctor.disks import check_disks
from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.doctor.gpus import check_gpus, cuda_of_torch
from stoker_console.doctor.network import check_ports, check_rdma, nodes_here
from stoker_console.doctor.security import check_certificates, check_exposure
from stoker_console.doctor.servers import check_servers
from stoker_console.doctor.software import check_compiler, check_mooncake, check_webhooks
from stoker_core.errors import StokerError
from stoker_core.tls import client_context
from stoker_fleet.checkup import installed_versions
from stoker_fleet.client.bastion import bastion_middlewares
from stoker_fleet.client.fleet_client import FleetClient, fleet_session
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.fleet_file.files import read_token

CHECK_DEADLINE_S = 30.0
_SYSFS = Path("/sys")


async def examine(fleet: FleetConfig | None, timed: bool) -> AsyncIterator[Finding]:
    nodes = nodes_here(fleet) if fleet else []
    real_nodes = [] if fleet and fleet.simulation else nodes
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "driver": lambda: check_gpus(pynvml, _SYSFS, real_nodes, cuda_of_torch()),
        "compiler": check_compiler,
        "RDMA": lambda: check_rdma(_SYSFS, fleet, resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]),
        "Mooncake": lambda: check_mooncake(fleet),
        "servers": lambda: check_servers(nodes),
        "webhooks": lambda: check_webhooks(fleet),
        "exposure": lambda: check_exposure(fleet),
        "TLS": lambda: check_certificates(fleet, nodes),
        "disk": lambda: check_disks(fleet, real_nodes, timed),
    }
    for name, check in checks.items():
        for finding in await guarded(name, check):
            yield finding
    if fleet is None:
        findings = [*agents.check_versions([], installed_versions())]
        findings.append(Finding("agents", Verdict.SKIPPED, "with no fleet file: no ports, links or clocks to check"))
    else:
        findings = await _examine_fleet(fleet, nodes, timed)
    for finding in findings:
        yield finding


async def guarded(name: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """On a daemon thread: a sick GPU or a lost mount can hold one for good."""
    result: Future[list[Finding]] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(list(check()))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), CHECK_DEADLINE_S)
    except TimeoutError:
        problem = f"no answer in {CHECK_DEADLINE_S:g} s"
    except (OSError, ValueError) as error:
        problem = f"it could not be checked: {error}"
    return [Finding(name, Verdict.FAILED, problem, "look for a sick device or mount in `sudo dmesg`")]


async def _examine_fleet(fleet: FleetConfig, here: list[NodeEntry], timed: bool) -> list[Finding]:
    try:
        token = read_token(fleet)
    except StokerError as error:
        return [Finding("agents", Verdict.FAILED, str(error), "copy the fleet's token file to this host")]
    try:
        if fleet.tls:
            client_context(fleet.tls.ca_file)
    except StokerError as error:
        return [Finding("agents", Verdict.FAILED, str(error), "copy the fleet's ca_file to this host")]
    async with fleet_session(token, fleet.tls, await bastion_middlewares(fleet)) as session:
        client = FleetClient(fleet, session)
        view = await client.refresh()
        replies = await agents.ask_agents([client.link(node.id) for node in view.nodes if not node.error])
        answering = [node for node in fleet.nodes if any(reply.about.node == node.id for reply in replies)]
        elsewhere = [node for node in answering if node not in here]
        return [
            *(check_ports(here, view) if here else ()),
            *agents.check_reach(view),
            *agents.check_clocks(replies),
            *agents.check_versions(replies, installed_versions()),
            *(await agents.check_links(elsewhere or answering, session) if timed else ()),
        ]
