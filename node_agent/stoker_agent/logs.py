"""Serves the logs of the node's processes."""

from aiohttp import web

from stoker_agent.duty import Post


class LogShelf:
    def __init__(self, post: Post) -> None:
        self._post = post

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self) -> None:
        pass
