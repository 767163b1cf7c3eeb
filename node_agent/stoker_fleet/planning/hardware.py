"""How fast each kind of worker runs one model, and how much it holds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stoker_core.cost import CostModel, StepShape, StepTotals
from stoker_core.report import Capacity, WorkerReport
from stoker_fleet.planning.drafts import NO_DRAFTS, Drafts
from stoker_fleet.planning.fit import fit, jitter, pooled
from stoker_fleet.state import WorkerStatus

MIN_PROMPT_STEPS = 5
MIN_STREAM_STEPS = 30
_TYPICAL_PROMPT = StepShape(prompt_tokens=1024, prompt_pairs=1024 * 512)
_TYPICAL_STREAMS = StepShape(streams=16, stream_context_tokens=16 * 1024)


@dataclass(frozen=True, eq=False)
class Hardware:
    """Workers that share one are interchangeable."""

    name: str
    cost: CostModel
    capacity: Capacity
    jitter: float = 0.0
    fetch_token_s: float = 0.0
    most_streams: int = 0  # in any step that was measured
    drafts: Drafts = NO_DRAFTS  # `cost` holds their time, as part of a stream's

    @property
    def prefill_advantage(self) -> float:
        """Higher for hardware that is better at prompts than at streams. It means something only beside another's."""
        return self.cost.step_s(_TYPICAL_STREAMS) / self.cost.step_s(_TYPICAL_PROMPT)


@dataclass(frozen=True)
class Survey:
    hardware: Mapping[str, Hardware]  # by worker id; empty with too little data
    caveats: list[str]


def survey(workers: Sequence[WorkerStatus]) -> Survey:
    """Of one model's workers. Hardware that has not yet done one kind of work is assumed to do it as another does."""
    measured: dict[str, list[StepTotals]] = defaultdict(list)
    for worker in workers:
        if worker.report and worker.report.step_totals:
            measured[_name(worker.report)].append(worker.report.step_totals)
    totals = {name: pooled(each) for name, each in measured.items()}
    whole = pooled([StepTotals(), *totals.values()])
    with_prompts = [name for name, each in totals.items() if each.prompt_steps >= MIN_PROMPT_STEPS]
    with_streams = [name for name, each in totals.items() if each.stream_steps >= MIN_STREAM_STEPS]
    if not with_prompts or not with_streams:
        counts = f"{whole.prompt_steps} with a prompt and {whole.stream_steps} with streams"
        needs = f"{MIN_PROMPT_STEPS} and {MIN_STREAM_STEPS} on one kind of hardware"
        return Survey({}, [f"Too few steps have been measured: {counts}, where a forecast needs {needs}."])
    fitted = {name: fit(each) for name, each in totals.items()}
    costs, caveats = dict(fitted), []
    drafts = {name: _drafts(workers, name if name in with_streams else with_streams[0]) for name in totals}
    for name in totals:
        if name not in with_streams:
            other = fitted[with_streams[0]]
            own = fitted[name] if name in with_prompts else other
            costs[name] = replace(other, prompt_token_s=own.prompt_token_s, prompt_pair_s=own.prompt_pair_s)
            caveats.append(f"{name} has hardly decoded, so it is assumed to do that as {with_streams[0]} does.")
        if name not in with_prompts:
            other = fitted[with_prompts[0]]
            costs[name] = replace(costs[name], prompt_token_s=other.prompt_token_s, prompt_pair_s=other.prompt_pair_s)
            caveats.append(f"{name} has hardly prefilled, so it is assumed to do that as {with_prompts[0]} does.")
    return Survey(_by_worker(workers, costs, totals, drafts, whole.fetch_s / max(1, whole.fetched_tokens)), caveats)


def _drafts(workers: Sequence[WorkerStatus], name: str) -> Drafts:
    reports = [worker.report for worker in workers if worker.report and _name(worker.report) == name]
    return Drafts.of([report.speculation for report in reports if report.speculation])


def _by_worker(
    workers: Sequence[WorkerStatus],
    costs: dict[str, CostModel],
    totals: dict[str, StepTotals],
    drafts: dict[str, Drafts],
    fetch_token_s: float,
) -> dict[str, Hardware]:
    kinds: list[Hardware] = []
    by_worker = {}
    for worker in workers:
        if not (worker.report and (capacity := worker.report.capacity) and (name := _name(worker.report)) in costs):
            continue
        kind = next((kind for kind in kinds if kind.name == name and _alike(kind.capacity, capacity)), None)
        if kind is None:
            own = totals[name]
            kind = Hardware(name, costs[name], capacity, jitter(own), fetch_token_s, own.most_streams, drafts[name])
            kinds.append(kind)
        by_worker[worker.id] = kind
    return by_worker


def _alike(one: Capacity, other: Capacity) -> bool:
    """KV pools are sized from free memory, so those of like workers differ a little."""
    same_limits = (one.max_running, one.step_tokens) == (other.max_running, other.step_tokens)
    return same_limits and math.isclose(one.kv_tokens, other.kv_tokens, rel_tol=0.1)


def _name(report: WorkerReport) -> str:
    name = report.device_name or "unnamed hardware"
    return f"{name} (threads: {report.threads})" if report.device == "cpu" and report.threads else name
