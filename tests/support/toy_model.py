"""A model whose every token depends on every KV cell before it, so that one wrong cell gives wrong text."""

import asyncio
from array import array

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.scheduling.plan import Sampled
from stoker_core.tiers.tier import each_block

VOCAB_SIZE = 50
BLOCK_SIZE = 4
# Two groups, each with eight bytes to a token.
KV_FORMAT = KvFormat("toy", "float32", BLOCK_SIZE, (CacheGroup("first", 1, 1, 1), CacheGroup("second", 1, 1, 1)))


def _cell(group, previous, token_id):
    return hash((group, previous, token_id))


def _next_token(cells_by_group):
    return hash(tuple(map(tuple, cells_by_group))) % VOCAB_SIZE


def expected_output(prompt, max_tokens, stop_token_ids=()):
    """With no paging, batching or cache."""
    cells, output, unread = [[0] for _ in KV_FORMAT.layout], [], prompt
    while len(output) < max_tokens and not (output and output[-1] in stop_token_ids):
        for token_id in unread:
            for group, column in enumerate(cells):
                column.append(_cell(group, column[-1], token_id))
        unread = [_next_token(cells)]
        output += unread
    return output


class ToyModel:
    def __init__(self, block_count):
        self.memory = [[array("q", [-7] * BLOCK_SIZE) for _ in range(block_count)] for _ in KV_FORMAT.layout]
        self._tables = {}

    def run(self, plan):
        for joined in plan.joined:
            self._tables[joined.slot] = [[] for _ in KV_FORMAT.layout]
        result = {}
        for work in plan.work:
            tables = self._tables[work.slot]
            for table, new in zip(tables, work.new_blocks or [[]] * len(tables), strict=True):
                table += new
            cells = [self._extend(group, table, work) for group, table in enumerate(tables)]
            if work.samples:
                result[work.slot] = Sampled([_next_token(cells)])
        return result

    def _extend(self, group, table, work):
        blocks = [self.memory[group][block] for block in table]
        column = [0, *[cell for block in blocks for cell in block][: work.start]]
        for position, token_id in enumerate(work.token_ids, work.start):
            column.append(_cell(group, column[-1], token_id))
            blocks[position // BLOCK_SIZE][position % BLOCK_SIZE] = column[-1]
        return column


class ToyExecutor:
    """Memory is touched at the end of each operation, which is when a block freed too early would be someone else's."""

    def __init__(self, block_count, awake, before_step):
        self.model = ToyModel(block_count)
        self.read_s = self.write_s = 0.002
        self.token_s = 0.001
        self.progress = 0
        self.unstuck = asyncio.Event()
        self.unstuck.set()
        self._awake = awake
        self._before_step = before_step

    async def execute(self, plan):
        step_s = 0.01 + self.token_s * sum(len(work.token_ids) for work in plan.work)
        for _ in range(layers := 1 + int(step_s)):
            await asyncio.sleep(step_s / layers)
            await self._awake.wait()
            await self.unstuck.wait()
            self.progress += 1
        self._before_step(plan)
        await asyncio.sleep(0)  # where a worker that was just killed ends
        return self.model.run(plan)

    async def read_blocks(self, blocks, into):
        def read():
            for block, staged in zip(self._in_wire_order(blocks), each_block(into, 8 * BLOCK_SIZE), strict=True):
                staged[:] = block.tobytes()

        await _uninterrupted(self.read_s, read)

    async def write_blocks(self, blocks, data):
        def write():
            cells = array("q", b"".join(data))
            for index, block in enumerate(self._in_wire_order(blocks)):
                block[:] = array("q", cells[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])

        await _uninterrupted(self.write_s, write)

    def _in_wire_order(self, blocks):
        return [self.model.memory[group][block] for ids in zip(*blocks, strict=True) for group, block in enumerate(ids)]


async def _uninterrupted(seconds, action):
    done = asyncio.ensure_future(asyncio.sleep(seconds))
    cancelled = None
    while not done.done():
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError as error:
            cancelled = error
    action()
    if cancelled:
        raise cancelled
