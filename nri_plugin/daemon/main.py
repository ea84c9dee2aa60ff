"""Wires the engine to a runtime, the host and the reporters."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nri_plugin import __version__
from nri_plugin.daemon.leaving import reset_if_leaving
from nri_plugin.daemon.reload import Reloader, Sources
from nri_plugin.daemon.reset import Sockets, keep_footprint
from nri_plugin.daemon.switch import LocalitySwitch
from nri_plugin.devices.inventory import InventoryWatch
from nri_plugin.devices.locator import DeviceLocator
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Abilities, Probes
from nri_plugin.host.cgroup.memory import memory_by_node
from nri_plugin.host.cgroup.tree import CgroupTree
from nri_plugin.host.footprint import Footprint, RuntimeAddress
from nri_plugin.host.last_places import LastPlaces
from nri_plugin.host.lock import node_lock
from nri_plugin.host.namespace_labels import NamespaceLabels
from nri_plugin.kube.jobs import ApiJobs, needs_namespaces
from nri_plugin.kube.pods import PodWatch
from nri_plugin.kube.publish.node_placement import Publisher
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.report.admin_server import serve_admin
from nri_plugin.report.log import DecisionLog
from nri_plugin.report.metrics import Metrics
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.cri.serve import serve_cri
from nri_plugin.service.audit import Audit
from nri_plugin.service.memory import MemoryWatch
from nri_plugin.service.ports import Host, Kernel, Listener
from nri_plugin.service.quota import QuotaLifter
from nri_plugin.service.service import Service
from nri_plugin.support.tasks import Clock
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.sysfs import available_memory, free_hugepages

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5.0

Job = Callable[[], Awaitable[None]]


@dataclass
class Options:
    """What `run` was given on its command line."""

    config: Path | None
    socket: Path
    cri: str | None
    host_root: Path
    admin_socket: Path
    listen: str | None
    machine: Machine | None = None  # instead of the host's
    update_socket: Path | None = None  # instead of the runtime's usual CRI socket
    clock: Clock = field(default_factory=Clock)  # locality's


def run(options: Options) -> None:
    """Serve until SIGTERM or SIGINT. Pins stay in force, unless the plugin leaves this node for good."""

    async def until_signalled() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(serve(options))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
        with suppress(asyncio.CancelledError):
            await task
        sockets = Sockets(options.socket, options.socket, options.cri, options.update_socket)
        await reset_if_leaving(options.host_root, sockets)

    # Placement makes few cycles, and with the default threshold collections land in the middle of replies.
    gc.freeze()
    gc.set_threshold(20_000)
    asyncio.run(until_signalled())
    log.info("stopped")


async def serve(options: Options) -> None:
    """Serve until cancelled or, if the runtime started us, until it is gone."""
    root = options.host_root
    sources = Sources(options.config, root, options.machine)
    machine = sources.machine()
    has_cgroups = sys.platform != "win32"

    cluster = ApiJobs(os.environ.get("NODE_NAME"))
    pods = cluster.pods

    def pod_changed(uid: str) -> None:
        service.background.call(lambda engine: engine.pod_changed(uid))

    def namespaces_in_use() -> list[str]:
        return [pod.namespace for pod in engine.view.pods()] if needs_namespaces(engine.view.config) else []

    async def listed() -> None:
        await pods.wait()
        await cluster.wait_for_namespaces(engine.view.config)

    namespaces = NamespaceLabels(
        root, cluster.namespace_labels, namespaces_in_use, lambda: watch.judge_again()
    )
    devices = DeviceLocator(root, pods.manifest, pod_changed)
    places = LastPlaces(root, lambda: engine.view.permissions.host)
    footprint = Footprint(root)
    engine: Engine = Engine(
        machine,
        sources.config(),
        sources.kubelet(),
        abilities=Abilities(intercept=not options.cri, cgroups=has_cgroups),
        probes=Probes(
            partial(free_hugepages, root),
            namespaces.get,
            devices.report,
            manifest=pods.manifest,
            manifests=pods.manifests,
            last_places=places.take,
            has_acted=footprint.is_known_to_exist,
            available_memory=partial(available_memory, root),
        ),
    )
    publisher = Publisher(cluster.node_name, engine.view)
    memory = MemoryWatch(
        engine.view, partial(memory_by_node, CgroupTree(root)), partial(available_memory, root)
    )
    listeners: list[Listener] = [memory, places, devices, DecisionLog(), cluster, publisher]
    locality = LocalitySwitch()
    jobs: list[Job] = [partial(serve_admin, options.admin_socket, engine.view, memory.local_shares, locality)]
    if options.listen:
        metrics = Metrics(engine.view, lambda: cluster.dropped_events, memory.local_shares, locality)
        listeners.append(metrics)
        jobs.append(partial(metrics.serve, options.listen))

    host, kernel, turn = Host(), Kernel(), AsyncExitStack()
    if has_cgroups:
        from nri_plugin.host.cgroup.reader import CgroupKernel
        from nri_plugin.host.linux import CgroupHost

        host = CgroupHost(
            root, lambda notice: service.listener.noticed(notice), lambda job: service.background.call(job)
        )
        kernel = CgroupKernel(root)
    service = Service(engine, host, devices, listeners, kernel)
    inventory = InventoryWatch(
        root,
        devices.slices,
        devices.claims,
        pods.manifests,
        engine.view.pods,
        lambda found: service.background.call(lambda engine: engine.set_devices(found)),
    )
    watch = Reloader(sources, service, cluster.wait_for_namespaces)
    pods.subscribe(pod_changed, service.listener.noticed)
    jobs += [
        partial(host.run, service.placer.fence_changed),
        partial(
            cluster.run,
            engine.view,
            namespaces.refresh,
            [pods.run, publisher.run, partial(devices.run, node_name=cluster.node_name)],
        ),
        watch.run,
        namespaces.run,
        inventory.run,
        partial(memory.run, service.background.note),
        partial(locality.run, service, root, devices, options.clock),
        partial(keep_footprint, service, footprint, RuntimeAddress(str(options.socket), options.cri or "")),
    ]
    if has_cgroups:
        jobs += [Audit(service).run, QuotaLifter(service).run]

    def report_rival(rival: str) -> None:
        text = f"not registering: {rival}, and two would make the runtime fail every creation"
        service.listener.noticed(Notice(Topic.RUNTIME, False, f"{text}; waiting for it to exit"))

    await turn.enter_async_context(node_lock(root, report_rival))

    log.info(
        "nri-topology %s on CPUs %s; reserved: %s",
        __version__,
        machine.online,
        engine.view.pools.reserved or "none",
    )
    watch.announce()
    tasks = [asyncio.create_task(_keep_running(job, service)) for job in jobs]
    try:
        await _serve_runtime(options, service, watch, pods, listed)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(service.close(), *tasks, return_exceptions=True)
        await turn.aclose()


async def _serve_runtime(
    options: Options, service: Service, watch: Reloader, pods: PodWatch, listed: Job
) -> None:
    """`listed` returns once the API server has said what there is, or has failed to."""
    if not options.cri:
        from nri_plugin.runtime.nri.plugin import serve_nri
        from nri_plugin.runtime.nri.registration import StoppingPods

        sockets = UpdateSocket(options.host_root, options.update_socket)
        stopping = StoppingPods(service, pods.deleting, listed)
        await serve_nri(service, options.socket, watch.config_from_runtime, sockets, stopping)
        return

    await listed()
    jobs = None
    if sys.platform == "win32":
        from nri_plugin.host.job_objects import JobObjects

        jobs = JobObjects()
    await serve_cri(service, [Endpoint.parse(options.cri)], jobs)


async def _keep_running(job: Job, service: Service) -> None:
    """Run a job, and again after a bug, which must not take placement down with it."""
    while True:
        try:
            return await job()
        except Exception:
            log.exception("a bug in background work, which starts again in %g s", _RESTART_SECONDS)
            service.listener.failed("background")
            await asyncio.sleep(_RESTART_SECONDS)
