"""A plain install, with no extras, in an environment of its own and away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_up_runs_from_a_wheel_and_from_a_git_url(tmp_path, tiny_model):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, stoker = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/stoker"
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=tmp_path)
        up = ("up", "--model", tiny_model, "--port", 0, "--state-dir", "state", "--duration", 1)
        assert "worker-1" in run(stoker, *up, cwd=tmp_path)
        assert "with cpu-" in (tmp_path / "state/nodes/node-0/worker-0.log").read_text(), "the C sources are shipped"
        script = "from stoker_console.ui.app import ConsoleApp as app; import inspect; print(inspect.getfile(app))"
        app_file = Path(run(tmp_path / "venv/bin/python", "-c", script, cwd=tmp_path).strip())
        assert app_file.is_relative_to(tmp_path) and list(app_file.parent.glob("*.tcss"))
        run(pip, "uninstall", "--yes", "stoker", cwd=tmp_path)
