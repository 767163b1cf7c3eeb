"""The runner and scheduler against `transformers`, on every family and on each way that a config can be written."""

import os
import random
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker_core.errors import StokerError
from stoker_core.protocol import Sampling, Submit
from stoker_engine.models import experts, latent
from support.checkpoints import TINY_VOCAB_SIZE, edit_config, edit_tensors, write_tiny_checkpoint
from support.families import NAMES, write_variant
from support.generating import assert_matches_reference, generate, mixed_requests, start
from support.oracle import Oracle, oracle_for
from support.stores import flip_byte

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}


pytestmark = pytest.mark.usefixtures("own_torch_threads")

CASES = {
    "llama": ("llama", {}),
    "llama, tied, no grouping": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float32"}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}}),
    "qwen2, sharded": ("qwen2", {"shard_size": "100KB", "dtype": "float16"}),
    "qwen3": ("qwen3", {}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
}


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_output_and_logprobs_match_transformers(tmp_path, family, options, kernels):
    folder = write_tiny_checkpoint(tmp_path, family, **options)
    assert_matches_reference(start(folder, kernels=kernels), Oracle(folder))


@pytest.mark.parametrize("name", NAMES)
def test_every_family_and_storage_matches_transformers(variants, name):
    served, reference = write_variant(variants, name)
    assert_matches_reference(start(served), oracle_for(reference))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", NAMES)
def test_every_family_and_storage_matches_transformers_on_a_gpu(variants, tmp_path, name):
    """In float32, since in 16 bits a near-tie may go to another expert, after which nothing is alike."""
    served, reference = write_variant(variants, name)
    widened = shutil.copytree(served, tmp_path / "model")
    edit_tensors(widened, lambda found: {key: each.float() if "embed" in key else each for key, each in found.items()})
    assert_matches_reference(start(widened, device="cuda:0"), oracle_for(reference), 3e-3)


def test_a_latent_context_of_several_spans_matches_transformers(variants, monkeypatch):
    monkeypatch.setattr(latent, "EXPANDED_TOKENS", 32)
    monkeypatch.setattr(experts, "MIXED_ROWS", 16)
    served, reference = write_variant(variants, "deepseek")
    assert_matches_reference(start(served), oracle_for(reference))


@pytest.mark.parametrize("name", ["qwen3", "deepseek", "scout"])
def test_an_fp8_cache_holds_four_times_the_tokens_and_stays_near(variants, name):
    served, reference = write_variant(variants, name)
    narrow, wide, (request,) = start(served, kv_dtype="float8"), start(served), mixed_requests()[1:2]
    assert 4 * narrow.kv_format.block_bytes == wide.kv_format.block_bytes
    tokens, logprobs, _ = generate(narrow, [request])
    expected = oracle_for(reference).logits(request.token_ids, tokens["1"]).log_softmax(dim=1)[range(40), tokens["1"]]
    errors = (torch.tensor([each.chosen for each in logprobs["1"]]) - expected).abs()
    assert 1e-4 < errors.median() < 0.15


@pytest.mark.parametrize(("name", "tensor"), [("granite", "input_linear"), ("kimi-int4", "7.up_proj.weight_scale")])
def test_an_expert_that_is_not_finite_fails_the_probe_though_it_is_never_chosen(variants, tmp_path, name, tensor):
    def damage(tensors):
        next(each for key, each in tensors.items() if tensor in key).view(-1)[-1] = torch.nan
        return tensors

    edit_tensors(shutil.copytree(write_variant(variants, name)[0], tmp_path / "model"), damage)
    with pytest.raises(StokerError, match="the probe failed: an expert or the router of layer"):
        start(tmp_path / "model")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "margin"), [("float32", 2e-3), ("bfloat16", 0.25)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_output_on_a_gpu_matches_transformers(tmp_path, family, dtype, margin):
    folder = write_tiny_checkpoint(tmp_path, family, dtype=dtype)
    assert_matches_reference(start(folder, device="cuda:0"), Oracle(folder), margin)


def test_published_config_keys_mean_the_same_as_saved_ones(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    oracle = Oracle(folder)
    edit_config(folder, ["rope_parameters", "dtype", "head_dim"], rope_theta=500000, rope_scaling=LLAMA3)
    assert_matches_reference(start(folder), oracle)


def test_a_half_precision_cache_stays_close(tiny_model):
    assert_matches_reference(start(tiny_model, kv_dtype="float16"), oracle_for(tiny_model), margin=0.02)


def test_the_oracle_notices_a_wrong_token(tiny_model):
    oracle, prompt = oracle_for(tiny_model), (5, 6, 7)
    output = list(oracle.greedy(prompt, 8))
    oracle.assert_greedy(list(prompt), output)
    output[3] = (output[3] + 1) % TINY_VOCAB_SIZE
    with pytest.raises(AssertionError):
        oracle.assert_greedy(list(prompt), output)


def test_seeded_output_survives_batching_preemption_and_a_move(tiny_model):
    sampling = Sampling(0.9, 0.95, 40, 7, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2)
    engine, requests = start(tiny_model), mixed_requests(sampling)
    crowded, _, counters = generate(engine, requests, blocks=13)
    assert counters.preemptions
    for request in requests:
        alone = generate(engine, [request], budget=500)[0][request.request_id]
        assert crowded[request.request_id] == alone
        resumed = Submit("resumed", request.token_ids + alone[:17], request.prompt_length, 40, sampling)
        assert generate(engine, [resumed])[0]["resumed"] == alone[17:]


def test_blocks_copied_out_and_in_are_the_same_bytes(tiny_model):
    engine = start(tiny_model)
    store, size = engine.runner.store, 3 * engine.kv_format.block_bytes
    data, back = memoryview(bytearray(random.Random(0).randbytes(size))), memoryview(bytearray(size))
    store.write_blocks([[7, 2, 5]], [data])
    store.read_blocks([[5, 2, 7]], [back])
    assert (back[: size // 3], back[-size // 3 :]) == (data[-size // 3 :], data[: size // 3])


def test_weights_are_held_once_in_their_own_dtype_and_progress_reaches_the_end(tiny_model):
    steps = []
    engine = start(tiny_model, steps.append)
    stored_bytes = sum(tensor.nbytes for tensor in load_file(tiny_model / "model.safetensors").values())
    assert engine.footprint.weight_bytes == steps[-2].done_bytes == steps[-2].total_bytes == stored_bytes


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, r"has no tensor model\.norm\.weight"),
        (torch.zeros(5), r"model\.norm\.weight has the shape \[5\], but config\.json implies \[96\]"),
        (torch.zeros(96, dtype=torch.int8), r"model\.norm\.weight is stored as I8"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tiny_model, tmp_path, replacement, message):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny_model / "model.safetensors") | {"model.norm.weight": replacement}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(StokerError, match=message):
        start(file.parent)


@pytest.mark.parametrize("sole_reader", [False, True])
def test_a_running_engine_does_not_depend_on_its_files(tiny_model, tmp_path, sole_reader):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    engine = start(folder, sole_reader=sole_reader)
    before = generate(engine, mixed_requests())[0]
    this = psutil.Process()
    assert [each.path for each in (*this.memory_maps(), *this.open_files()) if str(folder) in each.path] == []
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(b"\xff" * path.stat().st_size)
    assert generate(engine, mixed_requests())[0] == before
    for path in folder.iterdir():
        os.truncate(path, 0)
    assert generate(engine, mixed_requests())[0] == before


def test_weights_that_change_during_the_load_are_not_served_under_the_old_version(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")

    def overwrite(progress):
        if (progress.phase, progress.done_bytes) == ("loading", 0):
            flip_byte(folder / "model.safetensors")

    with pytest.raises(StokerError, match=r"model\.safetensors changed while it was being read"):
        start(folder, overwrite)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "model.layers.0.self_attn.k_proj.weight",
        "model.layers.1.mlp.gate_proj.weight",
        "lm_head.weight",
    ],
)
def test_one_weight_that_is_not_finite_fails_the_probe(tiny_model, tmp_path, name, value):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[name][7, :2] = torch.tensor([value, -value])
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StokerError, match="the probe failed"):
        start(folder)
