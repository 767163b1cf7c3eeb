"""Real agents on loopback addresses, each with a folder of its own as if it had a host."""

import os
import signal
import urllib.request
from contextlib import suppress

import tomli_w

from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import DEADLINE_S, Family, eventually, on_its_own_loop, stoker
from support.own_fleet import free_url

TOKEN = "the-token-of-this-test"


def own_address(number):
    return f"127.{7 + os.getpid() % 200}.9.{number}"


def free_port(host):
    return free_url(host).rpartition(":")[2]


def init_fleet(folder, host):
    """`stoker init`, for a node "a" with a gateway and no worker. Returns its fleet file."""
    ports = ("--port", free_port(host), "--gateway-port", free_port(host))
    options = ("--model", "some/model", "--node", "a", "--workers", 0, "--state-dir", "state")
    result = stoker("init", folder, "--host", host, *ports, *options)
    assert result.returncode == 0, result.stderr
    return folder / "fleet.toml"


def answers(file):
    return all(node.status for node in on_its_own_loop(read_fleet(load_fleet(file))).nodes)


class Rack:
    """Edit `nodes` or `settings`, and `save` the operator's file."""

    def __init__(self, folder, node_ids, source="some/model"):
        self.folder, self.file = folder, folder / "fleet.toml"
        self.family, self.agents, self.nodes, self._addresses = Family(), {}, {}, 1
        self.settings = {"version": 1, "state_dir": "state", "models": [{"name": "model", "source": str(source)}]}
        (folder / "token").write_text(TOKEN)
        for node_id in node_ids:
            self.add(node_id)

    def new_url(self):
        self._addresses += 1
        return free_url(own_address(self._addresses))

    def add(self, node_id):
        self.nodes[node_id] = {"id": node_id, "url": self.new_url()}

    def save(self):
        self.file.write_text("# a comment\n" + tomli_w.dumps(self.settings | {"nodes": [*self.nodes.values()]}))

    def start(self, *node_ids):
        """A host that has no file yet gets the operator's."""
        self.save()
        for node_id in node_ids:
            if not (host := self.folder / node_id).exists():
                host.mkdir()
                (host / "token").write_text(TOKEN)
                (host / "fleet.toml").write_text(self.file.read_text())
            self.agents[node_id] = self.family.start("agent", "--fleet", host / "fleet.toml", "--node", node_id)
        for node_id in node_ids:
            eventually(lambda each=node_id: self.agents[each].poll() is not None or self.status(each), "the agent")
            assert self.agents[node_id].poll() is None

    def status(self, node_id):
        view = on_its_own_loop(read_fleet(load_fleet(self.file)))
        return next(node.status for node in view.nodes if node.id == node_id)

    def run(self, *arguments):
        self.save()
        return stoker(*arguments, "--fleet", self.file)

    def change(self, *arguments):
        result = self.run(*arguments, "--yes")
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def is_healthy(self, node_id):
        with suppress(OSError), urllib.request.urlopen(f"{self.nodes[node_id]['gateway']['url']}/health"):
            return True
        return False

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.family:
            for agent in self.agents.values():
                agent.send_signal(signal.SIGKILL if failure else signal.SIGINT)
            for agent in self.agents.values():
                agent.wait(DEADLINE_S)
            assert failure or self.family.members() == []
