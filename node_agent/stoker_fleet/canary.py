"""Compares the traffic of a new version, or of the far side of a split, with the old one's."""

import math
from collections.abc import Iterable

from stoker_fleet.histogram import Histogram
from stoker_fleet.operation import CanarySide
from stoker_fleet.traffic import VersionTraffic
from stoker_fleet.view import Targets

_MIN_FAILURES = 2
_FAILURE_MARGIN = 0.02
MIN_COMPARED = 5  # answers on each side
_CUT_SHORT_MARGIN = 0.5
_MIN_MALFORMED = 3
_MORE_MALFORMED = (2.0, 0.02)  # times the old share, and so much more: few answers may call a tool at all
# A running canary is judged twice a second, which gives chance many tries.
_MIN_COMPARED_MEANWHILE = 20
_STANDARD_ERRORS = 3.5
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
        malformed_calls=sum(part.malformed_calls for part in parts),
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
    if min(old.answered, new.answered) < MIN_COMPARED:
        return None
    return _slowness(old, new, targets) or _cut_offs(old, new) or _malformed_calls(old, new)


def suspicion(old: CanarySide, new: CanarySide, targets: Targets) -> str | None:
    """What `verdict` would say now, if chance does not explain it. It pages a person, and undoes nothing."""
    slowness = _slowness(old, new, targets) if min(old.answered, new.answered) >= _MIN_COMPARED_MEANWHILE else None
    for fault, before, after in (
        (_cut_offs(old, new), old.cut_short_share or 0.0, new.cut_short_share or 0.0),
        (_malformed_calls(old, new), old.malformed_share or 0.0, new.malformed_share or 0.0),
    ):
        if fault:
            pooled = (before * old.completed + after * new.completed) / (old.completed + new.completed)
            standard_error = math.sqrt(pooled * (1 - pooled) * (1 / old.completed + 1 / new.completed))
            if after - before >= _STANDARD_ERRORS * standard_error:
                return fault
    return slowness


def _slowness(old: CanarySide, new: CanarySide, targets: Targets) -> str | None:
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
    return None


def _cut_offs(old: CanarySide, new: CanarySide) -> str | None:
    before, after = old.cut_short_share or 0.0, new.cut_short_share or 0.0
    if min(old.completed, new.completed) >= MIN_COMPARED and after > before + _CUT_SHORT_MARGIN:
        return f"{after:.0%} of its answers ran into their length limit, against {before:.0%}"
    return None


def _malformed_calls(old: CanarySide, new: CanarySide) -> str | None:
    before, after, (factor, margin) = old.malformed_share or 0.0, new.malformed_share or 0.0, _MORE_MALFORMED
    enough = min(old.completed, new.completed) >= MIN_COMPARED and new.malformed_calls >= _MIN_MALFORMED
    if enough and after > before * factor + margin:
        return f"{after:.0%} of its answers had a tool call that did not parse, against {before:.0%}"
    return None


def _failure_share(side: CanarySide) -> float:
    return side.failed / max(1, side.completed + side.failed)
