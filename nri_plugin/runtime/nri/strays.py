"""Ends the pods whose end the runtime will not tell.

After a restart, containerd sends no stop and no removal for the pods that it had before.
"""

import asyncio

from nri_plugin.runtime.placer import Placer

# Seconds. kubelet tries a live pod's containers again after five minutes at most.
PATIENCE = 360.0


class Strays:
    """A pod that is ended too early loses only its claims: its next container brings it back."""

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.found: set[str] = set()  # the ids of the pods that Synchronize listed
        self.idle: set[str] = set()  # those that have had no container, nor a try at one, since the last look

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PATIENCE)
            while self.idle:
                if (pod_id := self.idle.pop()) in self._placer.engine.idle_pod_ids():
                    await self._placer.stop_pod(pod_id)
            self.idle = self.found & self._placer.engine.idle_pod_ids()
