"""Compares a new version's traffic with the old one's."""

from collections.abc import Iterable

from stoker_fleet.histogram import Histogram
from stoker_fleet.operation import CanarySide
from stoker_fleet.traffic import VersionTraffic
from stoker_fleet.view import Targets

_MIN_FAILURES = 2
_FAILURE_MARGIN = 0.02
_MIN_COMPARED = 5  # answers on each side
_CUT_SHORT_MARGIN = 0.5
# A p90 must be this many times the old one, and this many seconds more. A canary's cache is cold, which tells on TTFT.
_SLOWER_TTFT = (3.0, 0.5)
_SLOWER_INTER_TOKEN = (2.0, 0.02)


def side(version_id: str, traffic: Iterable[VersionTraffic]) -> CanarySide:
    """`traffic` is every gateway's, for one release."""
    parts = [part for part in traffic if part.version == version_id]
    completed = sum(part.completed for part in parts)
    return CanarySide(
        version=version_id,
        answered=sum(part.ttft.total for part in parts),
        completed=completed,
        failed=sum(part.failed for part in parts),
        ttft_p90_s=Histogram.merged(part.ttft for part in parts).percentile_s(90),
        inter_token_p90_s=Histogram.merged(part.inter_token for part in parts).percentile_s(90),
        mean_output_tokens=sum(part.output_tokens for part in parts) / completed if completed else None,
        cut_short_share=sum(part.cut_short for part in parts) / completed if completed else None,
    )


def early_verdict(old: CanarySide, new: CanarySide) -> str | None:
    """A fault that more traffic would not excuse."""
    if new.failed >= _MIN_FAILURES and _failure_share(new) > _failure_share(old) + _FAILURE_MARGIN:
        return f"{_failure_share(new):.0%} of its requests failed, against {_failure_share(old):.0%}"
    return None


def verdict(old: CanarySide, new: CanarySide, targets: Targets) -> str | None:
    """Why the new version should not go on. A slower one may, if it is within the fleet's target."""
    if not new.answered:
        return "it answered no request, so nothing speaks for it"
    if min(old.answered, new.answered) < _MIN_COMPARED:
        return None
    for name, before_s, after_s, (factor, margin_s), target_ms in (
        (
            "inter-token latency",
            old.inter_token_p90_s,
            new.inter_token_p90_s,
            _SLOWER_INTER_TOKEN,
            targets.inter_token_ms,
        ),
        ("TTFT", old.ttft_p90_s, new.ttft_p90_s, _SLOWER_TTFT, targets.ttft_ms),
    ):
        if before_s and after_s and after_s > max(before_s * factor, before_s + margin_s, (target_ms or 0) / 1000):
            return f"its p90 {name} is {after_s * 1000:,.0f} ms, against {before_s * 1000:,.0f} ms"
    before, after = old.cut_short_share or 0.0, new.cut_short_share or 0.0
    if min(old.completed, new.completed) >= _MIN_COMPARED and after > before + _CUT_SHORT_MARGIN:
        return f"{after:.0%} of its answers ran into their length limit, against {before:.0%}"
    return None


def _failure_share(side: CanarySide) -> float:
    return side.failed / max(1, side.completed + side.failed)
