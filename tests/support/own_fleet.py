"""A fleet from a fleet file, with `stoker agent` started as systemd would."""

import os
import signal
import subprocess
from contextlib import contextmanager

import tomli_w

from stoker_core.network import listen
from support.fleet import DEADLINE_S, Family, Fleet

API_KEY = "a-key-for-this-test-only"


def free_url(host):
    """Each test has addresses of its own, so that nothing else takes the port before the agent does."""
    with listen(host) as probe:
        return f"http://{host}:{probe.getsockname()[1]}"


@contextmanager
def own_fleet(folder, models, workers_by_node, env=None, model_settings=None, other_models=(), gateway=None):
    """Node n serves `models[n]`, or the only one, as "model"."""
    subnet = f"127.{7 + os.getpid() % 200}.7"
    (folder / "token").write_text("the-token-of-this-test")
    (folder / "keys").write_text(f"# clients\n{API_KEY}\n")
    nodes = [
        {
            "id": f"node-{index}",
            "url": free_url(f"{subnet}.{index + 2}"),
            "workers": [{"id": f"w{index}{number}", **worker} for number, worker in enumerate(workers)],
        }
        for index, workers in enumerate(workers_by_node)
    ]
    nodes[0]["gateway"] = {"url": free_url(f"{subnet}.1"), "api_keys_file": "keys"} | (gateway or {})
    with Family(env) as family:
        fleet = Fleet(folder / "node-0.toml", family, nodes[0]["gateway"]["url"], api_key=API_KEY)

        def start_agent(index):
            model = {"name": "model", "source": str(models[index % len(models)])} | (model_settings or {})
            file = folder / f"node-{index}.toml"
            every = [model, *other_models]
            file.write_text(tomli_w.dumps({"version": 1, "state_dir": ".", "models": every, "nodes": nodes}))
            return family.start("agent", "--fleet", file, "--node", f"node-{index}", stderr=subprocess.DEVNULL)

        fleet.nodes, fleet.start_agent = nodes, start_agent
        fleet.agents = [start_agent(0)]
        with fleet.client:
            yield fleet
        for agent in fleet.agents:
            agent.send_signal(signal.SIGINT)
            assert agent.wait(DEADLINE_S) == 0
        assert family.members() == []
