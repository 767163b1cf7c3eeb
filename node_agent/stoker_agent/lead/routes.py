"""The lead's part of the control API."""

from aiohttp import web

from stoker_agent.endpoint import endpoint
from stoker_agent.lead.lead import Lead
from stoker_core.launch import json_response
from stoker_fleet.control import HistoryQuery
from stoker_fleet.operation import AutopilotSwitch, Cancellation, Change, Submission


def lead_routes(lead: Lead) -> list[web.RouteDef]:
    return [
        endpoint("/v1/lead/forecast", str, lead.forecast),
        endpoint("/v1/lead/preview", Change, lead.preview),
        endpoint("/v1/lead/operations", Submission, lead.submit),
        endpoint("/v1/lead/operations/{operation_id:-?[0-9]{1,40}}/cancel", Cancellation, lead.cancel),
        endpoint("/v1/lead/autopilot", AutopilotSwitch, lead.switch_autopilot),
        endpoint("/v1/lead/history", HistoryQuery, lead.history),
    ]


def refusing_routes(reason: str) -> list[web.RouteDef]:
    async def refuse(_: web.Request) -> web.Response:
        return json_response({"error": reason}, 409)

    return [web.post("/v1/lead/{rest:.*}", refuse)]
