"""Choosing kernels, building the C ones, and their guards."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from stoker_kernels.cpu import build
from stoker_kernels.interface import AttentionBatch, LayerCache
from stoker_kernels.select import select_kernels
from support.compiler import needs_compiler

CPU = torch.device("cpu")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A library that builds in an instant, and an empty cache."""
    monkeypatch.setattr(build, "SOURCE_DIR", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "library.c"
    path.write_text("int answer(void) { return 1; }")
    return path


@needs_compiler
def test_the_cpu_gets_the_c_kernels_without_importing_triton():
    script = (
        "import sys, torch; from stoker_kernels.select import select_kernels;"
        "chosen = select_kernels(torch.device('cpu'), 2);"
        "print(chosen.kernels.name[:4], chosen.warning, 'triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cpu-", "None", "False"]


@pytest.mark.parametrize(
    ("device", "choice", "message"),
    [("cpu", "fast", "choose one of"), ("cpu", "triton", "TRITON_INTERPRET=1"), ("cuda", "cpu", "device is cuda")],
)
def test_an_impossible_choice_is_refused(device, choice, message):
    with pytest.raises(ValueError, match=message):
        select_kernels(torch.device(device), 1, choice)


def test_no_compiler_falls_back_with_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    selection = select_kernels(CPU, 1)
    assert selection.kernels.name == "reference"
    assert "no C compiler" in selection.warning and "apt install gcc" in selection.warning


@needs_compiler
def test_a_failed_build_falls_back_with_the_reason(source):
    source.write_text("#error out of coal")
    assert "out of coal" in select_kernels(CPU, 1).warning


@needs_compiler
def test_rounding_is_refused_where_it_would_not_be_faster(monkeypatch):
    monkeypatch.setattr("stoker_kernels.select.load_library", lambda: build.load_library(()))
    with pytest.raises(ValueError, match="lacks AVX512-BF16"):
        select_kernels(CPU, 1, "cpu_bf16")


def test_no_triton_falls_back_with_advice(monkeypatch):
    monkeypatch.setitem(sys.modules, "stoker_kernels.gpu.kernels", None)
    assert "pip install triton" in select_kernels(torch.device("cuda"), 1).warning


@needs_compiler
def test_simultaneous_starts_share_one_library_until_the_source_changes(source):
    with ThreadPoolExecutor(4) as starts:
        assert list(starts.map(lambda _: build.load_library().answer(), range(4))) == [1] * 4
    assert len(list(build.cache_dir().glob("*.so"))) == 1
    source.write_text("int answer(void) { return 2; }")
    assert build.load_library().answer() == 2


@needs_compiler
def test_an_unusable_cache_folder_is_no_obstacle(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert build.load_library().answer() == 1


@needs_compiler
def test_the_caller_counts_as_one_of_the_threads():
    before = {thread.id for thread in psutil.Process().threads()}
    selection = select_kernels(CPU, 4, "cpu")
    assert len({thread.id for thread in psutil.Process().threads()} - before) == 3
    assert selection.warning is None


@needs_compiler
def test_other_layouts_go_to_the_reference():
    x, weight = torch.randn(8, 3).T, torch.randn(5, 8)
    torch.testing.assert_close(select_kernels(CPU, 1, "cpu").kernels.linear(x, weight), x @ weight.T)


@needs_compiler
def test_indices_outside_the_cache_raise():
    kernels, cache, x = (
        select_kernels(CPU, 1, "cpu").kernels,
        LayerCache(*torch.ones(2, 2, 1, 4, 8)),
        torch.ones(1, 1, 8),
    )
    with pytest.raises(IndexError):
        kernels.rope_and_cache(x, x, x, x[0], torch.tensor([8]), cache)
    batch = AttentionBatch(torch.tensor([0, 1]).int(), torch.tensor([1]).int(), torch.tensor([[2]]).int(), 1, 1)
    with pytest.raises(IndexError):
        kernels.paged_attention(x, cache, batch, 1.0)
