"""What a GPU needs, from all that is known of it. Pure."""

from dataclasses import dataclass

from stoker_agent.xids import RECOVERY_CHANGED
from stoker_fleet.gpu import GpuStatus, Recovery, Xid

UNKNOWN_XID_STANDS_S = 600.0


@dataclass(frozen=True)
class Verdict:
    recovery: Recovery = Recovery.NONE
    fault: str | None = None


def judge(gpu: GpuStatus, now: float, cleared_at: float, oldest_worker_at: float) -> Verdict:
    """All are Unix times. Xids from before `cleared_at` are history: an operator has vouched for the GPU since."""

    def stands(xid: Xid) -> bool:
        if xid.recovery.needs_a_person or xid.code == RECOVERY_CHANGED:
            return gpu.driver_verdict is None  # the driver knows better, and knows of a reset
        if xid.recovery is Recovery.RESTART_WORKER:
            return oldest_worker_at < xid.at
        return xid.recovery is not Recovery.UNKNOWN or now - xid.at < UNKNOWN_XID_STANDS_S

    xids = [xid for xid in gpu.xids if xid.at > cleared_at and xid.recovery is not Recovery.NONE]
    grave = [_named(xid) for xid in xids if xid.recovery.needs_a_person and xid.code != RECOVERY_CHANGED]
    verdicts = [Verdict(xid.recovery, _named(xid)) for xid in xids if stands(xid)]
    if gpu.lost:
        verdicts.append(Verdict(Recovery.RESTART_HOST, gpu.error))
    if gpu.driver_verdict not in (None, Recovery.NONE):
        verdicts.append(Verdict(gpu.driver_verdict, grave[-1] if grave else "the driver asks for recovery"))
    if gpu.remap_failed:
        verdicts.append(Verdict(Recovery.RESET_GPU, "row remapping failed"))
    if gpu.remap_pending:
        verdicts.append(Verdict(Recovery.RESET_GPU, "a row remap is pending"))
    return max(verdicts, key=lambda verdict: verdict.recovery.rank, default=Verdict())


def _named(xid: Xid) -> str:
    return f"Xid {xid.code}, {xid.meaning}"
