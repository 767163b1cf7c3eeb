"""A fleet file with TLS on loopback, and its agents run in the test's own process."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import tomli_w

from stoker_agent.simulation.cluster import run_simulation
from stoker_core.network import listen
from stoker_core.tls import TlsFiles
from stoker_fleet.certificates import make_ca, make_host
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.saved import write_whole
from support.fleet import DEADLINE_S

TOKEN = "the-token-of-a-secure-fleet"
CA = make_ca("test")


def write_tls(folder, host, days=90, signer=CA):
    files = TlsFiles(*(str(folder / name) for name in ("ca.pem", "host.pem", "host.key")))
    for name, content in zip(
        ("ca.pem", "host.pem", "host.key"), (CA.certificate, *make_host(signer, [host], days)), strict=True
    ):
        write_whole(folder / name, content)
    return files


def write_fleet(folder, host, workers_by_node, gateway=True, source="v1", **settings):
    """`host` should be an address of that test's own, so that nothing else takes its ports."""
    write_tls(folder, host)
    (folder / "token").write_text(TOKEN)
    with ExitStack() as held:
        ports = [held.enter_context(listen(host)).getsockname()[1] for _ in range(len(workers_by_node) + 1)]
    nodes = [
        {"id": f"node-{index}", "url": f"https://{host}:{ports[index]}", "workers": workers}
        for index, workers in enumerate(workers_by_node)
    ]
    if gateway:
        nodes[0]["gateway"] = {"url": f"https://{host}:{ports[-1]}"}
    tls = {"ca_file": "ca.pem", "cert_file": "host.pem", "key_file": "host.key"}
    models = [{"name": "model", "source": str(source)}]
    content = {"version": 2, "state_dir": ".", "tls": tls, "models": models, "nodes": nodes, **settings}
    (folder / "fleet.toml").write_text(tomli_w.dumps(content))
    return load_fleet(folder / "fleet.toml")


async def until(probe):
    async with asyncio.timeout(DEADLINE_S):
        while not (result := await probe()):
            await asyncio.sleep(0.05)
    return result


@asynccontextmanager
async def simulating(config):
    async def ready():
        assert not running.done(), running.result()
        view = await read_fleet(config)
        return all(node.status and all(each.state == "ready" for each in node.workers) for node in view.nodes)

    running = asyncio.create_task(run_simulation(config, config.simulation, stop := asyncio.Event()))
    try:
        await until(ready)
        yield
    finally:
        stop.set()
        await running
