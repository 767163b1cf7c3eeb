"""A model whose every token depends on every KV cell before it, so that one wrong cell gives wrong text."""

import asyncio
from array import array

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.scheduling.plan import AWAITED, Sampled
from stoker_core.speculation.verify import keep_agreed
from stoker_core.tiers.tier import each_block

VOCAB_SIZE = 50
BLOCK_SIZE = 4
# Two groups, each with eight bytes to a token.
KV_FORMAT = KvFormat("toy", "float32", BLOCK_SIZE, (CacheGroup("first", 1, 1, 1), CacheGroup("second", 1, 1, 1)))
CHUNK_TOKENS = 4 * BLOCK_SIZE
CHUNKED_FORMAT = KvFormat(
    "toy", "float32", BLOCK_SIZE, (KV_FORMAT.layout[0], CacheGroup("second", 1, 1, 1, CHUNK_TOKENS))
)


def _cell(group, previous, token_id):
    return hash((group, previous, token_id))


def _next_token(cells_by_group):
    return hash(tuple(map(tuple, cells_by_group))) % VOCAB_SIZE


def expected_output(prompt, max_tokens, stop_token_ids=(), kv_format=KV_FORMAT):
    """With no paging, batching or cache."""
    cells, output, unread = [[0] for _ in KV_FORMAT.layout], [], prompt
    while len(output) < max_tokens and not (output and output[-1] in stop_token_ids):
        for token_id in unread:
            for group, column in enumerate(cells):
                if len(column) - 1 == kv_format.layout[group].chunk_tokens:
                    del column[1:]
                column.append(_cell(group, column[-1], token_id))
        unread = [_next_token(cells)]
        output += unread
    return output


class ToyModel:
    def __init__(self, block_count, kv_format=KV_FORMAT):
        sizes = kv_format.pool_blocks(block_count)
        self.memory = [[array("q", [-7] * BLOCK_SIZE) for _ in range(size)] for size in sizes]
        self._chunk_tokens = [group.chunk_tokens for group in kv_format.layout]
        self._tables, self._latest = {}, {}

    def run(self, plan):
        for joined in plan.joined:
            self._tables[joined.slot] = [[] for _ in KV_FORMAT.layout]
        result = {}
        for work in plan.work:
            tables = self._tables[work.slot]
            for table, new in zip(tables, work.new_blocks or [[]] * len(tables), strict=True):
                table += new
            cells = [self._extend(group, table, work) for group, table in enumerate(tables)]
            if work.drafted:
                seen = [[column[: len(column) - left] for column in cells] for left in range(work.drafted, -1, -1)]
                result[work.slot] = keep_agreed(work, [Sampled([_next_token(each)]) for each in seen])
            elif work.samples:
                self._latest[work.slot] = _next_token(cells)
                result[work.slot] = Sampled([self._latest[work.slot]])
        return result

    def _extend(self, group, table, work):
        start = work.start
        if chunk_tokens := self._chunk_tokens[group]:
            del table[: (len(table) - 1) * BLOCK_SIZE // chunk_tokens * chunk_tokens // BLOCK_SIZE]
            start %= chunk_tokens
        blocks = [self.memory[group][block] for block in table]
        column = [0, *[cell for block in blocks for cell in block][:start]]
        for position, token_id in enumerate(work.token_ids, start):
            column.append(_cell(group, column[-1], self._latest[work.slot] if token_id == AWAITED else token_id))
            blocks[position // BLOCK_SIZE][position % BLOCK_SIZE] = column[-1]
        return column


class ToyExecutor:
    """Memory is touched at the end of each operation, which is when a block freed too early would be someone else's."""

    def __init__(self, block_count, awake, before_step, kv_format=KV_FORMAT):
        self.model = ToyModel(block_count, kv_format)
        self.in_flight = []
        self.read_s = self.write_s = 0.002
        self.token_s = 0.001
        self.progress = 0
        self.unstuck = asyncio.Event()
        self.unstuck.set()
        self._awake = awake
        self._before_step = before_step

    async def execute(self, plan):
        self.in_flight.append(plan)
        if plan.drafting:
            plan.drafting.fill(plan)
        step_s = 0.01 + self.token_s * sum(len(work.token_ids) for work in plan.work)
        for _ in range(layers := 1 + int(step_s)):
            await asyncio.sleep(step_s / layers)
            await self._awake.wait()
            await self.unstuck.wait()
            self.progress += 1
        while self.in_flight[0] is not plan:
            await asyncio.sleep(0.001)
        self._before_step(plan)
        await asyncio.sleep(0)  # where a worker that was just killed ends
        return self.model.run(self.in_flight.pop(0))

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
        moved = [(self.model.memory[group], ids) for group, ids in enumerate(blocks) if ids]
        return [memory[ids[index]] for index in range(len(blocks[0])) for memory, ids in moved]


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
