"""Clients that are slow to read a batch's results."""

import asyncio
import json

import aiohttp
from aiohttp import web

from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.queue import BatchState
from stoker_fleet.queue_wire import BatchAnswer, Response, Tokens
from stoker_gateway.backend import Caller
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.queue import batches
from stoker_gateway.workers_ai.routes import add_workers_ai_routes
from support.scripted_backend import ScriptedBackend

TEXT = "x" * 12 * 2**20  # more than the sockets take unread


class Lead:
    def __init__(self):
        self.polls, self._content = 0, json.dumps(TEXT).encode()

    async def ask(self, path, wanted, answer_type, timeout_s):
        self.polls += not wanted.cancel
        await asyncio.sleep(0)
        return BatchAnswer(BatchState.FINISHED, "m", 1, 1, Tokens(3, 1, 2), [Response("r", True, self._content)])


async def test_unread_results_are_bounded_for_each_tenant_and_in_all(monkeypatch):
    monkeypatch.setattr(batches, "MAX_UNREAD_BYTES", 2 * len(TEXT))
    lead, app, listener = Lead(), web.Application(middlewares=[openai_errors]), listen("127.0.0.1")
    add_workers_ai_routes(app, ScriptedBackend(), lambda request: Caller(request.query["t"]), batches.LeadBatches(lead))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with serving(app, listener), aiohttp.ClientSession(url) as session:

        def poll(tenant, **more):
            return session.post(f"/ai/run/m?t={tenant}", json={"request_id": "b", **more})

        anas, again, bos, cys = [await poll(tenant) for tenant in ("ana", "ana", "bo", "cy")]
        assert [each.status for each in (anas, again, bos, cys)] == [200, 429, 200, 429]
        assert lead.polls == 2 and again.headers["Retry-After"] and anas.headers["x-request-id"]
        assert (await poll("ana", cancel=True)).status == 200

        (response,) = (await anas.json())["result"]["responses"]
        assert response == {"id": 0, "result": TEXT, "success": True, "external_reference": "r"}
        bos.close()
        for tenant in ("ana", "bo"):  # whether it read them or left
            async with asyncio.timeout(30):
                while (await poll(tenant)).status != 200:
                    await asyncio.sleep(0.01)
