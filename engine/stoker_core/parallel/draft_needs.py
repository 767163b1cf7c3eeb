"""What a draft adds to a worker's memory plan, for `stoker plan` and for previews."""

from dataclasses import replace

from msgspec import Struct

from stoker_core.parallel.footprint import Setup, footprint
from stoker_core.parallel.layout import Layout


class DraftNeeds(Struct, frozen=True):
    """Of all of one worker's ranks."""

    weight_bytes: int = 0
    fixed_bytes: int = 0  # the weights, and the draft's activations
    kv_share: float = 0.0  # of the bytes that a token takes


NO_DRAFT = DraftNeeds()


def draft_needs(setup: Setup, layout: Layout, device_bytes: int = 0) -> DraftNeeds:
    """Raises `StokerError` if the layout does not divide the model, or the draft is not whole."""
    both, alone = (footprint(each, layout, device_bytes) for each in (setup, replace(setup, draft=None)))
    overhead = [(name, size) for rank in both.ranks for name, size in rank.overhead.items()]
    return DraftNeeds(
        weight_bytes=sum(size for name, size in overhead if name == "draft weights"),
        fixed_bytes=sum(size for name, size in overhead if name.startswith("draft ")),
        kv_share=1 - alone.kv_bytes(1) / both.kv_bytes(1),
    )
