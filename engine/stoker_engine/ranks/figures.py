"""What a worker reports of its ranks and its experts."""

from collections.abc import Sequence

from stoker_core.report import ExpertLoad
from stoker_engine.ranks.messages import Figures


def expert_load(figures: Sequence[Figures], groups: int) -> ExpertLoad | None:
    stages = [each.experts for each in figures if each.experts]
    if not (recent := sum(stage.recent for stage in stages)):
        return None
    tokens = tuple(map(sum, zip(*(stage.tokens for stage in stages), strict=True)))
    return ExpertLoad(
        tokens,
        round(sum(stage.busiest_expert for stage in stages) * len(tokens) / recent, 2),
        round(sum(stage.busiest_group for stage in stages) * groups / recent, 2),
    )


def free_bytes(figures: Sequence[Figures]) -> int:
    """For something that is divided among the ranks as the weights are."""
    least = min(each.rank.free_bytes for each in figures)
    return least if figures[0].rank.device == "cpu" else least * len(figures)
