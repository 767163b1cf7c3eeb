"""Tiny models with vision towers, through the real scheduler, against `transformers`."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from stoker_core.checkpoint.config import parse_config
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.parallel.advice import option
from stoker_core.parallel.footprint import Setup
from stoker_core.parallel.gpus import parse_gpus
from stoker_core.parallel.layout import Layout
from stoker_engine.models import tower
from support.checkpoints import edit_config, edit_tensors
from support.generating import generate, generate_overlapped, start
from support.giants import KIMI
from support.sighted import (
    SIGHTED,
    assert_sees_as_transformers,
    respell_as_published,
    sighted_requests,
    write_sighted,
)

pytestmark = pytest.mark.usefixtures("own_torch_threads")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def kimi_copy(variants, tmp_path):
    return shutil.copytree(write_sighted(variants, "kimi"), tmp_path / "kimi")


@pytest.fixture
def encoded(monkeypatch):
    """The digest of each image that a tower runs on."""
    digests, encode = [], tower.Tower._encode
    monkeypatch.setattr(tower.Tower, "_encode", lambda self, image: digests.append(image.digest) or encode(self, image))
    return digests


@pytest.mark.parametrize(("kind", "kernels"), [("kimi", "auto"), ("idefics3", "auto"), ("kimi", "reference")])
def test_chunked_and_preempted_prompts_give_the_logits_of_transformers(variants, encoded, kind, kernels):
    folder = write_sighted(variants, kind)
    requests, engine = sighted_requests(folder, max_tokens=40), start(folder, kernels=kernels)
    first, twin, several, again = requests
    blocks = 2 * engine.kv_format.blocks_for(first.prompt_length) + 2  # for two prompts, but not their answers
    tokens, logprobs, counters = generate(engine, [first, twin], budget=23, blocks=blocks)
    assert_sees_as_transformers(folder, [first, twin], tokens, logprobs)
    assert counters.preemptions and first.token_ids == twin.token_ids and tokens["0"] != tokens["1"]
    assert_sees_as_transformers(folder, [several, again], *generate(engine, [several, again], budget=50)[:2])
    assert sorted(encoded) == sorted({image.digest for each in requests for image in each.images})


@pytest.mark.parametrize("kind", SIGHTED)
def test_a_prompt_goes_on_from_a_cached_part_of_an_image_that_the_tower_has_forgotten(variants, monkeypatch, kind):
    folder = write_sighted(variants, kind)
    whole = sighted_requests(folder)[0]
    image = whole.images[0]
    monkeypatch.setattr(tower, "kept_tokens", lambda _: image.token_count)
    cut = (image.start // 16 + 1) * 16
    assert cut < image.end
    head = replace(whole, request_id="head", token_ids=whole.token_ids[: cut + 1], prompt_length=cut + 1, max_tokens=1)
    other = replace(sighted_requests(folder)[1], max_tokens=1)
    tokens, logprobs, counters = generate(start(folder), [head, other, whole], budget=cut + 1)
    assert counters.hit_tokens == cut + image.start // 16 * 16
    assert_sees_as_transformers(folder, [whole], tokens, logprobs)


@pytest.mark.parametrize("kind", SIGHTED)
def test_overlapped_steps_and_graphs_change_nothing(variants, kind):
    folder = write_sighted(variants, kind)
    requests = sighted_requests(folder)
    plain, fast = start(folder, graphs=False), start(folder)
    assert generate_overlapped(fast, requests)[0] == generate(plain, requests)[0]
    assert generate_overlapped(fast, requests[:1], budget=1)[0] == generate(plain, requests[:1])[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("kind", SIGHTED)
def test_a_gpus_operations_give_the_logits_of_transformers(variants, tmp_path, kind, device):
    folder = shutil.copytree(write_sighted(variants, kind), tmp_path / kind)
    edit_tensors(folder, lambda tensors: {name: each.float() for name, each in tensors.items()})
    requests, engine = sighted_requests(folder)[2:3], start(folder, device=device)
    engine.runner.model._tower._uses_kernels = False
    assert_sees_as_transformers(folder, requests, *generate(engine, requests)[:2], margin=3e-3)


def test_kimi_reads_alike_under_its_published_names(variants, kimi_copy):
    respell_as_published(kimi_copy)
    requests = sighted_requests(kimi_copy)
    assert_sees_as_transformers(write_sighted(variants, "kimi"), requests, *generate(start(kimi_copy), requests)[:2])


def test_a_kimi_without_its_towers_tensors_takes_only_text(kimi_copy):
    request = sighted_requests(kimi_copy)[0]
    edit_tensors(kimi_copy, lambda tensors: {name: each for name, each in tensors.items() if "vision" not in name})
    limits = start(kimi_copy).limits
    assert limits.check(request, 10_000, 0).message == "this model takes no images"
    assert limits.check(replace(request, images=()), 10_000, 0) is None


def test_a_tower_with_a_missing_or_broken_tensor_is_refused_by_name(kimi_copy):
    name = "vision_tower.encoder.blocks.1.wo.bias"
    edit_tensors(kimi_copy, lambda tensors: tensors | {name: tensors[name] * torch.nan})
    with pytest.raises(StokerError, match="the vision tower holds NaN"):
        start(kimi_copy)
    edit_tensors(kimi_copy, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(StokerError, match=f"no tensor {name}"):
        start(kimi_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"scale_factor": 3}, "scale_factor must divide"), ({"image_token_id": 999}, "image_token_id must be below")],
)
def test_an_impossible_tower_is_refused_by_its_config(variants, tmp_path, changes, message):
    edit_config(folder := shutil.copytree(write_sighted(variants, "idefics3"), tmp_path / "model"), **changes)
    with pytest.raises(StokerError, match=message):
        open_checkpoint(str(folder))


def test_only_a_model_that_reads_its_preprocessors_file_has_it_in_its_version(variants, tmp_path):
    for kind in SIGHTED:
        folder = shutil.copytree(write_sighted(variants, kind), tmp_path / kind)
        before = open_checkpoint(str(folder)).version
        (folder / "preprocessor_config.json").write_text("{}")
        assert (open_checkpoint(str(folder)).version != before) == (kind == "idefics3")


@pytest.mark.parametrize(
    "changes", [{"start": -1}, {"start": 9999}, {"token_count": 3}, {"width": 64, "height": 16}, {"height": 0}], ids=str
)
def test_a_worker_refuses_an_image_that_would_fail_a_step(variants, changes):
    folder = write_sighted(variants, "idefics3")
    checkpoint, request = open_checkpoint(str(folder)), sighted_requests(folder)[0]
    limits = Setup(checkpoint.config, checkpoint.tensors, "cpu").limits(Layout())
    assert limits.check(request, 10_000, 0) is None
    first, *rest = request.images
    assert "image" in limits.check(replace(request, images=(replace(first, **changes), *rest)), 10_000, 0).message
    ending_in_one = replace(request, prompt_length=request.images[-1].end, max_tokens=99)
    assert "before its last token" in limits.check(ending_in_one, 10_000, 0).message
    assert "in order" in limits.check(replace(request, images=(*rest, first)), 10_000, 0).message


def test_kimis_tower_takes_no_kv_from_eight_h100s():
    gpus = parse_gpus("8xH100")
    blind, sighted = (
        option(Setup(parse_config(config), None, "cuda"), Layout(8, 1, 8), gpus.count, gpus.device_bytes)
        for config in (KIMI, KIMI | {"vision_config": {}})
    )
    assert sighted.blocks == blind.blocks
    assert sighted.footprint.ranks[0].blueprint.host_bytes / 2**30 == pytest.approx(0.88, abs=0.01)
