"""One stand-in as a process, until it is signalled."""

import argparse
import sys
import threading
import time
from pathlib import Path

KV_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both", "null": "both"}


def main():
    sys.path[0] = str(Path(__file__).parents[2])
    from support.stand_ins import Sglang, Vllm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--model", default="weights-1")
    parser.add_argument("--served-model-name")
    parser.add_argument("--role", choices=["both", "prefill", "decode", *KV_ROLES], default="both")
    parser.add_argument("--connector", choices=["nixl", "mooncake"])
    parser.add_argument("--bootstrap-port", type=int, default=0)
    parser.add_argument("--api-key")
    parser.add_argument("--no-role-switch", action="store_true")
    parser.add_argument("--load-s", type=float, default=0, help="how long it takes to open its port")
    flags = parser.parse_args()
    common = {
        "model": flags.model,
        "served_name": flags.served_model_name,
        "role": KV_ROLES.get(flags.role, flags.role),
        "host": flags.host,
        "port": flags.port,
        "bootstrap_port": flags.bootstrap_port,
        "api_key": flags.api_key,
    }
    time.sleep(flags.load_s)
    if flags.engine == "vllm":
        server = Vllm(connector=flags.connector, **common)
    else:
        server = Sglang(switches_role=not flags.no_role_switch, **common)
    with server:
        threading.Event().wait()


if __name__ == "__main__":
    main()
