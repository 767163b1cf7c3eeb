"""Whole workers start and serve as they would on `cuda:0`, as far as that can be told with no values."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from stoker_core.protocol import Sampling, Submit
from stoker_core.scheduling.plan import Joined, Plan, Work, mask_key
from stoker_engine.bus import Fence
from stoker_kernels.select import select_kernels
from support.absent_gpu import CONTEXT_BYTES, CUDA, TOTAL_BYTES, AbsentGpu
from support.checkpoints import edit_tensors, write_tiny_checkpoint
from support.eagle import HEADS, write_tiny_head, write_tiny_target
from support.families import write_variant
from support.generating import GREEDY, generate, mixed_requests, speculation_for, start
from support.sighted import SIGHTED, sighted_requests, write_sighted

pytestmark = pytest.mark.usefixtures("own_torch_threads")

SETTINGS = [
    Sampling(0),
    Sampling(0.9, 0.95, 40, 7, presence_penalty=0.5),
    Sampling(seed=3, logprobs=2, logit_bias=((9, 1.0),), min_tokens=4),
]
REQUESTS = [
    replace(request, sampling=SETTINGS[index % 3], max_tokens=4 + 3 * index)
    for index, request in enumerate(mixed_requests())
]
LONG_PROMPT = Submit("long", [7] * 1000, 1000, 2, GREEDY)


@pytest.fixture
def gpu():
    return AbsentGpu()


def serve(gpu, folder, requests, **settings):
    """Gives the calls that its launches made. The last stream of each step has a grammar's mask."""
    with gpu:
        engine = start(folder, device="cuda:0", kv_device_bytes=2**23, **settings)
        warmed, launch, calls = set(gpu.compiled), engine.runner.launch, []

        def masked(plan):
            plan.masks = {mask_key(plan.work[-1].slot, guesses): b"\x55" * 36 for guesses in range(4)}
            gpu.calls.clear()
            launched = launch(plan)
            calls.extend(gpu.calls)
            return launched

        engine.runner.launch = masked
        for some, budget in ((requests, 37), ([LONG_PROMPT], 1024)):
            speculation = speculation_for(engine, 3) if "speculate" in settings else None
            tokens = generate(engine, some, budget, speculation=speculation)[0]
            assert [len(tokens[each.request_id]) for each in some] == [each.max_tokens for each in some]
    assert engine.runner.fuse.failure is None
    assert not [name for name, *_ in gpu.compiled - warmed], "a request waited for these to compile"
    return calls


def without_captures(calls):
    """A capture must follow the emptying of the allocator, and that a wait."""
    return " ".join(calls).replace("wait empty_cache capture", "").split()


@pytest.mark.parametrize("name", ["granite", "deepseek-fp8", "scout"])
def test_after_the_warm_up_no_step_compiles_or_waits(gpu, variants, tmp_path, monkeypatch, name):
    monkeypatch.setattr("stoker_engine.models.latent.EXPANDED_TOKENS", 992)  # the long prompt's last span has 8
    folder = shutil.copytree(write_variant(variants, name)[0], tmp_path / name)
    # The embedding decides the activations' dtype, and only in 16 bits do products have two tilings.
    edit_tensors(folder, lambda old: {key: each.bfloat16() if "embed" in key else each for key, each in old.items()})
    calls = serve(gpu, folder, REQUESTS)
    assert "capture" in calls and set(without_captures(calls)) == {"replay"}


@pytest.mark.parametrize("kind", SIGHTED)
def test_nor_does_an_image(gpu, variants, kind):
    folder = write_sighted(variants, kind)
    assert not without_captures(serve(gpu, folder, sighted_requests(folder, max_tokens=2)))


@pytest.mark.parametrize("draft", ["original", "kimi", "experts"])
def test_a_drafter_compiles_nothing_after_the_warm_up(gpu, tmp_path, draft):
    target = write_tiny_target(tmp_path / "target")
    if draft in HEADS:
        write_tiny_head(tmp_path / "draft", target, **HEADS[draft])
    else:  # so many that only a long step gives each more than a small tile
        write_tiny_checkpoint(tmp_path / "draft", "qwen3_moe", num_experts=32, num_experts_per_tok=1)
    calls = serve(gpu, target, REQUESTS, speculate=str(tmp_path / "draft"))
    assert "wait" in without_captures(calls), "guesses were read"


def test_a_long_step_shows_progress_while_only_the_device_works(gpu, tiny_model, monkeypatch):
    progress = []
    with gpu:
        runner = start(tiny_model, device="cuda:0").runner
        joined, work = Joined(0, GREEDY, [7] * 2048, 2048), Work(0, 0, [7] * 2048, [list(range(128))], True)
        launched = runner.launch(Plan([joined], [work]))
        monkeypatch.setattr(Fence, "wait", lambda _: progress.append(runner.pulse.progress))
        runner.finish(launched)
    assert [each - progress[0] for each in progress] == [0, 1, 2], "one for each of its two layers"


@pytest.mark.parametrize("sharers", [1, 2])
def test_allocators_that_share_a_gpu_leave_room_for_each_other_and_the_driver(gpu, tiny_model, sharers):
    gpu.free_bytes = TOTAL_BYTES - sharers * CONTEXT_BYTES
    with gpu:
        start(tiny_model, device="cuda:0", peer_count=sharers)
    assert 2**27 <= gpu.free_bytes / sharers - gpu.allowed_bytes <= 2**30


def test_a_gpu_older_than_ampere_gets_the_reference_with_the_reason():
    with AbsentGpu(capability=(7, 5)):
        selection = select_kernels(CUDA, 1)
    assert selection.kernels.name == "reference" and "8.0 or later" in selection.warning


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.nn.functional.linear(x, x.bfloat16()),
        lambda x: torch.cuda.CUDAGraph().capture_begin(None, "") or x.sum().item(),
        lambda x: torch.cuda.CUDAGraph().capture_begin(None, "") or torch.ones(2).to(CUDA),
    ],
    ids=["two devices", "two dtypes", "a read in a capture", "an upload in a capture"],
)
def test_the_stand_in_refuses_what_cuda_would(gpu, fault):
    with gpu, pytest.raises((AssertionError, RuntimeError), match=r"two devices|dtype|capture"):
        fault(torch.ones(2, 2, device=CUDA))
