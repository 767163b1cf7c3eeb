"""What is refused as a draft, and what one costs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker_core.checkpoint.draft import open_draft
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.parallel.footprint import Setup, footprint
from stoker_core.parallel.layout import Layout
from stoker_core.scheduling.hashing import root_name
from support.checkpoints import write_tiny_checkpoint
from support.eagle import HEADS, write_tiny_head, write_tiny_target


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return open_checkpoint(str(write_tiny_target(tmp_path_factory.mktemp("target"))))


def planned(target, folder=None, layout=None):
    draft = folder and open_draft(str(folder), target)
    return footprint(
        Setup(target.config, target.tensors, "cpu", target.identity, draft=draft), layout or Layout(), 2**33
    )


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vocab_size": 300}, "the draft's vocabulary has 300 tokens, and the model's vocabulary has 264"),
        ({"hidden_size": 64}, "the draft's embeddings are 64 wide, and the model's embeddings are 96"),
        ({"layout": "speculators", "layer_ids": [2, 4, 8]}, r"layers \[2, 4, 8\], and the model has 8"),
        (HEADS["original-pickled"], "weights must be in safetensors"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, target, settings, cause):
    with pytest.raises(StokerError, match=f"cannot speculate with .*{cause}"):
        planned(target, write_tiny_head(tmp_path, target.folder, **settings))


def test_a_head_for_a_model_of_another_width_is_refused(tmp_path, target):
    other = write_tiny_target(tmp_path / "other", hidden_size=48)
    with pytest.raises(StokerError, match="features are 48 wide, and the model's features are 96"):
        planned(target, write_tiny_head(tmp_path / "head", other))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("d2t"), "drafts 200 of 264 tokens, and has no d2t"),
        (lambda tensors: tensors["d2t"].add_(100), "d2t points outside"),
        (lambda tensors: tensors.update(d2t=torch.zeros(200)), "d2t must hold 200 integers"),
        (lambda tensors: tensors.pop("midlayer.hidden_norm.weight"), "another kind than EAGLE-3"),
        (lambda tensors: tensors.pop("norm.weight"), "no tensor norm.weight"),
        (lambda tensors: tensors.update({"fc.weight": torch.zeros(96, 96)}), r"fc.weight has the shape \[96, 96\]"),
    ],
)
def test_a_damaged_head_is_refused_by_name(tmp_path, target, change, cause):
    path = write_tiny_head(tmp_path, target.folder, **HEADS["original"]) / "model.safetensors"
    change(tensors := {name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(tensors, path)
    with pytest.raises(StokerError, match=f"cannot speculate with .*{cause}"):
        planned(target, tmp_path)


def test_a_heads_config_can_say_which_layers_it_reads(tmp_path, target):
    write_tiny_head(tmp_path, target.folder, **HEADS["kimi-outputs"])
    assert open_draft(str(tmp_path), target).eagle.feature_layers == (2, 4, 7)
    edit(tmp_path / "config.json", lambda keys: keys.update(stoker_feature_layers=[1, 3, 6]))
    assert open_draft(str(tmp_path), target).eagle.feature_layers == (1, 3, 6)


def test_a_model_with_other_tokens_or_chunks_is_refused(tmp_path, target):
    with pytest.raises(StokerError, match="vocabulary has 300 tokens, and the model's vocabulary has 264"):
        planned(target, write_tiny_checkpoint(tmp_path / "larger", vocab_size=300))
    with pytest.raises(StokerError, match="chunked attention cannot be a draft"):
        planned(target, write_tiny_checkpoint(tmp_path / "chunked", "llama4_text"))
    swapped = write_tiny_checkpoint(tmp_path / "swapped")
    edit(swapped / "tokenizer.json", lambda keys: keys["model"]["vocab"].update({"!": 1, '"': 0}))
    with pytest.raises(StokerError, match="""token 0 is '"' in the draft, and '!' in the model"""):
        planned(target, swapped)


def test_the_plan_counts_a_drafts_weights_and_kv(tmp_path, target):
    folder = write_tiny_checkpoint(tmp_path)
    plain, drafted = planned(target), planned(target, folder)
    weight_bytes = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert drafted.ranks[0].overhead["draft weights"] == weight_bytes
    assert drafted.ranks[0].fixed_bytes > plain.ranks[0].fixed_bytes + weight_bytes
    assert drafted.kv_bytes(100) * 8 == plain.kv_bytes(100) * (8 + 2), "by their layers"


def test_only_the_sampling_rank_holds_a_draft(tmp_path, target):
    folder, layout = write_tiny_head(tmp_path, target.folder, **HEADS["kimi"]), Layout(2, 2)
    alone, plain, drafted = planned(target, folder), planned(target, None, layout), planned(target, folder, layout)
    weight_bytes = alone.ranks[0].overhead["draft weights"] + target.tensors["model.embed_tokens.weight"].size_bytes
    assert [rank.overhead.get("draft weights") for rank in drafted.ranks] == [None, None, weight_bytes, None]
    assert ["draft activations" in rank.overhead for rank in drafted.ranks] == [True, False, True, False]
    pairs = zip(drafted.ranks, plain.ranks, strict=True)
    more_bytes = [rank.kv.format.block_bytes - without.kv.format.block_bytes for rank, without in pairs]
    assert more_bytes == [0, 0, alone.kv_format.group_bytes[-1], 0] and drafted.kv_format == alone.kv_format


def test_blocks_of_different_drafts_are_never_taken_for_each_other(tmp_path, target):
    heads = [write_tiny_head(tmp_path / str(seed), target.folder, seed=seed) for seed in range(2)]
    formats = [planned(target, folder).kv_format for folder in (None, *heads)]
    assert len({root_name(each, "") for each in formats}) == 3
    assert "layout differs" in formats[1].mismatch(formats[2])
