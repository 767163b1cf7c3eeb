"""`stoker check`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker_agent.cache.capacity import nodes_beside, shortage
from stoker_agent.placement import disk_directories, own_workers, tier_budget
from stoker_console.cli.common import JsonOption, complain, print_json, say
from stoker_console.formatting import size
from stoker_core.words import counted
from stoker_fleet.config import FleetConfig, NodeEntry, host_of
from stoker_fleet.fleet_file.exposure import exposures
from stoker_fleet.fleet_file.files import FleetFileError, as_plain_data, load_fleet, read_webhook
from stoker_fleet.fleet_file.webhook_urls import PAGERDUTY_URL, masked, webhook_name


def check(file: Annotated[Path, typer.Argument(help="A fleet file.")], as_json: JsonOption = False) -> None:
    """Validate a fleet file, and show what its cache takes of each node. With --json, print it as understood."""
    config = load_fleet(file)
    if as_json:
        print_json(as_plain_data(config))
    else:
        counts = {
            "model": len(config.models),
            "node": len(config.nodes),
            "worker": sum(len(node.workers) for node in config.nodes),
            "gateway": sum(node.gateway is not None for node in config.nodes),
        }
        summary = ", ".join(counted(count, noun) for noun, count in counts.items())
        say([f"{file} is valid: {summary}", *_cache_plan(config), *_paging_plan(config)], as_json)
    for number, webhook in enumerate(config.webhooks, 1):
        try:
            read_webhook(webhook)
        except FleetFileError as error:
            complain(f"warning: an agent on this host could not page {webhook_name(number, webhook)}: {error}")
    for exposure in exposures(config):
        complain(f"warning: {exposure}")
    local = next((node for node in config.nodes if host_of(node) == "localhost"), None)
    if local and (problem := shortage(config, local)):  # of other hosts, only their agents can tell
        complain(f"warning: its agents would refuse to start here: {problem}")


def _paging_plan(config: FleetConfig) -> list[str]:
    lines = []
    for number, webhook in enumerate(config.webhooks, 1):
        where = f"the URL in {webhook.url_file}" if webhook.url_file else masked(webhook.url or PAGERDUTY_URL)
        which = "critical incidents" if webhook.min_severity == "critical" else "every incident"
        lines.append(f"{webhook_name(number, webhook)}: {which} to {where}")
    return lines


def _cache_plan(config: FleetConfig) -> list[str]:
    lines = [f"{node.id}: {line}" for node in config.nodes for line in _node_plan(config, node)]
    for node in config.nodes:
        nodes = nodes_beside(config, node)
        if len(nodes) > 1 and node is nodes[0] and (total := sum(each.kv_disk or 0 for each in nodes)):
            lines.append(f"{host_of(node)}: disk tiers of {size(total)} in all, on {len(nodes)} nodes")
    if cluster := config.cluster_cache:
        lent = " and ".join(f"{size(n)} of {what}" for what, n in (("RAM", cluster.memory), ("SSD", cluster.ssd)) if n)
        run_by = f"run by {cluster.master_node}" if cluster.master_node else "which Stoker does not run"
        lines.append(f"Mooncake Store: its master is {cluster.master}, {run_by}; each node lends {lent or 'nothing'}")
    return lines


def _node_plan(config: FleetConfig, node: NodeEntry) -> list[str]:
    lines = []
    if sized := [worker.kv_host for worker in node.workers if worker.kv_host]:
        lines.append(f"host tiers of {size(sum(sized))} in all, for {counted(len(sized), 'worker')}")
    if node.kv_disk:
        workers = max(1, len(own_workers(node)))
        whole, share = tier_budget(node, None, 1), tier_budget(node, None, workers)
        each = f", {size(share.disk_bytes)} for each of {workers} workers" if workers > 1 else ""
        rate = f"up to {size(whole.disk_write_bytes_per_s)}/s" if whole.disk_write_bytes_per_s else "any rate"
        folders = ", ".join(map(str, disk_directories(config, node)))
        lines.append(f"disk tier of {size(node.kv_disk)} in all{each}, written at {rate} to {folders}")
    return lines
