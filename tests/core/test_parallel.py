"""Layouts, blueprints and footprints, from configs alone."""

import json
import re
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_core.checkpoint.config import parse_config, read_config
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.parallel.advice import options, require_fit
from stoker_core.parallel.footprint import Setup, _balance, footprint
from stoker_core.parallel.gpus import parse_gpus
from stoker_core.parallel.layout import Layout, slice_of
from support.checkpoints import edit_tensors
from support.families import write_variant
from support.fleet import stoker
from support.giants import DEEPSEEK, KIMI, SCOUT
from support.quantised import INT4_EXPERTS

H100 = parse_gpus("H100").device_bytes
QUICK = settings(derandomize=True, deadline=None, max_examples=150)


def on_gpus(config):
    return Setup(parse_config(config), None, "cuda")


@QUICK
@given(st.integers(1, 500), st.integers(1, 9), st.sampled_from([1, 16, 32]))
def test_slices_tile_their_size_at_whole_units_and_the_first_is_largest(size, parts, unit):
    slices = [slice_of(size, parts, index, unit) for index in range(parts)]
    assert [each for part in slices for each in part] == list(range(size))
    assert all(part.start % unit == 0 for part in slices if part) and len(slices[0]) == max(map(len, slices))


@QUICK
@given(st.lists(st.integers(1, 30), min_size=4, max_size=9), st.integers(0, 40), st.integers(0, 40), st.integers(1, 4))
def test_no_other_stages_have_a_cheaper_dearest(costs, first, last, count):
    def dearest(stages):
        totals = [sum(costs[each.start : each.stop]) for each in stages]
        totals[0] += first
        totals[-1] += last
        return max(totals)

    cuts = combinations(range(1, len(costs)), count - 1)
    every = [[range(*ends) for ends in pairwise([0, *edges, len(costs)])] for edges in cuts]
    chosen = _balance(costs, first, last, count)
    assert chosen in every and dearest(chosen) == min(map(dearest, every))


@pytest.mark.parametrize("name", ["granite", "kimi-int4", "scout", "deepseek-fp8"])
def test_the_ranks_cuts_cover_every_weight_and_a_config_alone_gives_the_same_bytes(variants, name):
    checkpoint = open_checkpoint(str(write_variant(variants, name)[0]))
    for layout in (Layout(2), Layout(2, 2, 2)):
        found = footprint(Setup(checkpoint.config, checkpoint.tensors, "cuda"), layout, H100)
        declared = footprint(Setup(checkpoint.config, None, "cuda"), layout, H100)
        # The INT4 one is float32 but for its scales, which no config tells.
        assert declared.weight_bytes == pytest.approx(found.weight_bytes, rel=0.02 if "int4" in name else 0)
        covered = {name: np.zeros(each.shape, bool) for name, each in checkpoint.tensors.items()}
        for cut in (cut for rank in found.ranks for held in rank.blueprint.held for cut in held.cuts()):
            covered[cut.name].reshape(-1, cut.shape[-1])[np.ix_(cut.rows, cut.columns)] = True
        assert all(re.search("vision|weight_shape", name) for name, marks in covered.items() if not marks.all())


def test_a_latent_cache_is_held_once_and_the_sizes_are_the_published_ones():
    kimi = footprint(on_gpus(KIMI), Layout(8), H100)
    assert kimi.kv_bytes(1000) == 1000 * 16 * 70_272
    assert parse_config(KIMI).softmax_scale == pytest.approx(0.14467963)
    assert footprint(on_gpus(SCOUT), Layout(2), H100).kv_format.lasting_bytes == 16 * 49_152
    assert footprint(on_gpus(DEEPSEEK), Layout(), H100).weight_bytes / 1e9 == pytest.approx(671 + 2, abs=1)


def test_a_small_model_gets_a_replica_on_each_gpu(tiny_model):
    best = options(Setup(read_config(tiny_model / "config.json"), None, "cuda"), 4, H100)[0]
    assert (best.layout, best.replicas) == (Layout(), 4)


@pytest.mark.parametrize(
    ("config", "layout", "gpus", "message"),
    [
        (SCOUT, Layout(3), 4, "3 ranks do not divide the model's 40 attention heads. TP4 works: --tp 4"),
        (SCOUT, Layout(5), 8, "neither divide the model's 8 KV heads"),
        (SCOUT, Layout(2), 4, r"rank 0 needs 100\.4 GiB for weights and .* has 79\.1 GiB\. TP4 works"),
        (SCOUT, Layout(4), 2, "it needs 4 GPUs, and there are 2. It takes 4 such GPUs"),
        (SCOUT, Layout(4, 1, 3), 4, "ep 3 does not divide tp 4"),
        (SCOUT, Layout(1, 49), 49, "48 layers, too few for 49 stages"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_with_its_cause_and_one_that_can(config, layout, gpus, message):
    with pytest.raises(StokerError, match=message):
        require_fit(on_gpus(config), layout, gpus, H100)


def _int4_with(**changes):
    weights = INT4_EXPERTS["config_groups"]["group_0"]["weights"] | changes
    return INT4_EXPERTS | {"config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method 'gptq'; supported: FP8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, "power of two"),
        ({"quant_method": "compressed-tensors"}, "0 schemes"),
        (_int4_with(symmetric=False), "symmetric False"),
        (_int4_with(actorder="group"), "actorder 'group'"),
        (_int4_with(num_bits=8), "8-bit int"),
    ],
)
def test_an_unknown_quantisation_is_named(declared, message):
    with pytest.raises(StokerError, match=message):
        parse_config(DEEPSEEK | {"quantization_config": declared})


@pytest.mark.parametrize("name", ["layers.2.mlp.experts.5.up_proj.weight_scale", "layers.1.mlp.experts.0.down_proj"])
def test_a_missing_part_of_one_expert_is_named_before_anything_loads(tmp_path, name):
    folder = write_variant(tmp_path, "kimi-int4")[0]
    edit_tensors(folder, lambda tensors: {key: tensor for key, tensor in tensors.items() if name not in key})
    checkpoint = open_checkpoint(str(folder))
    with pytest.raises(StokerError, match=f"has no tensor model.{name}"):
        Setup(checkpoint.config, checkpoint.tensors, "cpu").require_whole()


@QUICK
@given(
    st.sampled_from(
        [KIMI["text_config"] | {"model_type": "kimi_k2"}, SCOUT["text_config"] | {"model_type": "llama4_text"}]
    ),
    st.data(),
)
def test_a_damaged_config_is_refused_or_planned(config, data):
    keys = [*config, "moe_layers", "no_rope_layers", "layer_types", "attention_chunk_size", "q_lora_rank", "head_dim"]
    values = st.sampled_from([None, 0, -1, 1, 3, 2**40, 0.5, "", "x", [], [1], {}, {"a": 1}, True])
    damaged = config | {"num_hidden_layers": 4} | data.draw(st.dictionaries(st.sampled_from(keys), values, max_size=2))
    try:
        assert options(on_gpus(damaged), 2, H100)
    except (StokerError, ValueError) as error:  # `decode_config` turns the second into the first
        assert str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("8xH100", "8xH100"), (" 2 X h200 ", "2xH200"), ("a100-80gb", "1xA100"), ("4*47.5gib", "4x47.5GiB")],
)
def test_gpus_are_read_however_they_are_typed(text, expected):
    assert str(parse_gpus(text)) == expected


@pytest.mark.parametrize("text", ["", "8x", "0xH100", "8xH900", "2000xH100", "-1xH100", "8x0GiB", "8 H100"])
def test_other_gpus_are_refused_with_the_known_ones(text):
    with pytest.raises(ValueError, match=r"such as 8xH100.* H200"):
        parse_gpus(text)


def test_the_command_says_when_a_model_does_not_fit(tmp_path):
    (tmp_path / "scout.json").write_text(json.dumps(SCOUT))
    result = stoker("plan", tmp_path / "scout.json", "--gpus", "2xH100", "--json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["fits"], answer["kv_tokens"], answer["layout"]) == (1, False, 0, None)
    assert "It takes 4 such GPUs, as TP4: --tp 4" in result.stderr
