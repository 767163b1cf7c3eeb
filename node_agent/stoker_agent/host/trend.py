"""The last few minutes of a host's load, so that a console has a chart as soon as it opens."""

from stoker_fleet.state import TREND_SAMPLES, TREND_STEP_S, HostStatus, HostTrend


class TrendKeeper:
    """It hears of the host only when somebody asks for a status, which the lead always does."""

    def __init__(self) -> None:
        self._trend = HostTrend()
        self._slot: int | None = None

    def hear(self, host: HostStatus, now_s: float) -> HostTrend:
        slot = int(now_s // TREND_STEP_S)
        if slot == self._slot:
            return self._trend
        missed: list[int | None] = [] if self._slot is None else [None] * min(slot - self._slot - 1, TREND_SAMPLES)

        def extended(series: list[int | None], percent: float | None) -> list[int | None]:
            return [*series, *missed, None if percent is None else round(percent)][-TREND_SAMPLES:]

        busy = [gpu.utilisation_percent for gpu in host.gpus if gpu.utilisation_percent is not None]
        self._slot = slot
        self._trend = HostTrend(
            extended(self._trend.cpu_percent, host.cpu_percent),
            extended(self._trend.ram_percent, 100 * host.memory_used_bytes / max(1, host.memory_total_bytes)),
            extended(self._trend.gpu_percent, sum(busy) / len(busy) if busy else None) if host.gpus else [],
        )
        return self._trend
