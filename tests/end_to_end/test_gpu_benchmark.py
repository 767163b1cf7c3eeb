import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_the_gpu_benchmark_passes_its_rehearsal():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    result = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok   the decode worker computed no prompt token" in result.stdout
    assert "ok   mix_experts (int4)" in result.stdout and "ok   EP2 on cpu" in result.stdout
    marks = re.findall(r"^(?:met |MISS) ([\w ]+?)(?::| \[)", result.stdout, re.MULTILINE)
    assert set(marks) == {"decode attention", "prefill attention", "1 stream", "4 streams", "disk to first token"}
