"""Becomes `mooncake_master`. Its metrics take over the port that the agent bound for this process."""

import os
import socket

from stoker_agent.cluster_cache.specs import CLIENT_TTL_S, MasterSpec
from stoker_core.launch import run_child
from stoker_core.mooncake import master_program, split_address
from stoker_core.network import listen

_LEASE_MS = 2000  # long enough for a read. Whatever is looked up cannot be evicted for this long
_RPC_THREADS = 4


async def become_master(spec: MasterSpec, listener: socket.socket, _token: str) -> None:
    program = master_program()
    host, metrics_port = listener.getsockname()[:2]
    rpc_port = split_address(spec.address)[1]
    listen(host, rpc_port).close()  # for a clear error if it is taken
    listener.close()
    flags = {
        "rpc_address": host,
        "rpc_port": rpc_port,
        "metrics_host": host,
        "metrics_port": metrics_port,
        "rpc_thread_num": _RPC_THREADS,
        "client_ttl": CLIENT_TTL_S,
        "default_kv_lease_ttl": _LEASE_MS,
        "allocation_strategy": "random",  # by free space, all writes would go to a node that has just joined
        "enable_offload": str(spec.offloads).lower(),
        "minloglevel": 2,  # errors. Below that, a full store logs a hundred lines a second
    }
    os.execv(program, [str(program), *(f"--{name}={value}" for name, value in flags.items())])


if __name__ == "__main__":
    run_child(MasterSpec, become_master)
