"""What a host needs installed."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator

from stoker_console.doctor.finding import Finding, Verdict
from stoker_core.errors import StokerError
from stoker_core.network import is_loopback
from stoker_fleet.config import FleetConfig, host_and_port
from stoker_fleet.fleet_file.files import read_webhook

_MOONCAKE_DEADLINE_S = 20
_LOAD_MOONCAKE = """
import sys
from stoker_core import errors, mooncake
try:
    mooncake.load_transfer_engine(), mooncake.load_store()
except errors.StokerError as error:
    sys.exit(str(error))
"""
_BUILD_DEADLINE_S = 28  # within that of every check, whose advice is for a sick device
_BUILD_KERNELS = """
import ctypes, sys
from stoker_kernels.cpu import build
try:
    name = build.load_library().stoker_instruction_set
except build.BuildError as error:
    sys.exit(str(error))
name.restype = ctypes.c_char_p
print(name().decode())
"""


def check_compiler() -> Iterator[Finding]:
    """Builds the CPU kernels as a worker would, which also spares its first start the wait."""
    name = (shlex.split(os.environ.get("CC", "")) or ["cc"])[0]
    fix, slow = "`sudo apt-get install gcc libc6-dev`, or point CC at one", "workers fall back to slow PyTorch kernels"
    if not (path := shutil.which(name)):
        detail = f"there is no {name}, which Triton and the fast CPU kernels need: {slow}"
        yield Finding("compiler", Verdict.WARNING, detail, fix)
        return
    output, problem = _run_apart(_BUILD_KERNELS, _BUILD_DEADLINE_S)
    if problem:
        yield Finding("compiler", Verdict.WARNING, f"{problem.partition('; ')[0]}: {slow}", fix)
    else:
        yield Finding("compiler", Verdict.OK, f"{path} builds the cpu-{output} kernels")


def _run_apart(code: str, deadline_s: int) -> tuple[str, str | None]:
    """Its output, and what went wrong."""
    command = [sys.executable, "-c", code]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=deadline_s
        )
    except subprocess.TimeoutExpired:
        return "", f"it did not load in {deadline_s} s"
    last_line = result.stderr.strip().rpartition("\n")[2] or f"loading it ends with status {result.returncode}"
    return result.stdout.strip(), last_line if result.returncode else None


def check_mooncake(fleet: FleetConfig | None) -> Iterator[Finding]:
    """In a process of its own, since a build for another CUDA may crash as it loads."""
    _, problem = _run_apart(_LOAD_MOONCAKE, _MOONCAKE_DEADLINE_S)
    if problem is None:
        yield Finding("Mooncake", Verdict.OK, "the Transfer Engine and the Store load")
        return
    detail, _, fix = problem.partition(". Run: ")
    fix = fix or "install the build for this host: Stoker's mooncake, cuda12 or cuda13 extra"
    if fleet and (fleet.transport == "mooncake" or fleet.cluster_cache):
        yield Finding("Mooncake", Verdict.FAILED, f"{detail}, and this fleet needs it", fix)
    elif fleet is None or (fleet.transport == "auto" and spans_hosts(fleet)):
        yield Finding("Mooncake", Verdict.WARNING, f"{detail}, so KV moves over the built-in TCP transport", fix)
    else:
        yield Finding("Mooncake", Verdict.SKIPPED, f"{detail}; this fleet does not use it")


def check_webhooks(fleet: FleetConfig | None) -> Iterator[Finding]:
    """Any agent may have to page, when the lead is down."""
    for number, entry in enumerate(fleet.webhooks if fleet else (), 1):
        try:
            read_webhook(entry)
        except StokerError as error:
            yield Finding("webhooks", Verdict.FAILED, str(error), "copy the webhook's secret files to every host")
        else:
            yield Finding("webhooks", Verdict.OK, f"{number} ({entry.format}): `stoker incidents test-page` tries it")


def spans_hosts(fleet: FleetConfig) -> bool:
    return not all(is_loopback(host_and_port(node.url)[0]) for node in fleet.nodes)
