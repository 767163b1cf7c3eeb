import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUN_BY_OTHERS = {"everything.py", "gpu_kernels.py", "fuzz.py"}  # the fuzzer has no figure, and is in docs/testing.md


@pytest.fixture(scope="module")
def everything():
    return runpy.run_path(str(ROOT / "benchmarks" / "everything.py"))


def test_every_benchmark_is_run_and_has_a_place_in_the_manual(everything):
    scripts = {path.name for path in (ROOT / "benchmarks").glob("*.py") if '"__main__"' in path.read_text()}
    run = {command.split()[0] for command in everything["COMMANDS"].values()}
    assert run == scripts - RUN_BY_OTHERS
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert run <= set(re.findall(r"\w+\.py", manual))


def test_a_second_run_repeats_only_what_broke(everything, tmp_path):
    endings = {"met": "", "missed": "raise SystemExit(1)", "raised": "1 / 0", "misused": "raise SystemExit(2)"}
    for name, ending in endings.items():
        (tmp_path / f"{name}.py").write_text(f"open(__file__ + '.runs', 'a').write('x')\nprint('7 ms')\n{ending}")
    commands = {name: [str(tmp_path / f"{name}.py")] for name in endings}
    for _ in range(2):
        outcomes = everything["run_each"](commands, tmp_path / "out")
        assert outcomes == {"met": "ended well", "missed": "missed a mark", "raised": "broke", "misused": "broke"}
    assert [len((tmp_path / f"{name}.py.runs").read_text()) for name in endings] == [1, 1, 2, 2]
    assert "7 ms" in (tmp_path / "out" / "missed.txt").read_text()
