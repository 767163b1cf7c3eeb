"""Hosts that are network namespaces on one bridge, in a sandbox that reaches nothing else and ends all that it runs."""

import os
import subprocess
from pathlib import Path

import psutil

from support.fleet import eventually

NETWORK, OWN_ADDRESS = "10.77.0.0/24", "10.77.0.254"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def sandboxed(command):
    """An ordinary user stays who they are, since PostgreSQL refuses root. The shell reaps orphans."""
    rights = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    spaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *rights, *spaces, "bash", "-c", '"$@"; exit $?', "sandbox", *map(str, command)]


def _ip(words, prefix=()):
    subprocess.run([*prefix, "ip", *words.split()], check=True, env=os.environ | {"PATH": _PATH})


def make_bridge():
    assert [name for name in psutil.net_if_stats() if name.startswith(("eth", "en"))] == [], "this is no sandbox"
    for words in (
        "link add lan type bridge",
        f"address add {OWN_ADDRESS}/24 dev lan",
        "link set lan up",
        "link set lo up",
    ):
        _ip(words)


def _network_of(pid):
    try:
        return Path(f"/proc/{pid}/ns/net").readlink()
    except OSError:
        return None


class Host:
    def __init__(self, name, number):
        self.name, self.address, self._cable = name, f"10.77.0.{number}", f"to-{name}"
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        eventually(lambda: _network_of(holder.pid) != _network_of("self"))
        self._network = _network_of(holder.pid)
        self.prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]  # of a command that is to run there
        _ip(f"link add {self._cable} master lan type veth peer name eth0 netns {holder.pid}")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(words, self.prefix)
        _ip(f"link set {self._cable} up")

    def cut_off(self):
        """Its packets vanish, and neither side is told."""
        _ip(f"link set {self._cable} nomaster")

    def reconnect(self):
        _ip(f"link set {self._cable} master lan")

    def lose(self):
        """As at a power cut."""
        self.cut_off()
        while processes := [each for each in psutil.process_iter() if _network_of(each.pid) == self._network]:
            for process in processes:
                try:
                    process.kill()
                except psutil.NoSuchProcess:
                    continue
