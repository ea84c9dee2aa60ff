"""The runtime's live containers and their pods, as far as we have seen them."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container, Pod
from nri_plugin.runtime.cri import translate
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.cpusets import Cpusets, Observed
from nri_plugin.support.tasks import backoff

log = logging.getLogger(__name__)

_AT_ONCE = 16


class Inventory:
    """What CRI has told us of each live container and its pod."""

    def __init__(self, client: Client, cpusets: Cpusets) -> None:
        self.pods: dict[str, Pod] = {}
        self.containers: dict[str, Observed] = {}
        self._client = client
        self._cpusets = cpusets
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._failing: dict[str, tuple[int, float]] = {}  # id -> failures in a row, when to try again

    async def look(self, containers: Iterable[Container]) -> list[Observed]:
        """Read these containers, and their pods if new. Those that cannot be read now are left out."""
        now = time.monotonic()
        due = [each for each in containers if self._failing.get(each.id, (0, now))[1] <= now]
        return [seen for seen in await asyncio.gather(*map(self._look, due)) if seen]

    async def _look(self, container: Container) -> Observed | None:
        try:
            async with self._slots:
                if container.pod_id not in self.pods:
                    pod = translate.read_pod(await self._client.pod(container.pod_id))
                    self.pods[container.pod_id] = replace(pod, id=container.pod_id)
                seen = await self._cpusets.look(container, whole=container.id not in self.containers)
        except Exception as error:
            failures = self._failing.get(container.id, (0, 0.0))[0] + 1
            self._failing[container.id] = failures, time.monotonic() + backoff(failures)
            # One failure is usual when a container is just being removed.
            if failures == 2:
                ours = not isinstance(error, CriError | ValueError)
                text = "cannot read container %s (%.12s), so it stays as it is for now: %s"
                log.warning(text, container.name, container.id, error, exc_info=ours)
            return None
        self._failing.pop(container.id, None)
        return seen

    def keep_only(self, live: Iterable[str]) -> list[str]:
        """Forget every other container, and return the ids of those that we knew."""
        live = set(live)
        self._failing = {id_: state for id_, state in self._failing.items() if id_ in live}
        ended = [id_ for id_ in self.containers if id_ not in live]
        for id_ in ended:
            del self.containers[id_]
        return ended

    def record(self, update: Update) -> Observed:
        """Count an update of ours as applied, so as not to take it for someone else's."""
        seen = self.containers[update.container_id]
        seen = self.containers[update.container_id] = replace(
            seen, container=update.applied_to(seen.container)
        )
        return seen

    def settle_qos(self, pod_ids: Iterable[str]) -> set[str]:
        """Infer the QoS class of pods that show no cgroup. Return the ids of those whose class changed."""
        members: dict[str, list[Observed]] = {id_: [] for id_ in pod_ids if not self.pods[id_].cgroup_parent}
        for seen in self.containers.values():
            members.get(seen.container.pod_id, []).append(seen)
        changed = set()
        for id_, observed in members.items():
            qos = translate.pod_qos(seen.qos for seen in observed)
            if qos is not self.pods[id_].qos:
                self.pods[id_] = replace(self.pods[id_], qos=qos)
                changed.add(id_)
        return changed

    def idle_pod_ids(self) -> set[str]:
        return self.pods.keys() - {seen.container.pod_id for seen in self.containers.values()}
