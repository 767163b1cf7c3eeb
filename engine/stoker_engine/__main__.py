"""Started by the node agent."""

from stoker_core.launch import WorkerSpec, run_child
from stoker_engine.worker import serve

run_child(WorkerSpec, serve)
