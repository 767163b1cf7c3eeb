"""What one arrangement of workers would do with a workload, and how that compares with the targets."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from stoker_core.protocol import Role
from stoker_fleet.planning.hardware import Hardware
from stoker_fleet.planning.prompts import Station, replay
from stoker_fleet.planning.streams import Decoders, Flow, inter_token_p90_s, settle
from stoker_fleet.planning.workload import Workload
from stoker_fleet.view import Targets

Group = tuple[Hardware, Role]
Crew = Counter[Group]

_SAFE_LOAD = 0.95  # nearer to 1, a queue takes longer to build than the replay lasts
_OVERLOAD_STRAIN = 1000.0
_TIE_WEIGHT = 0.05


@dataclass(frozen=True)
class Outlook:
    sizes: Counter[Role]
    ttft_p90_s: float
    inter_token_p90_s: float
    prompt_load: float  # of what those who take prompts can do
    stream_load: float
    streams: float  # on each worker that takes any

    @property
    def load(self) -> float:
        return max(self.prompt_load, self.stream_load)

    @property
    def overloaded(self) -> bool:
        return self.load >= 1

    def ratios(self, targets: Targets) -> list[float]:
        """Of each latency that has a target, to that target."""
        pairs = ((self.ttft_p90_s, targets.ttft_ms), (self.inter_token_p90_s, targets.inter_token_ms))
        return [1000 * seconds / target_ms for seconds, target_ms in pairs if target_ms]

    def meets(self, targets: Targets) -> bool:
        return not self.overloaded and all(ratio <= 1 for ratio in self.ratios(targets))

    def strain(self, targets: Targets) -> float:
        """How near the tightest limit is: 1 is at it."""
        return max([self.load / _SAFE_LOAD, *self.ratios(targets)])

    def score(self, targets: Targets) -> float:
        """Lower is better. Where the tightest limit is the same, the others decide."""
        loads = self.prompt_load + self.stream_load
        if self.overloaded:
            return _OVERLOAD_STRAIN * (self.load + _TIE_WEIGHT * loads)
        return min(_OVERLOAD_STRAIN, self.strain(targets) + _TIE_WEIGHT * (loads + sum(self.ratios(targets))))


def crew_of(roles: Mapping[str, Role], hardware: Mapping[str, Hardware]) -> Crew:
    return Counter((hardware[worker_id], role) for worker_id, role in roles.items())


def predict(crew: Crew, load: Workload) -> Outlook:
    """As the router has it: mixed workers are in both pools, and with one pool empty the other does both jobs."""
    takes_prompts = [group for group in crew if group[1] is not Role.DECODE] or list(crew)
    takes_streams = [group for group in crew if group[1] is not Role.PREFILL] or list(crew)

    def decoders(shares: Mapping[Group, float]) -> list[Decoders]:
        rates = {group: load.requests_per_s * shares.get(group, 0.0) / crew[group] for group in takes_streams}
        return [Decoders(group[0], crew[group], _step_tokens(group), rate, load) for group, rate in rates.items()]

    # Prompts and streams slow each other, so begin by sharing out the prompts as if there were no streams.
    speeds = {group: _prompts_per_s(_station(group, crew[group], None, None), load) for group in takes_prompts}
    pool = decoders({group: speed / sum(speeds.values()) for group, speed in speeds.items()})
    flow, holding = settle(pool, load), dict(zip(takes_streams, pool, strict=True))
    stations = [_station(group, crew[group], holding.get(group), flow) for group in takes_prompts]
    ttft_p90_s, ttft_p50_s, shares = replay(load.prompts, stations)
    share_of = dict(zip(takes_prompts, shares, strict=True))
    pool = decoders(share_of)
    flow = settle(pool, load)
    handed_off = 0.0 if takes_prompts == takes_streams else 1.0
    sizes = Counter[Role]()
    for (_, role), count in crew.items():
        sizes[role] += count
    # The gateway sets a stream's slot aside while its prompt is computed.
    slot_wait_s = max(0.0, ttft_p50_s - flow.spare_slots / load.requests_per_s)
    return Outlook(
        sizes=sizes,
        ttft_p90_s=ttft_p90_s + slot_wait_s,
        inter_token_p90_s=inter_token_p90_s(pool, flow, load, handed_off),
        prompt_load=load.requests_per_s / sum(_prompts_per_s(station, load) for station in stations),
        stream_load=flow.load,
        streams=flow.streams,
    )


def _step_tokens(group: Group) -> int:
    hardware, role = group
    return hardware.capacity.step_tokens[role]


def _station(group: Group, workers: int, decoders: Decoders | None, flow: Flow | None) -> Station:
    cost = group[0].cost
    if decoders is None or flow is None:
        return Station(workers, cost, _step_tokens(group), cost.fixed_s, 0.0)
    streams = min(flow.streams, decoders.most_streams)
    overhead_s = cost.fixed_s + decoders.stream_s * streams
    step_tokens = max(1, _step_tokens(group) - round(streams))
    return Station(workers, cost, step_tokens, overhead_s, min(1.0, streams) * overhead_s * 0.75)


def _prompts_per_s(station: Station, load: Workload) -> float:
    """With every step full."""
    token_s = station.cost.prompt_token_s + station.overhead_s / station.step_tokens
    return station.workers / (token_s * load.uncached_tokens + station.cost.prompt_pair_s * load.prompt_pairs)
