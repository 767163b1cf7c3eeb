"""A gateway without keys serves programs behind any proxy, and no web page."""

from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stoker_gateway.browsers import keep_pages_out
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.tenants.door import Door


async def test_the_origin_decides_and_the_host_does_not():
    async def answer(_):
        return web.Response()

    door = Door("token", [], False, SimpleNamespace(ring=SimpleNamespace(keys={}, required=False)))
    app = web.Application(middlewares=[openai_errors, door.middleware(()), keep_pages_out(())])
    app.router.add_route("*", "/", answer)
    async with TestClient(TestServer(app), headers={"Host": "llm.example.com"}) as client:
        for method in ("GET", "POST"):
            assert (await client.request(method, "/")).status == 200
            for origin in ("http://llm.example.com", "https://page.example", "null"):
                assert (await client.request(method, "/", headers={"Origin": origin})).status == 403
