"""Whether Mooncake loads here, and what workers and storage processes must agree on to share its Store."""

import asyncio
import ctypes
import importlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker_core.errors import StokerError
from stoker_core.network import is_loopback

_PLAIN_BUILD = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
_CONNECT_DEADLINE_S = 2.0
LENDING_UNIT_BYTES = 16 * 2**20  # the store would round a node's memory up to this

# Notes that Stoker's processes leave each other in the store. Each is a decimal number.
METRICS_PORT_KEY = "stoker/note/1/metrics-port"
FLUSHED_KEY = "stoker/note/1/flushed-at-ms"
NOTE_BUFFER_BYTES = 2**16

_LOG_LEVEL_VARIABLE = "MC_LOG_LEVEL"  # unlike the other settings here, it is read only as Mooncake loads
_STORE_SETTINGS = {
    "MC_RPC_TIMEOUT_MS": "2000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "2",
    "MC_TCP_STATUS_TIMEOUT_SEC": "2",
}


def load_transfer_engine() -> Any:
    return _load("mooncake.engine", log_level="WARNING").TransferEngine


def load_store() -> Any:
    return _load("mooncake.store", log_level="ERROR")


def master_program() -> Path:
    """It links the libraries that the store's module does."""
    return Path(str(load_store().__file__)).with_name("mooncake_master")


def split_address(master: str) -> tuple[str, int]:
    host, _, port = master.rpartition(":")
    return host.strip("[]"), int(port)


async def master_listens(master: str) -> bool:
    """Far cheaper than having Mooncake find out."""
    try:
        async with asyncio.timeout(_CONNECT_DEADLINE_S):
            _, writer = await asyncio.open_connection(*split_address(master))
    except (OSError, UnicodeError):
        return False
    writer.close()
    return True


def store_protocol(host: str, wire: str) -> str:
    has_rdma = any(Path("/sys/class/infiniband").glob("*"))
    return "rdma" if has_rdma and wire != "tcp" and not is_loopback(host) else "tcp"


def join_store(master: str, host: str, wire: str, ssd_folder: str = "") -> Any:
    """A client of the store. Mooncake holds the GIL meanwhile: for seconds, if the master does not answer."""
    protocol = store_protocol(host, wire)
    for name, value in (_STORE_SETTINGS | ({"MC_FORCE_TCP": "1"} if protocol == "tcp" else {})).items():
        os.environ.setdefault(name, value)
    store = load_store().MooncakeDistributedStore()
    offload = {"enable_ssd_offload": bool(ssd_folder), "ssd_offload_path": ssd_folder}
    if code := store.setup(host, "P2PHANDSHAKE", 0, NOTE_BUFFER_BYTES, protocol, "", master, **offload):
        raise StokerError(f"Mooncake could not join the store at {master} (code {code})")
    return store


def read_note(store: Any, key: str) -> int | None:
    text = store.get(key) if store.is_exist(key) == 1 else b""  # `get` logs every miss
    return int(text) if text.isdigit() and len(text) < 20 else None


def write_note(store: Any, key: str, value: int) -> int:
    """Returns Mooncake's code."""
    config = load_store().ReplicateConfig()
    config.with_hard_pin = True
    store.remove(key, True)
    return int(store.put(key, b"%d" % value, config))


@cache
def _load(module: str, log_level: str) -> ModuleType:
    _load_cuda_runtime()
    operator_chose = _LOG_LEVEL_VARIABLE in os.environ
    os.environ.setdefault(_LOG_LEVEL_VARIABLE, log_level)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise StokerError(
            f"Mooncake is not installed. Run: {sys.executable} -m pip install "
            f"{_PLAIN_BUILD} (on a GPU host, use Stoker's cuda12 or cuda13 extra)"
        ) from error
    except ImportError as error:
        raise StokerError(f"Mooncake cannot load ({error}). Run: {_remedy(str(error))}") from error
    finally:
        if not operator_chose:  # or the processes that this one starts would take it for the operator's
            os.environ.pop(_LOG_LEVEL_VARIABLE, None)


def _load_cuda_runtime() -> None:
    """Mooncake's CUDA builds look for it only among the system's libraries, and torch's wheels put it elsewhere.

    A system's copy that got in first would also become torch's, whatever its version. Loading it touches no GPU.
    """
    wheels = find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for library in Path(folder).glob("*/lib/libcudart.so.*"):
            with suppress(OSError):  # Mooncake will say that it is missing, if it needs it
                ctypes.CDLL(str(library))


def _remedy(error: str) -> str:
    pip, builds = f"{sys.executable} -m pip", "mooncake-transfer-engine mooncake-transfer-engine-cuda13"
    if "libcudart.so.12" in error:
        return f"{pip} install 'nvidia-cuda-runtime-cu12>=12.8'"
    if "libcudart.so.13" in error:
        return f"{pip} install 'nvidia-cuda-runtime==13.*'"
    if "libcuda.so" in error:
        swap = f"{pip} uninstall {builds} && {pip} install --force-reinstall --no-deps {_PLAIN_BUILD}"
        return f"{swap} (on a GPU host, install the NVIDIA driver instead)"
    return "sudo apt-get install libibverbs1 libcurl4 libnuma1 ibverbs-providers"
