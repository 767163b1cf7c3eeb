"""Which of an agent's routes a read-only token may call."""

from aiohttp import web

from stoker_fleet.control import READ_PREFIX

# Previews are not among them: one can make the lead open any path or model hub.
_READS = frozenset(
    {
        "/v1/status",
        "/v1/stream",
        "/v1/routes",
        "/v1/cache/resizes",
        "/v1/models/list",
        "/v1/lead/forecast",
        "/v1/lead/history",
    }
)


def only_reads(request: web.Request) -> bool:
    """Judged by the route that the request matched, so no spelling of a path gets past it."""
    resource = request.match_info.route.resource
    return resource is not None and (resource.canonical in _READS or resource.canonical.startswith(READ_PREFIX))
