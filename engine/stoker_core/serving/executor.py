"""What a worker needs from its model: real weights in the engine, a stand-in under the simulator."""

from typing import Protocol

from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.plan import Plan, StepResult
from stoker_core.tiers.tier import Pieces


class Executor(Protocol):
    """Copies run beside steps. Even when cancelled, a copy returns only once it has stopped touching memory.

    Off the device, a run of blocks is laid out block by block, and within a block group by group. A group with no
    blocks in the run is left out.
    """

    @property
    def progress(self) -> int:
        """Rises many times within a step, so that a long step can be told from a stuck one."""

    async def execute(self, plan: Plan) -> StepResult:
        """A pipeline is given several plans at once, and returns them in order."""

    async def read_blocks(self, blocks: Blocks, into: Pieces) -> None: ...

    async def write_blocks(self, blocks: Blocks, data: Pieces) -> None: ...
