"""Which part of a request's life is the slow one."""

from stoker_console.ui.figures.traffic import Traffic
from stoker_fleet.incident import IncidentKind
from stoker_fleet.tracing import Phase
from stoker_fleet.view import FleetView

_WAITS = (Phase.QUEUE, Phase.PREFILL, Phase.TRANSFER)
_ALLOWANCES = {90: 1.0, 99: 3.0}  # by percentile, in targets: a target is for p90, so the tail gets more
_GROWTH = 2.0  # with no target, of the earlier p90
_LEAST_GROWTH_S = 0.1
_LEAST_REQUESTS = 10  # on each side of that comparison


def slow_phases(traffic: Traffic, view: FleetView) -> dict[Phase, int]:
    """Each with the percentile that shows it. Decoding lasts as long as its answer, so its pace is what is judged."""
    targets = view.targets
    slow = _over_target(traffic, targets.ttft_ms / 1000) if targets.ttft_ms else _grown(traffic)
    pace_s = traffic.window.inter_token.percentile_s(90)
    if targets.inter_token_ms and pace_s and pace_s > targets.inter_token_ms / 1000:
        slow[Phase.DECODE] = 90
    if any(incident.kind is IncidentKind.SLOW_TRANSFER for incident in view.open_incidents):
        slow.setdefault(Phase.TRANSFER, 99)  # one path among many
    return slow


def _over_target(traffic: Traffic, target_s: float) -> dict[Phase, int]:
    """A hand-off follows the first token, so it is held to the same target by itself."""
    window = traffic.window
    slow: dict[Phase, int] = {}
    for rank, allowance in _ALLOWANCES.items():
        times_s = {phase: window.phase(phase).percentile_s(rank) or 0.0 for phase in _WAITS}
        longer = max(Phase.QUEUE, Phase.PREFILL, key=times_s.__getitem__)
        late = (window.ttft.percentile_s(rank) or 0.0) > allowance * target_s
        if late and times_s[longer] and not slow.keys() - {Phase.TRANSFER}:
            slow[longer] = rank
        if times_s[Phase.TRANSFER] > allowance * target_s:
            slow.setdefault(Phase.TRANSFER, rank)
    return slow


def _grown(traffic: Traffic) -> dict[Phase, int]:
    growths_s = {}
    for phase in _WAITS:
        now = traffic.window.phase(phase)
        if now.total < _LEAST_REQUESTS or (before := traffic.earlier.phase(phase)).total < _LEAST_REQUESTS:
            continue
        now_s, before_s = now.percentile_s(90) or 0.0, before.percentile_s(90) or 0.0
        if now_s > max(_GROWTH * before_s, before_s + _LEAST_GROWTH_S):
            growths_s[phase] = now_s - before_s
    return {max(growths_s, key=growths_s.__getitem__): 90} if growths_s else {}
