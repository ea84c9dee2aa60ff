"""Turns CRI's lists of containers into the placer's events, and sends the updates that follow."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container, QoS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.cpusets import Cpusets, Observed
from nri_plugin.runtime.cri.inventory import Inventory
from nri_plugin.runtime.cri.sender import UpdateSender
from nri_plugin.service.placer import Reply
from nri_plugin.service.service import Service

CHECKS_PER_SWEEP = 20
_UNSIZED = "the runtime does not report its resources, so it counts as asking for none and cannot be pinned"


class Reconciler:
    """Follows one connection to the runtime. Call its methods one at a time: any may raise CriError."""

    def __init__(self, service: Service, client: Client, cpusets: Cpusets) -> None:
        self._placer, self._updates, self._background = service.placer, service.updates, service.background
        self._client = client
        self._inventory = Inventory(client, cpusets)
        self._sender = UpdateSender(service.updates, cpusets.apply)
        self._unread: set[str] = set()  # there before we connected, and not yet adopted
        self._to_check: deque[str] = deque()
        # An engine that is meant for NRI would refuse containers, and these have started.
        self._standing_in = service.view.abilities.intercept

    async def adopt(self, listing: Iterable[cri.Container]) -> None:
        """Take over whatever is running now."""
        live = _oldest_first(each for each in listing if each.state != cri.CONTAINER_EXITED)
        for seen in await self._inventory.look(live):
            self._remember(seen)
        self._unread = {each.id for each in live} - self._inventory.containers.keys()
        self._updates.set_unread(self._unread)
        self._inventory.settle_qos(self._inventory.pods)
        await self._synchronize()

    async def catch_up(self, listing: Iterable[cri.Container]) -> None:
        """Act on the containers that have ended, started or appeared, and send the pending updates."""
        known = self._inventory.containers
        live = {each.id: each for each in listing if each.state != cri.CONTAINER_EXITED}
        ended = self._inventory.keep_only(live)
        for id_ in ended:  # before any wait, in which an update could report on one of them
            self._sender.drop(id_)
        for id_ in ended:
            # The freed CPUs are handed out later, in case a new container takes them at once.
            await self._placer.stop(id_)

        for id_, seen in known.items():
            if not seen.running and live[id_].state == cri.CONTAINER_RUNNING:
                known[id_] = replace(seen, running=True)
                self._updates.started(id_)
                self._sender.send(id_, urgent=True)

        new = _oldest_first(each for id_, each in live.items() if id_ not in known)
        if observed := await self._inventory.look(new):
            await self._place(observed)
        self._unread = {id_ for id_ in self._unread if id_ in live and id_ not in known}
        self._updates.set_unread(self._unread)
        self._send(self._updates.take())

    async def sweep(self) -> None:
        """Look for what no listing of containers shows: ended pods, resizes and others' changes."""
        if idle := self._inventory.idle_pod_ids():
            for pod_id in idle - await self._client.ready_pod_ids():
                del self._inventory.pods[pod_id]
                await self._placer.stop_pod(pod_id)

        known = self._inventory.containers
        self._to_check = self._to_check or deque(known)
        turn = [self._to_check.popleft() for _ in range(min(CHECKS_PER_SWEEP, len(self._to_check)))]
        settled = (known[id_].container for id_ in turn if id_ in known and id_ not in self._updates)
        for seen in await self._inventory.look(settled):
            container = seen.container
            if seen.running and container != known[container.id].container:
                self._remember(seen)
                if self._standing_in:
                    self._placer.found(self._inventory.pods[container.pod_id], container)
                else:
                    self._answer(await self._placer.resize(container))
                self._note_if_unsized(seen)
                self._placer.resized(self._inventory.pods[container.pod_id])

    def close(self) -> None:
        self._sender.close()

    def _remember(self, seen: Observed) -> None:
        self._inventory.containers[seen.container.id] = seen

    async def _place(self, observed: list[Observed]) -> None:
        inventory = self._inventory
        pod_ids = {seen.container.pod_id for seen in observed}
        already_placed = pod_ids - inventory.idle_pod_ids()
        for seen in observed:
            self._remember(seen)
        reclassed = inventory.settle_qos(pod_ids) & already_placed
        if reclassed or any(seen.container.id in self._unread for seen in observed):
            await self._synchronize()
            return
        for pod_id in pod_ids - already_placed:
            self._placer.run_pod(inventory.pods[pod_id])
        for seen in observed:
            pod = inventory.pods[seen.container.pod_id]
            if self._standing_in:
                self._placer.found(pod, seen.container)
            else:
                self._answer(await self._placer.create(pod, seen.container))
            self._note_if_unsized(seen)

    async def _synchronize(self) -> None:
        containers = [seen.container for seen in self._inventory.containers.values()]
        self._send(await self._placer.synchronize(list(self._inventory.pods.values()), containers))
        for seen in self._inventory.containers.values():
            self._note_if_unsized(seen)

    def _answer(self, reply: Reply) -> None:
        if reply.own:
            self._send([reply.own], urgent=True)
        self._send(reply.others)

    def _send(self, updates: Iterable[Update], *, urgent: bool = False) -> None:
        for update in updates:
            if not update.sets_resources or update.container_id not in self._inventory.containers:
                continue
            seen = self._inventory.record(update)
            whole = replace(update, cpus=seen.container.cpus, mems=seen.container.mems)
            if seen.running:
                self._updates.started(update.container_id)
                self._updates.want(whole)
            else:
                self._updates.want_after_start(whole)
            self._sender.send(update.container_id, urgent=urgent)

    def _note_if_unsized(self, seen: Observed) -> None:
        guaranteed = self._inventory.pods[seen.container.pod_id].qos is QoS.GUARANTEED
        reason = Reason(Code.FELL_BACK if guaranteed else Code.DETAIL, _UNSIZED)
        self._background.note(seen.container.id, "size", None if seen.sized else reason)


def _oldest_first(listed: Iterable[cri.Container]) -> list[Container]:
    ordered = sorted(listed, key=lambda each: (each.created_at, each.id))
    return [Container(each.id, each.pod_sandbox_id, each.metadata.name) for each in ordered]
