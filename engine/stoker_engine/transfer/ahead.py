"""Overlaps the making of each item with the use of the one before it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from stoker_engine.executor import outlast

Item = TypeVar("Item")


async def one_ahead(items: AsyncGenerator[Item, None]) -> AsyncGenerator[Item, None]:
    """Never more than one ahead, so items may take turns in two buffers. None is being made once this is closed."""

    async def make() -> Item | None:
        return await anext(items, None)

    async with aclosing(items):
        item = await make()
        while item is not None:
            making = asyncio.create_task(make())
            try:
                await asyncio.sleep(0)  # or it would start only after the user had checksummed this one
                yield item
                item = await making
            finally:
                making.cancel()
                await outlast(making)
