"""Graphs, padding and overlap change when work is done, and never what comes of it."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.footprint import Setup, footprint
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Role, Sampling
from stoker_core.scheduling.plan import AWAITED, Joined, Plan, Work
from stoker_engine.batch import BatchBuilder
from stoker_engine.forward import PLAIN_RUNS, Forward
from stoker_engine.kv_store import KvStore
from stoker_engine.models import experts
from stoker_engine.models.decoder import Decoder
from stoker_engine.models.layers import Parts
from stoker_engine.ranks.links import Links
from stoker_engine.runner import Runner
from stoker_engine.sampler import Sampler
from stoker_engine.weights import Weights
from stoker_kernels.cpu.graphs import CpuGraphs
from stoker_kernels.gpu.graphs import CudaGraphs
from stoker_kernels.gpu.kernels import TritonKernels
from stoker_kernels.select import select_kernels
from support.checkpoints import edit_tensors
from support.compiler import needs_compiler
from support.families import write_variant
from support.generating import generate, generate_overlapped, mixed_requests, speculation_for, start
from support.proposers import spoiling

pytestmark = pytest.mark.usefixtures("own_torch_threads")

FAMILIES = ["qwen3", "granite", "deepseek", "scout"]
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = [pytest.param("cpu", marks=needs_compiler), pytest.param("cuda:0", marks=ON_GPU)]
SETTINGS = [
    Sampling(0),
    Sampling(0.9, 0.95, 40, 7, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2),
    Sampling(seed=3, logprobs=2, logit_bias=((9, 1.0),), min_tokens=4),
]


def varied_requests():
    """They end at different steps, so the batch passes through every size."""
    return [
        replace(request, sampling=SETTINGS[index % 3], max_tokens=20 + 9 * index, stop_token_ids=frozenset({index}))
        for index, request in enumerate(mixed_requests())
    ]


@pytest.fixture
def model_for(variants, tmp_path):
    def write(name, device):
        served = write_variant(variants, name)[0]
        if device != "cpu":  # in 16 bits, another batch size rounds differently
            served = shutil.copytree(served, tmp_path / "model")
            edit_tensors(
                served, lambda old: {key: each.float() if "embed" in key else each for key, each in old.items()}
            )
        return served

    return write


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_padded_overlapped_and_replayed_steps_give_the_tokens_of_plain_ones(model_for, monkeypatch, name, device):
    monkeypatch.setattr(CpuGraphs, "bucket", CudaGraphs.bucket)
    folder = model_for(name, device)
    plain, fast = start(folder, device=device, graphs=False), start(folder, device=device)
    in_python, outputs = [], Decoder.outputs
    expected = generate(plain, varied_requests())[0]
    monkeypatch.setattr(Decoder, "outputs", lambda *given: in_python.append(given[2].real.clone()) or outputs(*given))
    steps = -fast.runner.pulse.steps
    for blocks in (None, 13):  # the second with preemptions
        tokens, awaited = generate_overlapped(fast, varied_requests(), blocks=blocks)
        assert tokens == expected
        assert awaited > sum(map(len, tokens.values())) / 2
    assert len(in_python) < (steps + fast.runner.pulse.steps) / 2, "most steps were replayed"
    assert any(not real.all() for real in in_python), "some were padded"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_steps_with_drafts_are_padded_and_replayed_too(model_for, monkeypatch, name, device):
    monkeypatch.setattr(CpuGraphs, "bucket", CudaGraphs.bucket)
    folder, requests = model_for(name, device), varied_requests()
    expected = generate(start(folder, device=device, graphs=False), requests)[0]
    fast, in_python, outputs = start(folder, device=device), [], Decoder.outputs
    monkeypatch.setattr(Decoder, "outputs", lambda *given: in_python.append(given[2]) or outputs(*given))
    steps = -fast.runner.pulse.steps
    for length in (2, 3, 2, 3):
        speculation = speculation_for(fast, length, spoiling(requests, expected))
        assert generate(fast, requests, speculation=speculation)[0] == expected
        assert speculation.report().accepted_tokens > 50
    assert len(in_python) < (steps + fast.runner.pulse.steps) / 2, "most steps were replayed"
    rows = [(len(batch.real), batch.work) for batch in in_python if any(work.drafted for work in batch.work)]
    assert any(count > sum(len(each.token_ids) for each in work) for count, work in rows), "some were padded"


@needs_compiler
def test_padding_is_neither_cached_nor_counted_among_the_experts_tokens(model_for, monkeypatch):
    monkeypatch.setattr(CpuGraphs, "bucket", lambda _, rows: 8)
    monkeypatch.setattr(experts, "_READ_EVERY_S", 0)
    seen = []
    for graphs in (False, True):
        engine = start(model_for("granite", "cpu"), graphs=graphs, step_tokens=8)
        for cache in engine.runner.store.layers[0]:
            cache.keys.zero_()
        generate(engine, mixed_requests()[:3], budget=8)
        seen.append((engine.runner.model.tally.counts.tokens, engine.runner.store.layers[0][-1].keys))
    assert seen[0][0] == seen[1][0]
    torch.testing.assert_close(seen[0][1], seen[1][1], atol=1e-4, rtol=0)


@needs_compiler
def test_a_failed_capture_changes_neither_the_tokens_nor_the_padding_that_other_ranks_expect(tiny_model, monkeypatch):
    expected, captures = generate(start(tiny_model, graphs=False), varied_requests())[0], []
    monkeypatch.setattr(CpuGraphs, "bucket", CudaGraphs.bucket)
    monkeypatch.setattr(CpuGraphs, "capture", lambda _, step, *__: captures.append(step()))
    engine = start(tiny_model)
    assert generate(engine, varied_requests())[0] == expected
    assert len(captures) == 1
    assert len(engine.runner.launch(next(decode_plans(engine.kv_format, 5, 1))).batch.real) == 8


def decode_plans(kv_format, streams, steps):
    """From position 0, over several blocks."""
    for step in range(steps):
        joined = [Joined(slot, SETTINGS[slot % 3], [5], 1) for slot in range(streams)] if step == 0 else []
        index, offset = divmod(step, kv_format.block_size)
        new = [None if offset else [[index * streams + slot] for _ in kv_format.layout] for slot in range(streams)]
        work = [Work(slot, step, [AWAITED if step else 5], new[slot], True) for slot in range(streams)]
        yield Plan(joined, work, masks={0: b"\x55" * 36})


def tensors_of(batch):
    found = [batch.token_ids, batch.positions, batch.real]
    for group in batch.groups:
        found += [group.slots, *vars(group.attention).values(), group.latent and group.latent.visible]
    return [each for each in found if isinstance(each, torch.Tensor)]


def runner_on_meta(folder, padded_rows):
    meta, spec = torch.device("meta"), WorkerSpec("worker", "model", str(folder), Role.MIXED, "127.0.0.1")
    setup = Setup.of(open_checkpoint(str(folder)), spec, "cuda")
    planned, kernels, links = footprint(setup, Layout(), 2**36), TritonKernels(), Links(Layout(), 0, meta)
    rank, config = planned.ranks[0], setup.config
    model = Decoder(Parts(config, Weights(meta), kernels, links, torch.bfloat16), rank.blueprint)
    store = KvStore(rank.kv.format, 64, meta)
    forward = Forward(model, store.layers)
    forward.padded_rows = lambda _: padded_rows
    batches = BatchBuilder(planned.kv_format, rank.kv, config.latent, 8, 256, meta)
    return Runner(model, store, batches, forward, Sampler(kernels, 8, config.vocab_size, meta), links.pulse)


@pytest.fixture
def launches(monkeypatch):
    """A tensor on the `meta` device has no values, so whatever would wait for a GPU raises here.

    Only the copies that end a step are let through, since nothing waits for them.
    """
    launches = []

    def note(kernel, *arguments, grid, **settings):
        shapes = [(each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments]
        if kernel.fn.__name__ != "sample_kernel":
            launches[-1].append((kernel.fn.__name__, grid, shapes, settings))

    monkeypatch.setattr("triton.JITFunction.run", note)
    for module in ("sampler", "models.experts"):
        monkeypatch.setattr(f"stoker_engine.{module}.download", lambda tensor: tensor)
    return launches


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gpus_decode_step_reads_nothing_back_and_launches_alike_at_every_step(model_for, launches, name):
    runner = runner_on_meta(model_for(name, "cpu"), padded_rows=8)
    for streams in (5, 7):
        for plan in list(decode_plans(runner.store.format, streams, 20))[:: 1 if streams == 5 else 20]:
            launches.append([])
            launched = runner.launch(plan)
    assert launches[0] and all(each == launches[0] for each in launches)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        launched.drawn[0].read()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gpus_step_launches_alike_however_its_drafts_fall_among_streams(model_for, launches, name):
    runner = runner_on_meta(model_for(name, "cpu"), padded_rows=8)
    for drafts in ([7], [1], [0, 3, 2], [1, 1, 1, 1]):
        plan = replace(next(decode_plans(runner.store.format, len(drafts), 1)), masks=None)
        for work, count in zip(plan.work, drafts, strict=True):
            work.token_ids, work.drafted = [5] * (1 + count), count
        launches.append([])
        runner.launch(plan)
    assert launches[0] and all(each == launches[0] for each in launches)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_buckets_inputs_keep_their_addresses(model_for, name):
    engine = start(model_for(name, "cpu"))
    own, latent = engine.footprint.ranks[0].kv, engine.footprint.ranks[0].setup.config.latent
    builder = BatchBuilder(engine.kv_format, own, latent, 8, 256, torch.device("cpu"))
    batches = [builder.build(plan, 8) for streams in (5, 8) for plan in decode_plans(engine.kv_format, streams, 20)]
    places = {tuple((each.data_ptr(), each.shape) for each in tensors_of(batch)) for batch in batches}
    assert len(places) == 1
    assert all(address % 16 == 0 for address, _ in places.pop())


@pytest.mark.parametrize("device", DEVICES)
def test_no_graph_is_captured_before_a_first_token_and_then_the_device_is_never_waited_for(
    tiny_model, monkeypatch, device
):
    captures, graphs = [], CpuGraphs if device == "cpu" else CudaGraphs
    capture = graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *given: captures.append(1) or capture(*given))
    engine = start(tiny_model, device=device)
    plans = decode_plans(engine.kv_format, 3, 20)
    for _ in range(PLAIN_RUNS):
        engine.runner.execute(next(plans))
    assert not captures
    engine.runner.execute(next(plans))
    set_mode = torch.cuda.set_sync_debug_mode if device != "cpu" else lambda _: None
    set_mode("error")
    try:
        launched = [engine.runner.launch(plan) for plan in plans]
    finally:
        set_mode("default")
    assert captures == [1] and all(len(engine.runner.finish(each)) == 3 for each in launched)


@needs_compiler
@pytest.mark.parametrize(
    "step",
    [
        lambda kernels, x: kernels.swiglu(x.double()),
        lambda kernels, x: x * x.sum().item(),
        lambda kernels, x: x + torch.tensor([1.0]),
        lambda kernels, x: x[x > 0],
    ],
    ids=["a kernel falls back", "a value is read", "a value is written", "values decide a shape"],
)
def test_a_step_that_passes_values_through_python_is_not_replayed(step):
    selection, x = select_kernels(torch.device("cpu"), 1), torch.ones(2, 4)
    assert selection.graphs.capture(lambda: selection.kernels.swiglu(x))
    assert selection.graphs.capture(lambda: step(selection.kernels, x)) is None
