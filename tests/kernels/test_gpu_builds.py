"""Runs `gpu_builds.py` on Triton 3.6, as GPU hosts have it, and a part of it on the current release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HOSTS_TRITON = Path(__file__).parents[2] / ".triton-3.6"

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def run_python(*arguments, **variables):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(chosen, **variables):
    run_python("-m", "pytest", "-q", Path(__file__).with_name("gpu_builds.py"), "-k", chosen, **variables)


@pytest.mark.parametrize("chosen", ["sm_90", "sm_80 and not fp8"])
def test_every_kernel_compiles_on_triton_3_6(chosen):
    version = run_python("-c", "import triton; print(triton.__version__)", PYTHONPATH=str(HOSTS_TRITON))
    assert version.startswith("3.6."), "run `make .triton-3.6/installed`"
    build(chosen, PYTHONPATH=str(HOSTS_TRITON))


def test_every_kernel_compiles_on_the_current_triton():
    build("sm_90 and (llama-8b or kimi-tp8) and not fp8")
