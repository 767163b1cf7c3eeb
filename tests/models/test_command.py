"""`stoker models` against the stores' real routes. Two nodes share a store, and a third has its own."""

import asyncio
import io
import json
import sys
from contextlib import AsyncExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from stoker_agent.models.store import DiskModelStore
from stoker_console import cli
from stoker_core.auth import bearer, require_token
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.client.agents import operator_name
from support.fake_hub import REPO
from support.stores import flip_byte, pull, stored_ids, until

TOKEN = "t" * 32


@pytest.fixture
async def fleet(tmp_path, journal, monkeypatch):
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "token").chmod(0o600)
    lines = ['version = 1\nname = "test"\ntoken_file = "token"\n[[models]]\nname = "m"\nsource = "acme/tiny"']
    stores, urls, sites = {}, {}, {}
    async with AsyncExitStack() as stack:
        for node, host in (("a", "one"), ("b", "one"), ("c", "two")):
            stores[node] = DiskModelStore(tmp_path / host, node, journal=lambda *entry: journal.append(entry))
            app = web.Application(middlewares=[require_token(TOKEN)])
            app.add_routes(stores[node].routes())
            sites[node] = await stack.enter_async_context(AsyncExitStack())
            listener = sites[node].enter_context(listen("127.0.0.1"))
            urls[node] = f"http://127.0.0.1:{listener.getsockname()[1]}"
            await sites[node].enter_async_context(serving(app, listener, grace_s=0.01))
            lines.append(f'[[nodes]]\nid = "{node}"\nurl = "{urls[node]}"')
            lines.append(f'[[nodes.workers]]\nid = "{node}-0"\nrole = "mixed"')
        lines.append('[nodes.gateway]\nurl = "http://127.0.0.1:8000"')
        (tmp_path / "fleet.toml").write_text("\n".join(lines))
        monkeypatch.setenv("STOKER_FLEET", str(tmp_path / "fleet.toml"))

        async def run(*arguments):
            monkeypatch.setattr(sys, "argv", ["stoker", "models", *map(str, arguments)])
            with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
                status = await asyncio.to_thread(_exit_status)
            return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())

        yield SimpleNamespace(run=run, stores=stores, urls=urls, sites=sites)


def _exit_status():
    with pytest.raises(SystemExit) as exit_:
        cli.run()
    return exit_.value.code


async def test_pull_list_verify_and_remove(fleet, folder, journal):
    folder = folder.rename(folder.with_name("[red]\x1b[2Jmodel"))
    version_id = open_checkpoint(str(folder)).version
    assert "Nothing was changed" in (await fleet.run("pull", folder, "--dry-run")).out
    assert "add --yes" in (await fleet.run("pull", folder)).err
    assert await stored_ids(fleet.stores["a"]) == []

    pulled = json.loads((await fleet.run("pull", folder, "--yes", "--json")).out)
    assert [(each["node"], each["version"]) for each in pulled["nodes"]] == [("a", version_id), ("c", version_id)]
    fleet.stores["b"].keep([version_id])
    listing = json.loads((await fleet.run("--json")).out)["stores"]
    assert [(store["nodes"], store["versions"][0]["id"]) for store in listing] == [
        (["a", "b"], version_id),
        (["c"], version_id),
    ]
    table = (await fleet.run("list")).out
    assert "needed by b" in table and "pulled by hand" in table and "[red]model" in table and "\x1b" not in table

    assert (await fleet.run("verify")).status == 0
    flip_byte(Path(fleet.stores["c"].folder(version_id), "model.safetensors"))
    verified = await fleet.run("verify", version_id[:8])
    assert verified.status == 1 and f"c: {version_id} is damaged in model.safetensors" in verified.err
    assert f"a: {version_id} is whole" in verified.out
    assert "damaged: model.safetensors" in (await fleet.run("--node", "c")).out

    refused = await fleet.run("remove", version_id, "--yes")
    assert refused.status == 1 and "needed by b" in refused.err
    assert await stored_ids(fleet.stores["c"]) == [version_id]
    assert (await fleet.run("remove", version_id, "--node", "c", "--yes")).status == 0
    assert [await stored_ids(fleet.stores[node]) for node in "ac"] == [[version_id], []]
    story = [text for node, text in journal if node == "c"]
    assert len(story) == 5 and all(operator_name() in text for text in story) and "removed version" in story[-1]


async def test_a_pull_shows_its_progress_and_can_be_cancelled(fleet, hub):
    hub.stall_at_offset = 150_000
    assert (await fleet.run("pull", REPO, "--node", "c", "--yes", "--no-wait")).status == 0
    await until(lambda: fleet.stores["c"].status().pulls[0].progress.done_bytes == hub.stall_at_offset)
    assert f"c: the pull of {REPO}@{hub.refs['main']} is downloading" in (await fleet.run()).out
    assert (await fleet.run("cancel", "--yes")).status == 0
    assert fleet.stores["c"].status().pulls == []

    hub.stall_at_offset, hub.flips_last_byte = None, True
    failed = await fleet.run("pull", REPO, "--node", "c", "--yes")
    assert failed.status == 1 and "c: model.safetensors arrived damaged" in failed.err


async def test_a_silent_node_fails_a_change_but_not_the_others(fleet, folder):
    await fleet.sites["c"].aclose()
    pulled = await fleet.run("pull", folder, "--yes")
    assert pulled.status == 1 and "cannot reach c" in pulled.err and "a: stored version" in pulled.out
    listing = await fleet.run()
    assert listing.status == 0 and "! cannot reach c" in listing.out
    assert "no node agent answers" in (await fleet.run("--node", "c")).err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--node", "d"], 1, "there is no node 'd'"),
        (["remove", "", "--yes"], 1, "has a version ''"),
        (["verify", "../../x"], 1, "has a version '../../x'"),
        (["pull", "/gone", "--yes"], 1, "does not exist"),
        (["pull", " "], 2, "give a Hugging Face id or a folder"),
        (["cancel", "--yes"], 1, "no pull"),
    ],
)
async def test_bad_input_is_named(fleet, folder, arguments, status, message):
    await pull(fleet.stores["a"], folder)
    result = await fleet.run(*arguments)
    assert result.status == status and message in result.err


async def test_a_route_refuses_a_bad_body(fleet):
    async with aiohttp.ClientSession(fleet.urls["a"], headers=bearer(TOKEN)) as session:
        for verb in ("describe", "pull", "cancel", "verify", "remove"):
            for body in (b"", b"{", b"[]", b'{"source": ""}', b'{"actor": "\xff"}'):
                assert (await session.post(f"/v1/models/{verb}", data=body)).status == 400
        removal = {"version_id": "../blobs", "actor": "ann", "fleet_nodes": []}
        assert (await session.post("/v1/models/remove", json=removal)).status == 409
