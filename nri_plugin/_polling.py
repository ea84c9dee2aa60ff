"""A clock for everything that polls."""

import asyncio


async def next_tick(period: float) -> None:
    """Sleep until the next multiple of `period`, so that one wake-up serves all who poll."""
    await asyncio.sleep(period - asyncio.get_running_loop().time() % period)
