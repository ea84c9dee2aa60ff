"""Builds the models of nodes that have changed between requests, so that a filter seldom has to."""

import asyncio
import time
from functools import partial

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.workers import Workers
from nri_plugin.whatif.node_model import NodeModel

_SLICE_SECONDS = 0.02


async def prepare_models(fleet: Fleet, workers: Workers, caught_up: asyncio.Event) -> None:
    """Work until cancelled. `caught_up` is set once every node has had a model."""
    await fleet.ready.wait()
    while True:
        names = list(fleet.unprepared)
        fleet.unprepared.clear()
        while names:
            batch = (fleet.node(names.pop()).model for _ in range(min(len(names), 32)))
            models = [each for each in batch if each and not each.summary]
            while models:
                await workers.in_background(partial(_prepare, models))
        caught_up.set()
        await asyncio.sleep(_SLICE_SECONDS)


def _prepare(models: list[NodeModel]) -> None:
    deadline = time.monotonic() + _SLICE_SECONDS
    while models and time.monotonic() < deadline:
        models.pop().prepare()
