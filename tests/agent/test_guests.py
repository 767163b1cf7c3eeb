"""A node's part in a worker of another node: its ranks, and the weights that they load."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stoker_agent.host.supervisor import NodeContext
from stoker_agent.models.store import DiskModelStore
from stoker_agent.store import open_store
from stoker_agent.workers.guests import Guests
from stoker_agent.workers.keeper import Keeper
from stoker_core.launch import RankSpec, Span, WorkerSpec
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Role
from stoker_fleet.gpu import GpuStatus, Recovery
from stoker_fleet.stored import Version

SPANS = (Span("here", "http://127.0.0.1:1"),)
WIDE = WorkerSpec("wide", "model", "source", Role.MIXED, "127.0.0.1", peer_index=1, layout=Layout(tp=2), spans=SPANS)


class EndedRank:
    pid = 7

    async def wait(self):
        return "exited with status 0"

    async def stop(self):
        pass


async def ask_for_a_rank(folder, faulty_index, recovery):
    """The agent's answer, and the GPUs of each rank that it started."""
    started = []

    def start(launch):
        started.append(launch.spec.worker.gpus_among(2))
        return EndedRank()

    gpus = [GpuStatus(index, device=f"cuda:{index}") for index in range(2)]
    gpus[faulty_index] = msgspec.structs.replace(gpus[faulty_index], recovery=recovery, fault="Xid 79")
    machine = SimpleNamespace(start=start, models=SimpleNamespace(folder=lambda _: None))
    with open_store(folder) as store:
        context = NodeContext(folder, store, "token", lambda: None, machine)
        app = web.Application()
        app.router.add_post("/", Guests("here", [WIDE], context, lambda *_: None, lambda: gpus).host)
        rank = RankSpec(msgspec.structs.replace(WIDE, peer_index=0), 1, 0, ("127.0.0.1", 1), "version")
        async with TestClient(TestServer(app)) as client:
            response = await client.post("/", data=msgspec.json.encode(rank))
            return response.status, await response.text(), started


@pytest.mark.parametrize("recovery", [Recovery.RESET_GPU, Recovery.RESTART_HOST])
async def test_no_rank_starts_on_a_gpu_that_needs_a_person(tmp_path, recovery):
    assert await ask_for_a_rank(tmp_path, 1, recovery) == (400, f"GPU 1 has Xid 79: {recovery}", [])


@pytest.mark.parametrize(("faulty_index", "recovery"), [(0, Recovery.RESTART_HOST), (1, Recovery.RESTART_WORKER)])
async def test_a_rank_starts_despite_another_gpus_fault_or_a_passing_one(tmp_path, faulty_index, recovery):
    assert await ask_for_a_rank(tmp_path, faulty_index, recovery) == (200, "(process 7) exited with status 0", [[1]])


@asynccontextmanager
async def agent(folder, guest_ids):
    with open_store(folder / "node") as store:
        models = DiskModelStore(folder / "models", "here")
        yield Keeper("here", store, models, guest_ids=guest_ids), models


async def held(keeper, models):
    keeper.tend()
    return {holding.version.id: holding.needed_by for holding in (await models.inventory()).versions}


async def test_a_guests_weights_outlast_the_agent_until_the_fleet_file_drops_the_guest(tmp_path, tiny_model):
    async with agent(tmp_path, ["wide"]) as (keeper, models):
        models.start_pull("by the lead", str(tiny_model))
        while not ((pull := models.status().pulls[0]).version or pull.error):
            await asyncio.sleep(0.01)
        version_id = pull.version.id
        keeper.keep_for_guest("wide", Version(version_id, str(tiny_model)))
        keeper.claim()
        models.stop_pull(pull.key)
        assert await held(keeper, models) == {version_id: ["here"]}
    async with agent(tmp_path, ["wide"]) as (keeper, models):
        assert await held(keeper, models) == {version_id: ["here"]}
    async with agent(tmp_path, []) as (keeper, models):
        assert await held(keeper, models) == {}
