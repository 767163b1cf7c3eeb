"""`stoker plan` and the previews count a draft. Its file's size and its config say what they should find."""

import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from stoker_agent.lead.fit import Drafted, fit, load_s
from stoker_core.errors import StokerError
from stoker_core.parallel.draft_needs import DraftNeeds
from stoker_core.protocol import Role
from stoker_core.report import WorkerReport
from stoker_fleet.state import State, WorkerStatus
from support.eagle import write_tiny_head, write_tiny_target
from support.fleet import stoker

GIB = 2**30


def test_a_plan_counts_a_drafts_weights_and_kv_and_refuses_a_misfit(tmp_path):
    model = write_tiny_target(tmp_path / "model", "llama")
    head = write_tiny_head(tmp_path / "head", model)
    config = json.loads((model / "config.json").read_text())
    token_width = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]

    def plan(*flags):
        return stoker("plan", model / "config.json", "--gpus", "1xH100", *flags)

    plain, drafted = (json.loads(plan("--json", "--speculate", each).stdout) for each in ("ngram", head))
    parameters = sum(tensor.numel() for tensor in load_file(head / "model.safetensors").values())
    assert drafted["draft"]["weight_bytes"] == pytest.approx(2 * parameters, rel=0.01) and "draft" not in plain
    assert drafted["ranks"][0]["overhead_bytes"]["draft weights"] == drafted["draft"]["weight_bytes"]
    assert drafted["draft"]["kv_share"] == pytest.approx(32 / (token_width + 32))
    assert drafted["kv_bytes"] / plain["kv_bytes"] == pytest.approx(1 + 32 / token_width)

    refused = plan("--speculate", write_tiny_head(tmp_path / "narrow", model, hidden_size=64))
    assert refused.returncode == 1 and "64 wide" in refused.stderr and "Traceback" not in refused.stderr


def test_a_draft_decides_whether_new_weights_fit_beside_the_old_or_at_all():
    report = WorkerReport(
        Role.MIXED, device="cuda:0", device_free_bytes=20 * GIB, weight_bytes=10 * GIB, start_phases_s={"loading": 20}
    )
    workers = [WorkerStatus("w", "n", "model", Role.MIXED, State.READY, report=report)]
    node = SimpleNamespace(id="n", workers=[], status=SimpleNamespace(host=SimpleNamespace(hostname="host")))
    fleet, draft = SimpleNamespace(nodes=[node]), DraftNeeds(10 * GIB, 11 * GIB, 0.1)

    def is_beside(weight_bytes, drafted):
        return fit(fleet, fleet, workers, weight_bytes, drafted=drafted)[0].beside

    assert is_beside(10 * GIB, Drafted()) and not is_beside(10 * GIB, Drafted(draft, draft))
    assert not is_beside(25 * GIB, Drafted(draft, draft))  # the old draft makes room for the new
    with pytest.raises(StokerError, match=r"the weights and their draft take 36 GiB"):
        is_beside(25 * GIB, Drafted(new=draft))
    assert [load_s(workers, 30 * GIB, each) for each in (Drafted(), Drafted(draft, draft))] == [60, 40]
