"""Batches for a draft's own passes."""

from msgspec import structs

from stoker_core.scheduling.plan import Plan
from stoker_engine.batch import BatchBuilder


class DraftBatches(BatchBuilder):
    """Its format has the draft's cache group alone, which is the last of the worker's."""

    def take_blocks(self, plan: Plan) -> None:
        """From the target's plan, so that none of the draft's own need bring any."""
        work = [structs.replace(each, new_blocks=each.new_blocks[-1:]) for each in plan.work if each.new_blocks]
        self._extend_tables(Plan(plan.joined, work))
