"""A rank's first steps: they refuse weights that compute nonsense, and compile kernels before a request needs them."""

import math

from stoker_core.errors import StokerError
from stoker_core.kv_format import KvFormat
from stoker_core.parallel.draft import feature_rows
from stoker_core.parallel.footprint import Footprint
from stoker_core.protocol import Sampling
from stoker_core.scheduling.plan import Joined, Plan, Work
from stoker_engine.runner import Runner

_PROBE_TOKENS = {"cpu": (4, 1), "cuda": (256, 16, 1)}  # query lengths that select different compiled kernels


def warm_up(runner: Runner, planned: Footprint, max_tokens: int) -> None:
    """`max_tokens` is the longest sequence that the rank has room for."""
    if name := runner.model.not_finite():
        raise StokerError(f"the probe failed: {name} holds NaN or infinite values")
    for length in _probe_lengths(planned, max_tokens):
        _probe(runner, planned.kv_format, planned.limits.vocab_size, length)
    if runner.fuse.failure:
        raise StokerError(runner.fuse.failure)
    if runner.model.tally:
        runner.model.tally.reset()


def _probe_lengths(planned: Footprint, max_tokens: int) -> list[int]:
    setup, limits = planned.ranks[0].setup, planned.limits
    lengths, draft = [*_PROBE_TOKENS[setup.device_type]], setup.draft
    if setup.device_type == "cuda" and (setup.config.mixture or (draft and draft.config.mixture)):
        lengths.append(max(limits.step_tokens.values()))  # only so has each expert enough rows for the large tiles
    most_tokens = min(max_tokens, planned.kv_format.chunk_tokens or max_tokens)
    if draft and draft.eagle:  # a tap has room for a step, which may be shorter than a probe
        most_tokens = min(most_tokens, feature_rows(limits))
    return [min(length, most_tokens) for length in lengths]


def _probe(runner: Runner, kv_format: KvFormat, vocab_size: int, length: int) -> None:
    """No block has a name yet, so any may be written."""
    token_ids = [index * vocab_size // length for index in range(length)]
    blocks = [list(range(kv_format.blocks_for(length))) for _ in kv_format.layout]
    # Penalties make float32 scores, which have a sampling kernel of their own.
    joined = Joined(0, Sampling(logprobs=0, presence_penalty=float(length > 1)), token_ids, length)
    for sampled in runner.execute(Plan([joined], [Work(0, 0, token_ids, blocks, samples=True)])).values():
        if not sampled.logprobs or not math.isfinite(sampled.logprobs[0].chosen):
            raise StokerError("the probe failed: these weights give NaN or infinite logits")
