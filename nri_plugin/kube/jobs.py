"""The daemon's background jobs that use the Kubernetes API."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from nri_plugin.formats.kinds import TOPOLOGIES
from nri_plugin.kube.access import ApiFailure, api_is_configured, keep_trying
from nri_plugin.kube.loader import open_api
from nri_plugin.kube.namespaces import Namespaces
from nri_plugin.kube.pods import PodWatch
from nri_plugin.kube.publish import resource_topology
from nri_plugin.kube.publish.event_queue import EventQueue
from nri_plugin.kube.publish.events import EventFilter
from nri_plugin.kube.publish.runtime_status import RuntimeStatus
from nri_plugin.kube.publish.withdrawal import withdraw
from nri_plugin.model.config import Config
from nri_plugin.model.outputs import Decision, Notice, Topic
from nri_plugin.model.pod import Pod
from nri_plugin.service.ports import Listener
from nri_plugin.support.tasks import next_tick

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView
    from nri_plugin.kube.client import Api

CONFIG_POLL_SECONDS = 0.5
NAMESPACES_SECONDS = 2.0

_Job = Callable[["Api"], Coroutine[Any, Any, None]]

log = logging.getLogger(__name__)


def needs_namespaces(config: Config) -> bool:
    return bool(config.namespace_label_keys)


class ApiJobs(Listener):
    """The node's link to the API server: it posts Events, and runs the jobs that watch and publish."""

    def __init__(self, node_name: str | None) -> None:
        self.node_name = (node_name or socket.gethostname()).strip().lower()  # as kubelet does
        self._has_api = api_is_configured()
        self._view: NodeView | None = None
        self._filter = EventFilter(self.node_name)
        self._events = EventQueue(self.node_name)
        self._namespaces = Namespaces()
        self._expects_namespaces = False  # for a config that may not be in force yet
        self.pods = PodWatch(self.node_name)  # it watches only if `pods.run` is among the jobs
        self._runtime = RuntimeStatus()
        self._placing = True

    @property
    def dropped_events(self) -> int:
        return self._events.dropped

    def namespace_labels(self, namespace: str) -> Mapping[str, str] | None:
        """Return the namespace's labels, or None while it is not known."""
        return self._namespaces.labels.get(namespace)

    async def wait_for_namespaces(self, config: Config) -> None:
        """Give the first list a moment, if the config needs it, so that pods start with their profiles."""
        self._expects_namespaces = needs_namespaces(config)
        if self._has_api and self._expects_namespaces:
            with suppress(TimeoutError):
                async with asyncio.timeout(NAMESPACES_SECONDS):
                    while not self._namespaces.labels:
                        await asyncio.sleep(NAMESPACES_SECONDS / 50)

    def decided(self, decision: Decision) -> None:
        dry_run = self._view is not None and self._view.config.dry_run
        if self._has_api and (event := self._filter.of_container(decision, dry_run)):
            self._events.put(event)

    def noticed(self, notice: Notice) -> None:
        self._runtime.noticed(notice)
        if notice.topic is Topic.PLACEMENT:
            self._placing = notice.ok
        if self._has_api and (event := self._filter.of_node(notice)):
            self._events.put(event)

    def pod_ended(self, pod: Pod) -> None:
        self._filter.forget(pod)

    async def run(self, view: NodeView, on_namespaces: Callable[[], None], jobs: Iterable[_Job] = ()) -> None:
        """Run our jobs and the given ones until cancelled. They start once there is a client."""
        self._view = view
        if not self._has_api:
            log.info("no Events will be posted: this is not a pod, and KUBECONFIG is not set")
            await _until(lambda: needs_namespaces(view.config))
            log.warning("namespaceLabels matches no pod without the Kubernetes API: set KUBECONFIG")
            await asyncio.Future()

        # At boot, the kubeconfig may be written after we start.
        api: Api = await keep_trying("set up the Kubernetes client")(self._open)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._events.run(api))
                tasks.create_task(self._watch_namespaces(api, view, on_namespaces))
                tasks.create_task(self._publish_topology(api, view))
                for job in jobs:
                    tasks.create_task(job(api))
        finally:
            await api.aclose()

    async def _open(self) -> Api:
        try:
            return await asyncio.to_thread(open_api)
        except ApiFailure as failure:
            self.pods.report(failure)
            raise

    async def _watch_namespaces(self, api: Api, view: NodeView, on_change: Callable[[], None]) -> None:
        def wanted() -> bool:
            return self._expects_namespaces or needs_namespaces(view.config)

        while True:
            await _while(wanted, lambda: self._namespaces.run(api, on_change))

    async def _publish_topology(self, api: Api, view: NodeView) -> None:
        def wanted() -> bool:
            # Figures for placements that are not made would mislead the scheduler.
            return view.config.node_resource_topology and self._placing and not view.config.dry_run

        publish = partial(
            resource_topology.publish, api, self.node_name, view, self._runtime, self.pods.past_pending
        )
        while True:
            await _while(wanted, publish)
            await withdraw(api, TOPOLOGIES, self.node_name)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await next_tick(CONFIG_POLL_SECONDS)


async def _while(wanted: Callable[[], bool], job: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start `job` once it is wanted, and return when it no longer is."""
    await _until(wanted)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(job())
        await _until(lambda: not wanted())
        running.cancel()
