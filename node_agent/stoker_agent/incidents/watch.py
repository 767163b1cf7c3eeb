"""Opens and closes incidents, whether or not a console is open."""

from aiohttp import web

from stoker_agent.duty import Post


class IncidentWatch:
    def __init__(self, post: Post) -> None:
        self._post = post

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self) -> None:
        pass
