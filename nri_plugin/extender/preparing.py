"""Builds the models of nodes that have changed between requests, so that a filter seldom has to."""

import asyncio
import time
from functools import partial

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.workers import Workers
from nri_plugin.whatif.node_model import NodeModel

_SLICE_SECONDS = 0.02
_BATCH = 32


async def prepare_models(fleet: Fleet, workers: Workers, caught_up: asyncio.Event) -> None:
    """Work until cancelled. `caught_up` is set once every node has had a model."""
    await fleet.ready.wait()
    while True:
        for _ in range(0, len(fleet.unprepared), _BATCH):
            batch = [fleet.node(name).model for name in fleet.take_unprepared(_BATCH)]
            models = [each for each in batch if each and not each.summary]
            while models:
                await workers.in_background(partial(_prepare, models))
        caught_up.set()
        await asyncio.sleep(_SLICE_SECONDS)


def _prepare(models: list[NodeModel]) -> None:
    deadline = time.monotonic() + _SLICE_SECONDS
    while models and time.monotonic() < deadline:
        models.pop().prepare()
