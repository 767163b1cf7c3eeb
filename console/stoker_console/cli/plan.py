"""`stoker plan`."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated

import typer

from stoker_console.cli.common import (
    EpOption,
    JsonOption,
    KvDtypeOption,
    PpOption,
    StepTokensOption,
    TpOption,
    layout_of,
    parsed_by,
    print_json,
    say,
)
from stoker_console.formatting import size
from stoker_console.local.startup import StartupProgress
from stoker_core.checkpoint.draft import outline_draft
from stoker_core.checkpoint.source import find_config
from stoker_core.errors import StokerError
from stoker_core.parallel.advice import Option, flags_of, option, options, require_fit
from stoker_core.parallel.draft import draw_draft
from stoker_core.parallel.draft_needs import DraftNeeds, draft_needs
from stoker_core.parallel.footprint import RankFootprint, Setup
from stoker_core.parallel.gpus import Gpus, parse_gpus
from stoker_core.parallel.layout import Layout
from stoker_fleet.speculation import names_ngram

LOAD_S = 20


def plan(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A config file, a folder or a Hugging Face id.")],
    gpus: Annotated[Gpus, typer.Option(metavar="COUNTxTYPE", parser=parsed_by(parse_gpus), help="Such as 8xH100.")],
    tp: TpOption = None,
    pp: PpOption = None,
    ep: EpOption = None,
    kv_dtype: KvDtypeOption = None,
    step_tokens: StepTokensOption = None,
    as_json: JsonOption = False,
    speculate: Annotated[
        str | None, typer.Option(metavar="ngram|SOURCE", help="Count this draft too. One on the hub is downloaded.")
    ] = None,
) -> None:
    """Work out whether a model fits some GPUs, and in which layout. It reads the config alone, and needs no GPU."""
    asked = layout_of(tp, pp, ep) if tp or pp or ep else None
    setup = Setup(find_config(source), None, "cuda", kv_dtype=kv_dtype and kv_dtype.value, step_tokens=step_tokens)
    if speculate is not None and not names_ngram(speculate):
        setup = _with_draft(setup, speculate)
    every = options(setup, gpus.count, gpus.device_bytes)
    stored_bytes = option(setup, Layout(), 1, gpus.device_bytes).footprint.weight_bytes
    try:
        chosen = require_fit(setup, asked or every[0].layout, gpus.count, gpus.device_bytes)
    except StokerError as error:
        if as_json:
            nothing = {"fits": False, "weight_bytes": stored_bytes, "kv_bytes": 0, "kv_tokens": 0, "layout": None}
            print_json(nothing | {"reason": str(error), "alternatives": _alternatives(every)})
        raise StokerError(f"on {gpus}, {error}") from error
    draft = draft_needs(setup, chosen.layout, gpus.device_bytes) if setup.draft else None
    if as_json:
        ranks = [_rank(rank, chosen) for rank in chosen.footprint.ranks]
        extras = {"ranks": ranks, "disk_bytes_per_s": stored_bytes // LOAD_S, "alternatives": _alternatives(every)}
        extras |= {"draft": draft} if draft else {}
        print_json(
            {"fits": True, "weight_bytes": chosen.replicas * chosen.footprint.weight_bytes} | _totals(chosen) | extras
        )
        return
    replicas = f", in each of {chosen.replicas} workers" if chosen.replicas > 1 else ""
    lines = [
        f"{setup.config.family}, {size(stored_bytes)} of weights, fits {gpus}. All figures are computed, not measured.",
        f"{'Layout' if asked else 'Recommended'}: {chosen.layout}{replicas} ({flags_of(chosen.layout)})",
        f"KV: {size(chosen.footprint.kv_bytes(chosen.blocks))} of {setup.kv_format.dtype}, for {chosen.kv_tokens:,} "
        f"tokens{replicas}; the model's context is {setup.config.context_tokens:,}",
        *_chunk_note(chosen),
        *([] if speculate is None else [_draft_note(draft)]),
        f"Loading in {LOAD_S} s takes {stored_bytes / LOAD_S / 1e9:,.2f} GB/s from disk",
    ]
    say([*lines, "", *_rank_table(chosen), "", *_overhead_lines(chosen), "", *_layout_table(every, gpus)], as_json)


def _with_draft(setup: Setup, source: str) -> Setup:
    with StartupProgress() as progress:
        draft = outline_draft(source, setup.config, lambda step: progress.show(source, step))
    draw_draft(draft, setup.cast)  # a missing tensor is no fault of a layout's
    return replace(setup, draft=draft)


def _draft_note(draft: DraftNeeds | None) -> str:
    if draft is None:
        return "Draft: ngram takes no GPU memory"
    return (
        f"Draft: {size(draft.weight_bytes)} of weights a worker, counted as overhead, "
        f"and {draft.kv_share:.1%} of that KV"
    )


def _totals(chosen: Option) -> dict[str, object]:
    layout, replicas = chosen.layout, chosen.replicas
    return {
        "kv_bytes": replicas * chosen.footprint.kv_bytes(chosen.blocks),
        "kv_tokens": replicas * chosen.kv_tokens,
        "layout": {"tp": layout.tp, "pp": layout.pp, "ep": layout.ep, "replicas": replicas},
    }


def _alternatives(every: list[Option]) -> list[dict[str, object]]:
    return [_totals(each) for each in every if each.blocks]


def _rank(rank: RankFootprint, chosen: Option) -> dict[str, object]:
    layers = rank.place.layers
    return {
        "layers": [layers.start, layers.stop],
        "weight_bytes": rank.weight_bytes,
        "overhead_bytes": rank.overhead,
        "kv_bytes": rank.kv.format.pool_bytes(chosen.blocks),
    }


def _chunk_note(chosen: Option) -> list[str]:
    kv_format = chosen.footprint.kv_format
    if not kv_format.chunk_tokens:
        return []
    tokens = kv_format.pool_blocks(chosen.blocks)[-1] * kv_format.block_size
    return [f"Of those, {tokens:,} at once can be in their sequence's last chunk of {kv_format.chunk_tokens:,}"]


def _rank_table(chosen: Option) -> list[str]:
    def cells(rank: RankFootprint) -> list[str]:
        layers = rank.place.layers
        sizes = (rank.weight_bytes, sum(rank.overhead.values()), rank.kv.format.pool_bytes(chosen.blocks))
        return [f"{layers.start}-{layers.stop - 1}", *map(size, sizes)]

    rows = [["RANKS", "LAYERS", "WEIGHTS", "OVERHEAD", "KV"]]
    for each, alike in groupby(chosen.footprint.ranks, cells):
        first, *rest = (rank.place.rank for rank in alike)
        rows.append([f"{first}-{rest[-1]}" if rest else str(first), *each])
    return _aligned(rows)


def _overhead_lines(chosen: Option) -> list[str]:
    overhead = chosen.footprint.ranks[-1].overhead
    items = [[f"  {name}", size(size_bytes)] for name, size_bytes in overhead.items() if size_bytes]
    return ["Overhead of the last rank:", *_aligned(items)]


def _layout_table(every: list[Option], gpus: Gpus) -> list[str]:
    rows = [["LAYOUT", "WORKERS", "KV IN ALL", "TOKENS A WORKER"]]
    for each in every:
        if each.blocks:
            kv_bytes = each.replicas * each.footprint.kv_bytes(each.blocks)
            rows.append([str(each.layout), str(each.replicas), size(kv_bytes), f"{each.kv_tokens:,}"])
    return [f"Layouts that fit {gpus}, best first:", *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
