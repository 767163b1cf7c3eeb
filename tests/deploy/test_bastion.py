"""Commands through a real sshd on loopback, which logs every connection that it forwards."""

import getpass
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from stoker_core.network import listen
from stoker_fleet.config import host_and_port
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import Family, eventually, stoker
from support.rack import answers, init_fleet, own_address


@contextmanager
def bastion(folder):
    """Yields the environment in which `ssh jump` reaches it. ssh finds its configuration by user id, not by $HOME."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with listen("127.0.0.1") as probe:
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPidFile none\nLogLevel DEBUG1\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Host stranger\nUser no-such-user\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
    (folder / "ssh").chmod(0o755)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    log = folder / "log"
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        try:
            eventually(lambda: log.exists() and "Server listening" in log.read_text(), "sshd")
            yield {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(folder)}
        finally:
            server.terminate()


@pytest.mark.full
def test_commands_reach_agents_through_the_bastion(tmp_path):
    (jump := tmp_path / "jump").mkdir()
    file = init_fleet(tmp_path / "a", own_address(1))
    host, port = host_and_port(load_fleet(file).nodes[0].url)
    with Family() as rack, bastion(jump) as env, Family(env) as laptop:
        agent = rack.start("agent", "--fleet", file)
        eventually(lambda: answers(file), "the agent")

        def forwarded():
            return (jump / "log").read_text().count(f"target {host} port {port}")

        result = stoker("--ssh", "jump", "apply", file, env=laptop.env)
        assert "runs this file" in result.stdout, result.stderr  # its certificate does not name 127.0.0.1
        assert (by_flag := forwarded())

        assert stoker("context", "add", "rack", file, "--ssh", "jump", env=laptop.env).returncode == 0
        result = stoker("console", "--context", "rack", "--once", env=laptop.env)
        assert result.returncode == 0, result.stderr
        assert forwarded() > by_flag

        refused = stoker("--ssh", "stranger", "status", "--fleet", file, env=laptop.env)
        assert refused.returncode == 1
        assert "cannot go through stranger" in refused.stderr and "Permission denied" in refused.stderr
        eventually(lambda: not laptop.members(), "every ssh to end with its command")
        agent.kill()
        agent.wait()


def test_a_destination_cannot_be_an_option_of_ssh():
    result = stoker("--ssh=-V", "status")
    assert result.returncode == 2 and "is not [USER@]HOST" in result.stderr
