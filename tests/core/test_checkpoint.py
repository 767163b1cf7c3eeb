import json
import os
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from stoker_core.checkpoint.config import parse_config
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.checkpoint.tensors import find_tensors
from stoker_core.errors import StokerError
from support.checkpoints import SMOLLM, edit_config, write_tiny_checkpoint


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_offsets_agree_with_the_safetensors_package(tmp_path):
    tensors = find_tensors(write_tiny_checkpoint(tmp_path, dtype="float16", shard_size="100KB"))
    assert len({tensor.file for tensor in tensors.values()}) > 2
    for name, tensor in tensors.items():
        with safe_open(tensor.file, "np") as file:
            expected = file.get_tensor(name)
        assert tensor.file.read_bytes()[tensor.offset : tensor.offset + tensor.size_bytes] == expected.tobytes()
        assert (tensor.shape, tensor.dtype) == (expected.shape, "float16")


def test_identity_follows_content_not_path_or_time(folder, tiny_model):
    steps = []
    identity = open_checkpoint(str(folder), steps.append).identity
    assert identity == open_checkpoint(str(tiny_model)).identity
    assert {step.phase for step in steps} == {"verifying"}
    steps.clear()
    assert open_checkpoint(str(folder), steps.append).identity == identity
    assert steps == [], "the hash is remembered"

    weights = folder / "model.safetensors"
    stat, data = weights.stat(), weights.read_bytes()
    (folder / "new").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(folder / "new", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (folder / "new").replace(weights)
    assert open_checkpoint(str(folder)).identity != identity


def test_a_hub_model_and_a_copy_of_it_are_the_same_weights(tmp_path):
    from_hub = open_checkpoint(SMOLLM)
    assert (from_hub.config.heads, from_hub.config.kv_heads, from_hub.config.tied_head) == (9, 3, True)
    assert open_checkpoint(str(shutil.copytree(from_hub.folder, tmp_path / "copy"))).identity == from_hub.identity


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture LlamaForSequence"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised .*awq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_a_config_that_cannot_run_names_the_cause(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(StokerError, match=rf"config\.json: .*{message}"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(StokerError, match=name):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_checkpoint_is_refused(folder, kept_bytes):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(StokerError, match=r"model\.safetensors is truncated"):
        open_checkpoint(str(folder))


def test_an_lfs_pointer_and_a_stray_index_are_explained(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StokerError, match="git lfs pull"):
        open_checkpoint(str(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../elsewhere"}}))
    with pytest.raises(StokerError, match="in its own folder"):
        open_checkpoint(str(folder))


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2000), st.binary(min_size=1, max_size=6))
def test_a_damaged_header_is_refused_or_stays_inside_its_file(folder, tiny_model, offset, damage):
    data = bytearray((tiny_model / "model.safetensors").read_bytes())
    data[offset : offset + len(damage)] = damage
    (folder / "model.safetensors").write_bytes(data)
    try:
        tensors = find_tensors(folder)
    except StokerError as error:
        assert "model.safetensors" in str(error)
    else:
        assert all(tensor.offset + tensor.size_bytes <= len(data) for tensor in tensors.values())


def test_yarn_stretches_the_context(tiny_model):
    config = json.loads((tiny_model / "config.json").read_text())
    assert parse_config(config | {"rope_scaling": {"type": "yarn", "factor": 4}}).context_tokens == 4 * 4096
