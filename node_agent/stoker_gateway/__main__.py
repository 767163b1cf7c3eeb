"""Started by the node agent."""

from stoker_core.launch import run_child
from stoker_fleet.control import GatewaySpec
from stoker_gateway.server import serve

run_child(GatewaySpec, serve)
