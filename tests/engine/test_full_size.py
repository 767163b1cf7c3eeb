"""Kimi K2.5 and Llama 4 Scout, built rank by rank on the `meta` device, against what `stoker plan` says of them."""

import gc
import json

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from stoker_console.cli import build_app
from stoker_core.checkpoint.config import parse_config
from stoker_core.images import Image
from stoker_core.parallel.advice import option
from stoker_core.parallel.footprint import Setup
from stoker_core.parallel.gpus import parse_gpus
from stoker_core.parallel.layout import Layout
from stoker_core.parallel.tower import draw_tower, tower_activation_bytes
from stoker_core.pixels import pack
from stoker_core.scheduling.plan import Plan, Work
from stoker_engine.batch import BatchBuilder
from stoker_engine.kv_store import KvStore
from stoker_engine.models.decoder import Decoder
from stoker_engine.models.layers import Parts
from stoker_engine.models.tower import Tower
from stoker_engine.ranks.links import Links
from stoker_engine.weights import Weights
from stoker_kernels.gpu.kernels import TritonKernels
from support.giants import KIMI, SCOUT

GIB = 2**30
META = torch.device("meta")
MODELS = {"kimi": (KIMI, "8xH100"), "scout": (SCOUT, "2xH200")}


class Allocations(TorchDispatchMode):
    """Counts the bytes behind the tensors that are made on the `meta` device and still alive."""

    def __init__(self):
        super().__init__()
        self._alive, self.peak_bytes = {}, 0

    @property
    def now_bytes(self):
        self._alive = {key: each for key, each in self._alive.items() if not each[0].expired()}
        return sum(size_bytes for _, size_bytes in self._alive.values())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        inputs = {each.untyped_storage()._cdata for each in args if isinstance(each, torch.Tensor)}
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.is_meta
                and (storage := tensor.untyped_storage())._cdata not in inputs
            ):
                self._alive[storage._cdata] = (
                    torch.multiprocessing.reductions.StorageWeakRef(storage),
                    storage.nbytes(),
                )
                self.peak_bytes = max(self.peak_bytes, self.now_bytes)
        return result


def stated_plan(folder, name):
    config, gpus = MODELS[name]
    (folder / "config.json").write_text(json.dumps(config))
    result = CliRunner().invoke(build_app("plan"), ["plan", str(folder / "config.json"), "--gpus", gpus, "--json"])
    return json.loads(result.stdout)


def footprint_of(name, layout):
    config, gpus = MODELS[name][0], parse_gpus(MODELS[name][1])
    setup = Setup(parse_config(config), None, "cuda")
    return setup.config, option(setup, layout, gpus.count, gpus.device_bytes)


def build(config, rank):
    links = Links(rank.blueprint.place.layout, rank.blueprint.place.rank, META)
    return Decoder(Parts(config, Weights(META), TritonKernels(), links, torch.bfloat16), rank.blueprint)


@pytest.mark.parametrize(
    ("name", "card_gib", "whole_gib", "kv_gib", "kv_tokens"),
    [pytest.param("kimi", 79.1, 553.4, 30, 262_144, marks=pytest.mark.full), ("scout", 140.4, 200.7, 56, 1_200_000)],
)
def test_each_rank_allocates_what_the_plan_states_and_the_mark_is_reached(
    tmp_path, name, card_gib, whole_gib, kv_gib, kv_tokens
):
    stated = stated_plan(tmp_path, name)
    config, chosen = footprint_of(name, Layout(*(stated["layout"][key] for key in ("tp", "pp", "ep"))))
    for rank, figures in zip(chosen.footprint.ranks, stated["ranks"], strict=True):
        with Allocations() as weights:
            model = build(config, rank)
        with Allocations() as pool:
            store = KvStore(rank.kv.format, stated["kv_tokens"] // 16, META)
        assert 0 <= weights.now_bytes - figures["weight_bytes"] < 2**18  # RoPE's frequencies and the experts' counts
        assert pool.now_bytes == figures["kv_bytes"]
        overhead = figures["overhead_bytes"]
        assert sum(overhead[item] for item in ("CUDA context", "activations", "graphs", "NCCL")) >= 2 * GIB
        assert figures["weight_bytes"] + figures["kv_bytes"] + sum(overhead.values()) <= card_gib * GIB
        del model, store
    assert [stated[key] for key in ("weight_bytes", "kv_bytes")] == [
        sum(rank[key] for rank in stated["ranks"]) for key in ("weight_bytes", "kv_bytes")
    ]
    assert stated["fits"] and stated["kv_bytes"] > kv_gib * GIB and stated["kv_tokens"] >= kv_tokens
    assert 20 * stated["disk_bytes_per_s"] / GIB == pytest.approx(whole_gib, abs=0.1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout"), [("kimi", Layout(8, 1, 8)), ("kimi", Layout(2, 4)), ("scout", Layout(2))], ids=str
)
def test_a_full_step_of_several_spans_stays_within_the_planned_activations(monkeypatch, name, layout):
    """The real model and kernel wrappers, with launches and collectives left out. Sampling is not in it."""
    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: None)
    for collective in ("all_reduce", "all_gather", "all_to_all_single", "gather", "isend", "recv"):
        monkeypatch.setattr(torch.distributed, collective, lambda *_, **__: None)
    config, chosen = footprint_of(name, layout)
    rank, kv_format = chosen.footprint.ranks[0], chosen.footprint.kv_format
    model, store = build(config, rank), KvStore(rank.kv.format, chosen.blocks, META)
    model._layers = model._layers[:4]
    context, peaks = 3 * 8192, []
    for lengths in ([8192], [1] * 255 + [7937], [128] * 64, [1] * 256):
        blocks = [[0] * kv_format.blocks_for(group.chunk_tokens or context) for group in kv_format.layout]
        work = [Work(slot, context - length, [0] * length, blocks, True) for slot, length in enumerate(lengths)]
        builder = BatchBuilder(kv_format, rank.kv, config.latent, 256, context, META)
        gc.collect()
        with Allocations() as step:
            batch = builder.build(Plan([], work))
            model.pass_on(model.outputs(model.inputs(batch), batch, store.layers))
        peaks.append(step.peak_bytes)
    assert 0.3 < max(peaks) / rank.overhead["activations"] <= 1, [peak / GIB for peak in peaks]


def test_kimis_largest_image_stays_within_its_bound_and_reads_nothing_back(monkeypatch):
    # As a GPU's fused attention does, it keeps no scores.
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, *_: torch.empty_like(query))
    setup = Setup(parse_config(KIMI | {"vision_config": {"vt_num_hidden_layers": 2}}), None, "cuda")
    config, vision = setup.config, setup.config.vision
    parts = Parts(config, Weights(META), TritonKernels(), Links(Layout(), 0, META), torch.bfloat16)
    tower = Tower(parts, vision, draw_tower(vision, config.hidden_size, setup.storage, setup.cast))
    height, width = 64 * 28, 72 * 28
    image = Image(0, b"", vision.patching.max_tokens, height, width, pack(np.zeros((height, width, 3), np.uint8)))
    with Allocations() as step:
        assert tower.embeddings(image, slice(None)).shape == (4608, config.hidden_size)
    assert 0.5 < step.peak_bytes / tower_activation_bytes(vision, config.hidden_size, 2) <= 1
