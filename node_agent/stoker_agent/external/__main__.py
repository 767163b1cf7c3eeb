"""Started by a node agent, with an `AdapterSpec`."""

from stoker_agent.external.api import serve
from stoker_core.external import AdapterSpec
from stoker_core.launch import run_child

if __name__ == "__main__":
    run_child(AdapterSpec, serve)
