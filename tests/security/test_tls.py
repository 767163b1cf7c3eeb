"""Certificates as OpenSSL judges them, and what a fleet file may leave open."""

import asyncio
import os
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import tomli_w
from aiohttp import web

from stoker_agent.access import check_bound_address
from stoker_console.doctor.security import check_certificates, check_exposure, firewall_rules
from stoker_core.errors import StokerError
from stoker_core.launch import serving
from stoker_core.network import http_url, listen
from stoker_core.tls import TLS_VARIABLE, TlsFiles, server_context
from stoker_engine.transfer.lane import SocketLane
from stoker_fleet.certificates import make_ca, make_request
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet
from stoker_fleet.session import fleet_session
from support.secure_fleet import TOKEN, write_fleet, write_tls

HOST = "127.0.0.1"
TLS = {"ca_file": "ca.pem", "cert_file": "host.pem", "key_file": "host.key"}
BAD_CERTIFICATES = [
    ({"host": HOST, "days": -1}, "has expired"),
    ({"host": "elsewhere.internal"}, "for another name"),
    ({"host": HOST, "signer": make_ca("test")}, "not signed by the fleet's CA"),
    ({"host": HOST, "signer": make_ca("another")}, "not signed by the fleet's CA"),
]


@asynccontextmanager
async def an_empty_server(tls):
    with listen(HOST) as listener:
        async with serving(web.Application(), listener, tls=tls):
            yield http_url(*listener.getsockname(), secure=True)


async def test_an_agent_that_lacks_a_route_is_taken_for_an_earlier_release(tmp_path):
    tls = write_tls(tmp_path, HOST)
    async with an_empty_server(tls) as url, fleet_session(TOKEN, tls) as session:
        with pytest.raises(StokerError, match="no such route, so it may be of an earlier release"):
            await AgentLink("node", url, session).post("/v1/keys")


async def failure_at(url, tls):
    async with fleet_session(TOKEN, tls) as session:
        await (link := AgentLink("node", url, session)).refresh()
        return link.error


@pytest.mark.parametrize(("certificate", "message"), BAD_CERTIFICATES)
async def test_a_bad_certificate_is_explained_and_its_renewal_needs_no_restart(tmp_path, certificate, message):
    config, tls = write_fleet(tmp_path, HOST, [[]]), write_tls(tmp_path, **certificate)
    (finding,) = check_certificates(config, config.nodes)
    assert finding.verdict == "failed" and message in finding.detail
    async with an_empty_server(tls) as url:
        assert message in await failure_at(url, tls)
        write_tls(tmp_path, HOST)
        assert await failure_at(url, tls) == "it answers with HTTP 404"
        (tmp_path / "host.key").write_bytes(make_request()[1])  # half of the next renewal
        assert await failure_at(url, tls) == "it answers with HTTP 404"


async def test_a_server_without_tls_is_explained(tmp_path):
    async with an_empty_server(None) as url:
        assert "handshake failed" in await failure_at(url, write_tls(tmp_path, HOST))


def test_the_doctor_warns_before_expiry(tmp_path):
    config = write_fleet(tmp_path, HOST, [[]])
    assert [each.verdict for each in check_certificates(config, config.nodes)] == ["ok", "ok"]
    write_tls(tmp_path, HOST, days=20)
    assert [each.verdict for each in check_certificates(config, config.nodes)] == ["ok", "warning"]
    assert (tmp_path / "host.key").stat().st_mode & 0o077 == 0


def test_files_that_are_no_certificate(tmp_path):
    tls = write_tls(tmp_path, HOST)
    with pytest.raises(StokerError, match="not a certificate and its key"):
        server_context(TlsFiles(tls.ca_file, tls.ca_file, tls.key_file))
    with pytest.raises(StokerError, match="No such file"):
        server_context(TlsFiles(tls.ca_file, str(tmp_path / "none"), tls.key_file))


async def test_a_kv_pull_never_sends_the_token_and_never_the_same_proof(tmp_path, monkeypatch):
    monkeypatch.setenv(TLS_VARIABLE, msgspec.json.encode(write_tls(tmp_path, HOST)).decode())
    heard = asyncio.Queue()

    async def holder(reader, writer):
        writer.write(os.urandom(32))
        heard.put_nowait(await reader.read())
        writer.close()

    async with await asyncio.start_server(holder, HOST, family=socket.AF_INET) as server:
        ticket = SimpleNamespace(host=HOST, port=server.sockets[0].getsockname()[1])
        for _ in range(2):
            async with SocketLane(4096, TOKEN, None, None).connect(ticket):
                pass
        first, second = await heard.get(), await heard.get()
    assert first and first != second and TOKEN.encode() not in first + second


def rack(folder, url="https://10.0.0.1:7000", gateway="https://0.0.0.0:8000", **changes):
    """Only read: nothing listens at these addresses, or connects to them."""
    node = {"id": "a", "url": url, "gateway": {"url": gateway, "require_key": True}}
    content = {"version": 2, "tls": TLS, "trusted_networks": ["10.0.0.0/24", "fd00::/64"], "models": [{"source": "m"}]}
    content = {key: value for key, value in (content | {"nodes": [node]} | changes).items() if value}
    (folder / "fleet.toml").write_text(tomli_w.dumps(content))
    return load_fleet(folder / "fleet.toml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tls": None, "url": "http://10.0.0.1:7000", "gateway": "http://localhost:8000"}, "needs [tls]"),
        ({"gateway": "http://0.0.0.0:8000"}, "needs an https:// url"),
        ({"trusted_networks": None}, "node a is at 10.0.0.1"),
        ({"trusted_networks": None, "url": "https://a.internal:7000"}, "node a is at a.internal"),
        ({"url": "https://10.0.1.1:7000"}, "node a is at 10.0.1.1"),
        ({"cluster_cache": {"master": "10.9.0.1:50051"}}, "cluster_cache.master is at 10.9.0.1"),
    ],
)
def test_version_2_refuses_what_version_1_warns_of(tmp_path, changes, message):
    with pytest.raises(FleetFileError, match=re.escape(message)):
        rack(tmp_path, **changes)
    (finding,) = check_exposure(rack(tmp_path, version=1, **changes))
    assert finding.verdict == "warning" and message in finding.detail


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tls": None}, "needs [tls]"),
        ({"url": "http://10.0.0.1:7000"}, "must begin with https://"),
        ({"trusted_networks": ["10.0.0.1/24"]}, "has host bits set"),
        ({"trusted_networks": ["0.0.0.0/0"]}, "not the whole internet"),
    ],
)
def test_mistakes_in_any_version(tmp_path, changes, message):
    with pytest.raises(FleetFileError, match=re.escape(message)):
        rack(tmp_path, version=1, **changes)


def test_an_agent_checks_the_address_behind_its_name(tmp_path):
    config = rack(tmp_path, url=" HTTPS://A.internal:7000/")
    assert config.nodes[0].url == "https://a.internal:7000"
    check_bound_address(config, "a", "10.0.0.7")
    with pytest.raises(StokerError, match="does not cover"):
        check_bound_address(config, "a", "10.0.1.7")


def test_firewall_rules_leave_open_only_the_guarded_ports(tmp_path):
    rules = firewall_rules(rack(tmp_path), [])
    in_order = ["ip saddr 10.0.0.0/24 accept", "ip6 saddr fd00::/64 accept", "{ 22, 7000, 8000 } accept", "tcp drop"]
    assert sorted(in_order, key=rules.index) == in_order


def test_nothing_unpickles_or_runs_a_models_code():
    """torch's `*_object` collectives pickle too."""
    forbidden = re.compile(
        r"import (\w*pickle|marshal|shelve|dill|multiprocessing)\b|from (\w*pickle|marshal|multiprocessing)\b"
        r"|(gather|scatter)_object|object_list\(|trust_remote_code|allow_pickle|(?<![\w.])(eval|exec)\("
        r"|torch\.load\((?!.*weights_only=True)"
    )
    files = list(Path(__file__).parents[2].glob("*/stoker_*/**/*.py"))
    assert len(files) > 100
    assert [(file.name, found[0]) for file in files if (found := forbidden.search(file.read_text()))] == []
