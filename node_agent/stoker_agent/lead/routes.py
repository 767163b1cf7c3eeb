"""The lead's part of the control API."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from stoker_agent.endpoint import endpoint
from stoker_agent.lead.lead import Lead
from stoker_core.launch import json_response
from stoker_fleet.control import HistoryQuery
from stoker_fleet.operation import AutopilotSwitch, Cancellation, Change, Submission

_ROUTES: dict[str, tuple[object, Callable[..., Awaitable[object]]]] = {
    "/v1/lead/forecast": (str, Lead.forecast),
    "/v1/lead/preview": (Change, Lead.preview),
    "/v1/lead/operations": (Submission, Lead.submit),
    "/v1/lead/operations/{operation_id:-?[0-9]{1,40}}/cancel": (Cancellation, Lead.cancel),
    "/v1/lead/autopilot": (AutopilotSwitch, Lead.switch_autopilot),
    "/v1/lead/history": (HistoryQuery, Lead.history),
}


def lead_routes(lead: Lead) -> list[web.RouteDef]:
    return [endpoint(path, body_type, partial(handle, lead)) for path, (body_type, handle) in _ROUTES.items()]


def refusing_routes(reason: str) -> list[web.RouteDef]:
    async def refuse(_: web.Request) -> web.Response:
        return json_response({"error": reason}, 409)

    return [web.post(path, refuse) for path in _ROUTES]
