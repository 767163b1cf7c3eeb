"""A proposer that has weights and KV of its own."""

from typing import Protocol

from stoker_core.scheduling.plan import Plan, StepResult
from stoker_core.speculation.proposer import Proposer
from stoker_engine.batch import Batch
from stoker_engine.speculation.streams import Streams


class Drafter(Proposer, Protocol):
    """Its KV lies in the target's blocks, so it is cached, stored and handed on with them.

    Every call comes on the step thread, in inference mode.
    """

    streams: Streams

    def begin(self, plan: Plan) -> None:
        """Before every step, and before `propose`. The plan's new blocks cover the drafts that will be asked for.

        A plan may come in two parts: first its streams that draft, even before an earlier plan, and later the rest.
        """

    def observe(self, plan: Plan, batch: Batch, result: StepResult) -> None:
        """After every step of the target, prompts included, and before any of its blocks gets a name.

        A row's last `drafted` tokens were guesses. Of those, `len(result[slot].token_ids) - 1` were right.
        """
