"""A run's figures as text for people."""

from collections.abc import Sequence

from stoker_console.formatting import UNKNOWN, count, duration, percent
from stoker_console.load.open_loop import Outcome
from stoker_console.load.spread import Load
from stoker_console.load.summary import Percentiles, Summary

_NOTABLE_SEND_LAG_MS = 50
_NOTABLE_SHARE_OF_CEILING = 0.02


def table(summaries: Sequence[Summary]) -> list[str]:
    """A column for each summary."""
    kinds = sorted({kind for summary in summaries for kind in summary.errors})
    cells = [_cells(summary, kinds) for summary in summaries]
    columns = [list(cells[0]), *(list(column.values()) for column in cells)]
    widths = [max(map(len, column)) for column in columns]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def load_lines(load: Load) -> list[str]:
    lines = []
    for job, spread in (("Prefill", load.prefill), ("Decode", load.decode)):
        if spread and len(spread.workers) > 1:
            tokens = f" and {spread.tokens_over_mean:.2f} in tokens computed" if spread.tokens_over_mean else ""
            busiest = f"the busiest had {spread.requests_over_mean:.2f} times the mean in requests{tokens}"
            lines.append(f"{job} on {len(spread.workers)} workers: {busiest}")
    return lines


def caveats(total: Summary, outcomes: Sequence[Outcome]) -> list[str]:
    """The first failure of each kind, and whatever makes the figures less exact than they look."""
    examples = {failure.kind: failure for outcome in reversed(outcomes) if (failure := outcome.reply.failure)}
    lines = [f"{number} {kind}: {examples[kind].message}" for kind, number in total.errors.items()]
    if total.without_usage:
        lines.append(f"{total.without_usage} answers came without usage, so their chunks were counted as tokens")
    if (lag_ms := total.send_lag_ms.p99 or 0.0) > _NOTABLE_SEND_LAG_MS:
        lines.append(f"this client fell behind by {duration(lag_ms / 1000)} at p99, which the latencies include")
    if total.ceiling_share and total.cached_share is not None and (overlapping := total.overlapping_share):
        notable = _NOTABLE_SHARE_OF_CEILING * total.ceiling_share
        if min(overlapping, total.ceiling_share - total.cached_share) > notable:
            lines.append(f"{overlapping:.1%} of prompt tokens repeated a prompt that was still being computed")
    return lines


def _cells(summary: Summary, kinds: Sequence[str]) -> dict[str, str]:
    good_share = summary.good / summary.requests if summary.requests else None
    return {
        "": summary.name,
        "Requests": str(summary.requests),
        "  completed": str(summary.completed),
        **{f"  {kind}": str(summary.errors.get(kind, 0)) for kind in kinds},
        "Elapsed": duration(summary.elapsed_s),
        "Prompt tokens": count(summary.prompt_tokens),
        "  cached": _hit_rate(summary),
        "Output tokens": count(summary.output_tokens),
        "Output tokens/s": count(summary.output_tokens_per_s),
        "Requests/s": f"{summary.requests_per_s:.2f}",
        "Goodput/s": f"{summary.goodput_per_s:.2f} ({percent(good_share)} of requests)",
        "TTFT p50/p90/p99": _spread(summary.ttft_ms),
        "Inter-token": _spread(summary.inter_token_ms),
        "End to end": _spread(summary.end_to_end_ms),
    }


def _hit_rate(summary: Summary) -> str:
    hits = UNKNOWN if summary.cached_share is None else f"{summary.cached_share:.1%}"
    return hits if summary.ceiling_share is None else f"{hits} (an unlimited cache: {summary.ceiling_share:.1%})"


def _spread(times_ms: Percentiles) -> str:
    values_ms = [value_ms for value_ms in (times_ms.p50, times_ms.p90, times_ms.p99) if value_ms is not None]
    return " / ".join(duration(value_ms / 1000) for value_ms in values_ms) or UNKNOWN
