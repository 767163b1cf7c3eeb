"""Fleets that speculate, driven by the commands. `transformers` says what the real ones should answer."""

import json
import os
import signal

import pytest

from support.checkpoints import write_tiny_checkpoint
from support.eagle import write_tiny_head, write_tiny_target
from support.fleet import eventually, fleet_up, simulated_fleet
from support.own_fleet import own_fleet
from support.streams import PROMPTS, UNHURRIED, answer, continuous_streams, do, reference_text


def figures(fleet, name):
    return [worker["speculation"].get(name) for worker in fleet.workers().values()]


def test_a_length_is_previewed_set_audited_and_kept(tmp_path):
    with simulated_fleet(tmp_path, 2, "--speculate", "ngram", "--speculate-tokens", 3, slowdown=0.05) as fleet:
        drafted = answer(fleet, PROMPTS[0])
        shown = json.loads(fleet.run("speculation", "--json").stdout)
        assert shown["models"][0]["drafted_tokens"] == sum(figures(fleet, "drafted_tokens")) > 0
        assert "from 3 to off" in do(fleet, "speculation", "off", "--dry-run")
        assert figures(fleet, "order") == [3, 3]

        do(fleet, "speculation", "off")
        before = figures(fleet, "drafted_tokens")
        assert answer(fleet, PROMPTS[0]) == drafted and figures(fleet, "drafted_tokens") == before
        events = fleet.ask_agent("node-0", "/v1/status")["events"]
        assert any("draft length of model set to off" in each["text"] and each.get("actor") for each in events)
        do(fleet, "scale", 3)
        assert figures(fleet, "order") == [0, 0, 0]


@pytest.mark.full
def test_the_text_is_the_same_through_a_hand_off_a_role_change_a_drain_and_a_reload(tmp_path, tiny_model):
    """The model is its own draft, so nearly all is accepted only if the draft's KV has arrived too."""
    retrained = write_tiny_checkpoint(tmp_path / "retrained", seed=1)
    misfit = write_tiny_checkpoint(tmp_path / "misfit", vocab_size=272)
    flags = ("--speculate", tiny_model, "--speculate-tokens", 3, "--max-wait", 120)
    with fleet_up(tmp_path / "state", tiny_model, *flags, env=UNHURRIED) as fleet:
        assert answer(fleet, PROMPTS[0]) == reference_text(tiny_model, PROMPTS[0])
        decode = fleet.workers()["worker-1"]
        assert decode["prefilled_tokens"] == 0
        assert decode["speculation"]["accepted_tokens"] > 0.9 * decode["speculation"]["drafted_tokens"] > 0

        with continuous_streams(fleet, tiny_model):
            do(fleet, "role", "worker-0", "mixed")
            do(fleet, "drain", "worker-1")
            do(fleet, "speculation", "off")
            do(fleet, "uncordon", "worker-1")
        do(fleet, "speculation", 2)

        refused = fleet.run("reload", misfit, "--dry-run")
        assert refused.returncode == 1 and f"cannot speculate with {tiny_model}: " in refused.stderr, refused.stderr
        assert "50.0% of the KV pool" in do(fleet, "scale", 3, "--dry-run")
        with continuous_streams(fleet, tiny_model, retrained):
            assert "50.0% of the KV pool" in do(fleet, "reload", retrained)
        assert "50.0% of the KV pool" in do(fleet, "rollback", "--dry-run")
        assert answer(fleet, PROMPTS[1]) == reference_text(retrained, PROMPTS[1])
        assert figures(fleet, "order") == [2, 2] and sum(figures(fleet, "drafted_tokens")) > 0
        fleet.wait_until_nothing_is_held()

        before = fleet.status()
        os.kill(before["nodes"][1]["pid"], signal.SIGKILL)
        eventually(lambda: fleet.status()["nodes"][1]["pid"] not in (None, before["nodes"][1]["pid"]), "a new agent")
        eventually(lambda: figures(fleet, "order") == [2, 2], "the adopted worker's report")
        assert fleet.workers()["worker-1"]["pid"] == before["workers"][1]["pid"]


@pytest.mark.full
def test_a_worker_that_moves_takes_that_models_draft_unless_it_cannot(tmp_path):
    model = write_tiny_target(tmp_path / "model")
    head = write_tiny_head(tmp_path / "head", model, draft_vocab_size=200)
    misfit = write_tiny_head(tmp_path / "misfit", model, hidden_size=64)
    drafts = {"headed": head, "misfit": misfit, "unseen": "acme/not-on-this-host"}
    others = [{"name": name, "source": str(model), "speculate": str(draft)} for name, draft in drafts.items()]
    workers = [{"model": "model"}, {"model": "model", "overlap": True}]
    with own_fleet(tmp_path, [model], [workers], other_models=others) as fleet:
        fleet.wait_until_routed(2)

        def refusal(worker, to):
            return fleet.run("move", worker, "--to", to, "--dry-run").stderr

        assert "w01 has overlap = true" in refusal("w01", "headed")
        assert "the draft's embeddings are 64 wide" in refusal("w00", "misfit")
        assert "neither checked nor counted" in do(fleet, "move", "w00", "--to", "unseen", "--dry-run")
        assert "of the KV pool" in do(fleet, "move", "w00", "--to", "headed")
        assert fleet.workers()["w00"]["speculation"]["proposer"] == "eagle3"

        def is_kept():
            store = fleet.ask_agent("node-0", "/v1/status")["store"]
            return not store["pulls"] and any(each["version"]["source"] == str(head) for each in store["versions"])

        eventually(is_kept, "the store's copy of a folder")
        assert "cannot be served" in fleet.run("reload", head, "--name", "headed", "--dry-run").stderr
