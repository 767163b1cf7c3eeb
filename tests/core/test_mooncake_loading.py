"""A stand-in for Mooncake's CUDA build asks the real dynamic loader for a library, by the name that the build has."""

import os
import subprocess
import sys

import pytest

from support.compiler import needs_compiler

STAND_IN = """
import ctypes, os
try:
    ctypes.CDLL({library!r})
except OSError as error:
    raise ImportError(str(error)) from None
TransferEngine = os.environ.get("MC_LOG_LEVEL")
"""
LOAD = """
import os
from stoker_core import errors, mooncake
try:
    print(mooncake.load_transfer_engine(), os.environ.get("MC_LOG_LEVEL"))
except errors.StokerError as error:
    print(error)
"""


def loading(site, source, **variables):
    (site / "mooncake").mkdir(exist_ok=True)
    (site / "mooncake/__init__.py").touch()
    (site / "mooncake/engine.py").write_text(source)
    environment = {name: value for name, value in os.environ.items() if name != "MC_LOG_LEVEL"}
    environment |= {"PYTHONPATH": str(site), **variables}
    return subprocess.check_output([sys.executable, "-B", "-c", LOAD], env=environment, text=True).strip()


@needs_compiler
@pytest.mark.parametrize("folder", ["nvidia/cuda_runtime/lib", "nvidia/cu13/lib"])
def test_the_cuda_runtime_of_torchs_wheels_is_found_with_no_torch_imported(tmp_path, folder):
    library = "libcudart.so.99"  # which no host has
    source = STAND_IN.format(library=library)
    assert f"cannot load ({library}" in loading(tmp_path, source)
    (tmp_path / folder).mkdir(parents=True)
    compiler = os.environ.get("CC", "cc").split()
    build = [*compiler, "-shared", f"-Wl,-soname,{library}", "-o", tmp_path / folder / library, "-xc", os.devnull]
    subprocess.run(build, check=True)
    assert loading(tmp_path, source) == "WARNING None"


def test_the_operators_log_level_stands(tmp_path):
    assert loading(tmp_path, STAND_IN.format(library=None), MC_LOG_LEVEL="TRACE") == "TRACE TRACE"


@pytest.mark.parametrize(
    ("library", "remedy"),
    [
        ("libcudart.so.12", "nvidia-cuda-runtime-cu12"),
        ("libcudart.so.13", "nvidia-cuda-runtime==13"),
        ("libcuda.so.1", "mooncake-transfer-engine-non-cuda"),
        ("libmlx5.so.1", "ibverbs-providers"),
    ],
)
def test_each_missing_library_has_its_remedy(tmp_path, library, remedy):
    source = f"raise ImportError('{library}: cannot open shared object file')"
    assert remedy in loading(tmp_path, source).partition("Run: ")[2]
