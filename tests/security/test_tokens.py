import asyncio
import json
import os
import random

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from stoker_agent import token_desk
from stoker_console.cli import build_app
from stoker_core.errors import StokerError
from stoker_fleet.action import Action, Verb
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.inventory import PullRequest
from stoker_fleet.session import fleet_session
from stoker_fleet.tokens import EXCHANGE_PATH, Exchange, TokenRole, merged, new_token
from support.secure_fleet import simulating, until, write_fleet

HOST = f"127.{7 + os.getpid() % 200}.22.1"


@pytest.fixture
def config(tmp_path):
    return write_fleet(tmp_path, HOST, [[], [{"id": "w"}]], gateway=False, simulation={"slowdown": 0.05})


@pytest.fixture
def tokens(tmp_path):
    async def run(*arguments):
        command = ["tokens", *arguments, "--json", "--fleet", str(tmp_path / "fleet.toml")]
        result = await asyncio.to_thread(CliRunner().invoke, build_app("tokens"), command, catch_exceptions=False)
        return json.loads(result.stdout)

    return run


async def admitted_by(config, secret):
    async with fleet_session(secret, config.tls) as session:
        return [node.id for node in (await FleetClient(config, session).refresh()).nodes if not node.error]


async def test_a_token_is_named_in_the_audit_rotated_and_revoked_with_the_lead_down(config, tokens, tmp_path):
    async with simulating(config), connect(config) as owner:
        assert await tokens("create", "ops", "--dry-run") == {"name": "ops", "dry_run": True}
        first = (await tokens("create", "ops", "--role", "Operator", "--yes"))["token"]
        for verb in ("rotate", "revoke"):
            assert (await tokens(verb, "ops", "--dry-run"))["dry_run"]
        assert await admitted_by(config, first) == ["node-0", "node-1"]
        with pytest.raises(StokerError, match="has a token already"):
            await tokens("create", "OPS")
        await owner.stop_node("node-0")
        async with fleet_session(first, config.tls) as session:
            link = FleetClient(config, session).link("node-1")
            await link.post("/v1/actions", Action(verb=Verb.CORDON, node="node-1", worker="w", actor="someone else"))
            await link.post("/v1/models/pull", PullRequest(source="v2", actor="someone else"))
            async with session.ws_connect(f"{link.url}/v1/stream") as stream:
                second = (await tokens("rotate", "ops", "--yes"))["token"]
                async for _ in stream:  # until the agent cuts it
                    pass
        events = (await owner.refresh()).nodes[1].status.events
        assert "token:ops" in {event.actor for event in events} and "someone else" not in repr(events)
        assert "token:ops began a pull of v2" in {event.text for event in events}
        assert (await admitted_by(config, first), await admitted_by(config, second)) == ([], ["node-1"])
        await tokens("revoke", "ops", "--yes")
        assert await admitted_by(config, second) == []
        assert [(each["role"], bool(each["revoked"])) for each in await tokens("list")] == [("operator", True)] * 2
    for file in filter(os.path.isfile, (tmp_path / "nodes").rglob("*")):
        assert first.encode() not in file.read_bytes() and second.encode() not in file.read_bytes()


async def test_an_agent_that_missed_a_change_hears_of_it_and_remembers_it(config, monkeypatch):
    async def admits(secret, nodes):
        return await admitted_by(config, secret) == nodes

    monkeypatch.setattr(token_desk, "COMPARE_S", 0.05)
    (old, old_secret), (new, new_secret) = (new_token("wall", TokenRole.VIEWER) for _ in range(2))
    async with simulating(config), connect(config) as owner:
        await owner.link("node-0").post(EXCHANGE_PATH, Exchange((old,)))
        await until(lambda: admits(old_secret, ["node-0", "node-1"]))
        await owner.link("node-1").post(EXCHANGE_PATH, Exchange((replace(old, revoked_at=1.0), new)))
        await until(lambda: admits(old_secret, []))
    async with simulating(config):
        assert await admits(old_secret, []) and await admits(new_secret, ["node-0", "node-1"])


def test_copies_agree_in_any_order_and_no_token_comes_back():
    chance = random.Random(0)
    made = [new_token(f"t{number}", TokenRole.VIEWER)[0] for number in range(8)]
    revocations = [replace(token, revoked_at=at) for token in made[:5] for at in (2.0, 1.0)]
    for _ in range(50):
        every, cut = chance.sample(made + revocations, 18), chance.randrange(18)
        result = merged(merged(every[:cut]) + merged(every[cut:]))
        assert {token.name: token.revoked_at for token in result} == {f"t{n}": 1.0 if n < 5 else None for n in range(8)}


@pytest.mark.parametrize(("content", "message"), [('{"version": 2}', "newer Stoker"), ("{", "move it away")])
def test_a_file_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, content, message):
    (tmp_path / "tokens.json").write_text(content)
    with pytest.raises(StokerError, match=message):
        token_desk._read(tmp_path / "tokens.json")
