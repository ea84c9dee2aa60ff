"""Reads the list in Synchronize, corrects it where runtimes err, and expires what they never end."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nri_plugin.formats.record import read_record
from nri_plugin.model.pod import NO_QUOTA, Container, Pod, QoS
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.translate import read_container, read_pod
from nri_plugin.runtime.version import CRI_O, Version
from nri_plugin.service.ports import KernelError, KernelView
from nri_plugin.service.service import Service

# Seconds. kubelet tries a live pod's containers again after five minutes at most.
PATIENCE = 360.0


@dataclass
class Listing:
    """The pods and the live containers, oldest first."""

    pods: dict[str, Pod]
    containers: list[Container]
    unstarted: set[str]  # ids of those that are created and not yet running
    left_out: set[str]  # ids of those among them that the runtime did not list


def read_listing(parts: Sequence[api.SynchronizeRequest], on_bug: Callable[[], None]) -> Listing:
    """Join the parts of a Synchronize. A pod or container that cannot be read is left out."""
    listing = Listing({}, [], set(), set())
    sandboxes = {sandbox.id: sandbox for part in parts for sandbox in part.pods}
    for id_, sandbox in sandboxes.items():
        try:
            listing.pods[id_] = read_pod(sandbox)
        except ValueError:
            on_bug()
    for each in sorted([each for part in parts for each in part.containers], key=lambda c: c.created_at):
        state, sandbox_id = each.state, each.pod_sandbox_id
        if state != api.CONTAINER_STOPPED and sandbox_id in listing.pods:
            try:
                listing.containers.append(read_container(each, sandboxes[sandbox_id]))
            except ValueError:
                on_bug()
            if state == api.CONTAINER_CREATED:
                listing.unstarted.add(each.id)
    return listing


def fill_gaps(listing: Listing, runtime: Version, service: Service) -> None:
    if runtime.is_a(CRI_O):
        listing.containers = [_as_it_runs(listing.pods[c.pod_id], c, service) for c in listing.containers]
    if not runtime.lists_creations and (starting := service.updates.starting()):
        listed = {container.id for container in listing.containers}
        for pod, container in filter(None, map(service.view.container, starting)):
            if container.id not in listed and pod.id in listing.pods:
                listing.containers.append(container)
                listing.left_out.add(container.id)
        listing.unstarted |= listing.left_out


def _as_it_runs(pod: Pod, listed: Container, service: Service) -> Container:
    """Return a container as the kernel has it: after a restart, CRI-O lists it as it was created."""
    view = KernelView()
    with suppress(KernelError):  # the audit will say so
        view = service.kernel.look(listed.cgroup_path)
    may_be_pinned = listed.cpus and pod.qos is QoS.GUARANTEED
    cpus = view.own_cpus or (view.cpus if may_be_pinned and view.cpus else listed.cpus)
    runs = replace(listed, cpus=cpus, mems=view.own_mems or listed.mems)
    if pod.qos is not QoS.GUARANTEED:
        return runs
    old = listed.resources
    size = replace(old, quota=view.quota or old.quota, memory=view.memory or old.memory)
    if view.quota > 0:
        size = replace(size, millicpu=view.quota * 1000 // (view.period or size.period))
    elif size.quota == NO_QUOTA and cpus != listed.cpus:
        size = replace(size, millicpu=_size_of_pinned(pod, listed, runs, service))
    return replace(runs, resources=size)


def _size_of_pinned(pod: Pod, listed: Container, runs: Container, service: Service) -> int:
    """Return a pinned container's size in millicpu. With no quota, only its cpuset shows that."""
    view = service.view
    if (known := view.container(runs.id)) and known[1].cpus == runs.cpus:
        return known[1].resources.millicpu
    manifest = view.manifest(pod.uid)
    if manifest and (spec := manifest.spec.container(runs.name)) and spec.requested_millicpu:
        return spec.requested_millicpu
    record = read_record(listed.record)
    if not runs.cpus <= view.pools.allocatable | view.pools.isolated:
        return listed.resources.millicpu  # no grant of ours, so it tells nothing
    if record.mixed or view.would_be_mixed(pod, listed):
        return listed.resources.millicpu  # nor does a cpuset that has shared CPUs too
    threads = record.exclusive // len(listed.cpus) if listed.cpus else 1
    return 1000 * len(runs.cpus) * max(1, threads)


class Strays:
    """Expires the pods and containers whose end the runtime may never report.

    A pod that is ended too early loses only its reservations: its next container brings it back.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self.found: set[str] = set()  # the ids of the pods that Synchronize listed
        self.idle: set[str] = set()  # those that have had no container, nor a try at one, since the last look
        self.left_out: set[str] = set()  # ids of containers that were being created, and were not listed

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PATIENCE)
            while self.left_out:
                if self._service.updates.is_starting(container_id := self.left_out.pop()):
                    await self._service.placer.stop(container_id)
            while self.idle:
                if (pod_id := self.idle.pop()) in self._service.view.idle_pod_ids():
                    await self._service.placer.stop_pod(pod_id)
            self.idle = self.found & self._service.view.idle_pod_ids()
