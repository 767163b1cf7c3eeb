"""Every family under every kind of layout, as real processes, against `transformers`."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker_core.network import listen
from stoker_core.parallel.layout import Layout
from support.families import NAMES, WITH_EXPERTS, write_variant
from support.generating import BRIEF_REQUESTS, assert_answers_match
from support.oracle import oracle_for

FULL = pytest.mark.full
ON_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


def run_ranks(layout, folders, out, device="cpu"):
    with ExitStack() as stack:
        listeners = [stack.enter_context(listen("127.0.0.1")) for _ in folders]
        jobs = [(str(f), each.getsockname()[1], each.fileno()) for f, each in zip(folders, listeners, strict=True)]
        processes = []
        for rank in range(layout.ranks):
            arguments = json.dumps([rank, (layout.tp, layout.pp, layout.ep), device, jobs, str(out)])
            process = subprocess.Popen(
                [sys.executable, "-m", "support.rank_process", arguments],
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
                pass_fds=[] if rank else [each.fileno() for each in listeners],
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        assert [process.wait(600) for process in processes] == [0] * layout.ranks
    return [pickle.loads((out / str(rank)).read_bytes()) for rank in range(layout.ranks)]


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        pytest.param(Layout(2, 1, 2), ["kimi-int4", "scout"], id="quick"),
        pytest.param(Layout(tp=2), NAMES, id="tp2", marks=FULL),
        pytest.param(Layout(pp=2), NAMES, id="pp2", marks=FULL),
        pytest.param(Layout(2, 1, 2), WITH_EXPERTS, id="ep2", marks=FULL),
        pytest.param(Layout(2, 2), NAMES, id="tp2 pp2", marks=FULL),
        pytest.param(Layout(4, 1, 2), ["kimi-int4"], id="tp4 ep2", marks=FULL),
    ],
)
def test_a_layout_matches_transformers_and_no_rank_holds_the_whole(variants, tmp_path, layout, names):
    folders = {name: write_variant(variants, name) for name in names}
    ranks = run_ranks(layout, [served for served, _ in folders.values()], tmp_path)
    for name, (served, reference) in folders.items():
        print(name)
        assert_answers_match(BRIEF_REQUESTS, *ranks[0][name][0], oracle_for(reference))
        stored_bytes = sum(tensor.nbytes for tensor in load_file(served / "model.safetensors").values())
        assert max(rank[name][1].rank.weight_bytes for rank in ranks) < 0.8 * stored_bytes


@pytest.mark.parametrize(
    "layout", [pytest.param(each, marks=ON_GPUS) for each in (Layout(2), Layout(1, 2), Layout(2, 1, 2))], ids=str
)
def test_a_layout_matches_transformers_over_nccl(variants, tmp_path, layout):
    folders = {name: write_variant(variants, name) for name in ("kimi-int4", "deepseek-fp8")}  # which are float32
    ranks = run_ranks(layout, [served for served, _ in folders.values()], tmp_path, "cuda:0,1")
    for name, (_, reference) in folders.items():
        assert_answers_match(BRIEF_REQUESTS, *ranks[0][name][0], oracle_for(reference), 3e-3)
