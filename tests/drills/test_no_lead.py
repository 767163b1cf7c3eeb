"""The console with parts of a real fleet gone: the lead and the gateway, one agent, or its own terminal."""

import asyncio
import os
import pty
import re
import select
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from stoker_fleet.config import host_and_port
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.state import State
from support.fleet import DEADLINE_S, STOKER, eventually, fleet_up, is_running
from support.keyboard import live_console

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """A node for each worker. node-0 is the lead and has the gateway."""
    with fleet_up(tmp_path_factory.mktemp("fleet"), tiny_model, "--mixed", 3) as running:
        yield running


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@asynccontextmanager
async def throttled(url):
    """Another address for an agent. While `open_wide` is clear, its answers come a byte at a time."""
    open_wide = asyncio.Event()

    async def carry(reader, writer, slowed):
        with suppress(ConnectionError):
            while data := await reader.read(1 if slowed and not open_wide.is_set() else 2**16):
                writer.write(data)
                await asyncio.sleep(0.05 if slowed and not open_wide.is_set() else 0)
        writer.close()

    async def relay(reader, writer):
        from_agent, to_agent = await asyncio.open_connection(*host_and_port(url))
        await asyncio.gather(carry(reader, to_agent, False), carry(from_agent, writer, True))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", open_wide


def status_of(operator, node_id):
    return next(node.status for node in operator.source.view().nodes if node.id == node_id)


async def until_all_is_live(operator):
    await operator.until(lambda screen: "Workers · 3 ready" in screen and "stale" not in screen)


async def check_it_ages_and_keys_still_work(operator, worker_id):
    def age_s(screen):
        found = re.search(rf"{worker_id} .* stale +was ready ([\d.]+) s ago", screen)
        return float(found[1]) if found else 0

    await operator.until(age_s)
    first_s = age_s(operator.screen())
    assert re.search(r"1/3 (nodes )?stale \d", operator.screen()) and "2 ready · 1 stale" in operator.screen()
    await operator.burst("G", sees="►worker-2")
    await operator.burst("g", sees="►worker-0")
    await operator.until(lambda screen: age_s(screen) > first_s)


async def test_a_frozen_agent_is_stale_holds_up_no_key_and_comes_back(fleet):
    async with live_console(fleet.file) as operator:
        await until_all_is_live(operator)
        with frozen(status_of(operator, "node-1").pid):
            await check_it_ages_and_keys_still_work(operator, "worker-1")
            await operator.burst("jP", sees="node-1 is not answering")
            await operator.burst("y", sees="►worker-1")
            await operator.burst("j", sees="►worker-2")
            assert "Cannot pin" not in operator.screen()  # so that key was answered while the call hung
            await operator.sees("Cannot pin: cannot reach node-1")
        operator.app.clear_notifications()
        await until_all_is_live(operator)
        assert not any(each.kind == "stalled_worker" for each in operator.source.view().incidents)


async def test_a_slow_agent_keeps_no_other_off_the_screen(fleet):
    direct = load_fleet(fleet.file).nodes[2].url
    async with throttled(direct) as (slow, open_wide):
        file = fleet.file.with_name("slow.toml")
        file.write_text(fleet.file.read_text().replace(direct, slow))
        async with live_console(file) as operator:
            await operator.sees("2 ready · 1 stale")
            assert status_of(operator, "node-2") is None
            open_wide.set()
            await until_all_is_live(operator)
            open_wide.clear()
            await check_it_ages_and_keys_still_work(operator, "worker-2")
            open_wide.set()
            await until_all_is_live(operator)


@pytest.mark.parametrize("signalled", [True, False])
def test_the_console_ends_when_its_terminal_hangs_up(fleet, signalled):
    """Without the signal, as when the shell in between has been killed."""
    ours, theirs = pty.openpty()
    env = os.environ | fleet.family.env | {"COLUMNS": "80", "LINES": "24"}
    command = [*STOKER, "console", "--fleet", str(fleet.file)]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, start_new_session=True)
    os.close(theirs)
    try:
        painted = b""
        while b"worker-2" not in painted:
            assert select.select([ours], [], [], DEADLINE_S)[0], painted
            painted += os.read(ours, 2**16)
        os.close(ours)
        if signalled:
            process.send_signal(signal.SIGHUP)
        assert process.wait(DEADLINE_S) == 0
    finally:
        process.kill()


async def test_with_the_lead_and_the_gateway_killed_other_nodes_show_and_their_workers_restart(fleet):
    async with live_console(fleet.file) as watching:
        await until_all_is_live(watching)
        lead, before = status_of(watching, "node-0"), status_of(watching, "node-2").workers[0]
        with frozen(fleet.process.pid):  # `stoker up` would start the agent again
            for pid in (lead.pid, lead.gateway.pid):
                os.kill(pid, signal.SIGKILL)
            eventually(lambda: not is_running(lead.pid) and not is_running(lead.gateway.pid))
            await watching.sees("operations wait")
            await check_it_ages_and_keys_still_work(watching, "worker-0")

            async with live_console(fleet.file, (80, 24)) as operator:  # as whoever is paged would open it
                await operator.sees("2 ready · 1 stale")
                await operator.burst("GR", sees="$ stoker restart worker-2")
                await operator.burst("y", sees="Asked node-2 to restart worker-2")

                def restarted(_):
                    now = status_of(operator, "node-2").workers[0]
                    return now.state is State.READY and now.incarnation == before.incarnation + 1

                await operator.until(restarted)
                assert not is_running(before.pid)
                await operator.until(lambda _: operator.source.view().open_incidents)
                assert [(each.kind, each.subject) for each in operator.source.view().open_incidents] == [
                    ("lead_down", "node-0")
                ]
        watching.app.clear_notifications()
        await until_all_is_live(watching)
    fleet.wait_until_routed(3)
    assert fleet.client.completions.create(model="model", prompt="Hello", max_tokens=2).choices
