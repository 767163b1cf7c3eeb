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


def test_up_runs_from_a_wheel_and_a_git_url_installs_the_same_files(tmp_path, tiny_model):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    install = (tmp_path / "venv/bin/pip", "install", "--no-compile")
    run(*install, "-c", ROOT / "constraints.txt", next(tmp_path.glob("*.whl")), cwd=tmp_path)
    up = ("up", "--model", tiny_model, "--port", 0, "--state-dir", "state", "--duration", 1)
    assert "worker-1" in run(tmp_path / "venv/bin/stoker", *up, cwd=tmp_path)
    assert "with cpu-" in (tmp_path / "state/nodes/node-0/worker-0.log").read_text(), "the C sources are shipped"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert Path("stoker_console/ui/console.tcss") in files_in(packages)

    run(*install, "--no-deps", "--target", "from-git", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert files_in(tmp_path / "from-git") == files_in(packages)
    assert (tmp_path / "from-git/bin/stoker").exists()


def files_in(packages):
    return {file.relative_to(packages) for file in packages.glob("stoker_*/**/*.*") if file.suffix != ".pyc"}
