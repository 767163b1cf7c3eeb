"""The node's gateway's requests, for operators."""

from aiohttp import web

from stoker_agent.duty import Post


class RequestDesk:
    def __init__(self, post: Post) -> None:
        self._post = post

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self) -> None:
        pass
