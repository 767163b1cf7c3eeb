"""The words in which the autopilot explains itself."""

from stoker_core.protocol import Role
from stoker_fleet.planning.outlook import Outlook
from stoker_fleet.planning.workload import Workload
from stoker_fleet.view import Targets

BACKLOG = "Most requests are late, with little capacity to catch up."


def name_of(outlook: Outlook) -> str:
    roles = (Role.PREFILL, Role.DECODE, Role.MIXED)
    return " + ".join(f"{outlook.sizes[role]} {role}" for role in roles if outlook.sizes[role])


def trouble(outlook: Outlook, targets: Targets) -> str:
    """Its tightest limit."""
    limits = [
        (outlook.prompt_load, f"prefill load {outlook.prompt_load:.0%} of capacity"),
        (outlook.stream_load, f"decode load {outlook.stream_load:.0%} of capacity"),
    ]
    for name, seconds, target_ms in (
        ("TTFT", outlook.ttft_p90_s, targets.ttft_ms),
        ("inter-token latency", outlook.inter_token_p90_s, targets.inter_token_ms),
    ):
        if target_ms and not outlook.overloaded:
            text = f"p90 {name} {_duration(seconds)} against a target of {_duration(target_ms / 1000)}"
            limits.append((1000 * seconds / target_ms, text))
    return max(limits)[1]


def comparison(load: Workload, now: Outlook, then: Outlook, targets: Targets) -> str:
    before = f"{trouble(now, targets)} with {name_of(now)}"
    after = trouble(then, targets) if then.overloaded else _latencies(then)
    other = "the roles that suit the hardware" if then.sizes == now.sizes else name_of(then)
    return f"At {_traffic(load)}, it predicts {before}, and {after} with {other}."


def sufficiency(load: Workload, fewer: Outlook) -> str:
    outcome = f"{_latencies(fewer)}, at {fewer.load:.0%} of capacity"
    return f"At {_traffic(load)}, {name_of(fewer)} are enough: it predicts {outcome}."


def _traffic(load: Workload) -> str:
    return (
        f"{load.requests_per_s:.2f} requests/s of {load.prompt_tokens:.0f} tokens in and {load.output_tokens:.0f} out"
    )


def _latencies(outlook: Outlook) -> str:
    return f"p90 TTFT {_duration(outlook.ttft_p90_s)} and inter-token latency {_duration(outlook.inter_token_p90_s)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
