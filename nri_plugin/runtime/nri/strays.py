"""Ends the pods whose end the runtime will not tell.

After a restart, containerd sends no stop and no removal for the pods that it had before.
"""

import asyncio

from nri_plugin.runtime.placer import Placer

# Seconds. kubelet tries a live pod's containers again after five minutes at most.
PATIENCE = 360.0


class Strays:
    """The pods and containers that may be gone without a word.

    A pod that is ended too early loses only its claims: its next container brings it back.
    """

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.found: set[str] = set()  # the ids of the pods that Synchronize listed
        self.idle: set[str] = set()  # those that have had no container, nor a try at one, since the last look
        self.left_out: set[str] = set()  # ids of containers that were being created, and were not listed

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PATIENCE)
            while self.left_out:
                if self._placer.deliveries.is_starting(container_id := self.left_out.pop()):
                    await self._placer.remove(container_id)
            while self.idle:
                if (pod_id := self.idle.pop()) in self._placer.engine.idle_pod_ids():
                    await self._placer.stop_pod(pod_id)
            self.idle = self.found & self._placer.engine.idle_pod_ids()
