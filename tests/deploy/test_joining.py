"""`stoker init`, `invite` and `join`, with a folder for each host."""

import asyncio
import shlex
import signal
import ssl
import subprocess

import pytest
from msgspec.structs import replace

from stoker_console.setting_up.invitation import Welcome, accept, await_guest, read_code
from stoker_core.errors import StokerError
from stoker_fleet.certificates import make_ca
from support.fleet import DEADLINE_S, Family, eventually, stoker
from support.rack import answers, free_port, init_fleet, own_address

WELCOME = Welcome("b", "text", b"certificate", [])


def test_init_keeps_secrets_private_and_overwrites_nothing(tmp_path):
    init_fleet(tmp_path / "a", own_address(1))
    written = {path: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    assert len(written) == 6 and {path.stat().st_mode & 0o777 for path in written} == {0o600}
    again = stoker("init", tmp_path / "a", "--model", "other/model", "--host", own_address(1))
    assert again.returncode == 1 and "nothing was written" in again.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "a").iterdir()} == written


async def test_an_invitation_works_once_with_its_own_secret_and_ca():
    issued, admitted = asyncio.Queue(), []

    def admit(request):
        admitted.append(request)
        return WELCOME

    ca = make_ca("ours")
    ca = ca._replace(certificate=b"As `openssl x509 -text` leaves it:\n" + ca.certificate)
    host = asyncio.create_task(await_guest(ca, ("127.0.0.1", 0), DEADLINE_S, issued.put_nowait, admit))
    invitation = read_code((await issued.get()).code)
    other_ca = ssl.PEM_cert_to_DER_cert(make_ca("theirs").certificate.decode())
    with pytest.raises(StokerError, match="not signed by the fleet's CA"):
        await accept(replace(invitation, ca=other_ca), b"first")
    with pytest.raises(StokerError, match="is wrong"):
        await accept(replace(invitation, secret="a guess"), b"second")
    outcomes = await asyncio.gather(*(accept(invitation, b"third") for _ in range(2)), return_exceptions=True)
    await host
    assert admitted == [b"third"] and outcomes.count(WELCOME) == 1
    with pytest.raises(ValueError, match="cut short"):
        read_code(invitation.code[:-20])


async def test_an_invitation_expires():
    issued = []
    with pytest.raises(StokerError, match="has expired"):
        await await_guest(make_ca("ours"), (own_address(1), 0), 0, issued.append, lambda _: WELCOME)
    with pytest.raises(StokerError, match="cannot take up"):
        await accept(issued[0], b"late")


@pytest.mark.full
def test_a_second_host_joins_over_tls(tmp_path):
    first, second = own_address(1), own_address(2)
    file, joined_file = init_fleet(tmp_path / "a", first), tmp_path / "b" / "fleet.toml"
    text = file.read_text()
    with Family() as family:
        agents = [family.start("agent", "--fleet", file)]  # the only node needs no name, and must outlast the apply
        eventually(lambda: answers(file), "the first agent")
        new_node = ("b", "--host", second, "--port", free_port(second), "--workers", 0)
        at = f"{first}:{free_port(first)}"
        with family.start("invite", *new_node, "--at", at, "--fleet", file, stdout=subprocess.PIPE) as inviting:
            inviting.stdout.readline()
            result = stoker("join", tmp_path / "b", shlex.split(inviting.stdout.readline())[-1])
            if result.returncode:
                inviting.kill()
            assert inviting.wait(DEADLINE_S) == 0, result.stderr
        assert joined_file.read_text() == file.read_text() and file.read_text().startswith(text)
        assert not (tmp_path / "b" / "ca.key").exists()
        assert (tmp_path / "b" / "host.key").read_text() != (tmp_path / "a" / "host.key").read_text()

        agents.append(family.start("agent", "--fleet", joined_file, "--node", "b"))
        eventually(lambda: answers(file), "the second agent")
        result = stoker("apply", file, "--yes")
        assert result.returncode == 0, result.stderr
        assert "+ nodes.b" in result.stdout and "a: only its agent restarts" in result.stdout
        for agent in agents:
            agent.send_signal(signal.SIGINT)
            assert agent.wait(DEADLINE_S) == 0
