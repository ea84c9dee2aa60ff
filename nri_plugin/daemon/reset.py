"""The way back: leaves a node as kubelet alone would have it, and restarts nothing."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nri_plugin.daemon.reload import Sources
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Abilities, Probes
from nri_plugin.host.cgroup.reader import CgroupKernel
from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import Undoing
from nri_plugin.host.errors import HostError
from nri_plugin.host.footprint import Footprint, RuntimeAddress
from nri_plugin.host.linux import reset_host
from nri_plugin.host.lock import node_lock
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.model.reasons import Code
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.cri.serve import serve_cri
from nri_plugin.runtime.version import Version
from nri_plugin.service.ports import DeviceLookup, Host, Kernel, Listener
from nri_plugin.service.service import Service
from nri_plugin.support.tasks import next_tick
from nri_plugin.support.text import counted

# All in seconds.
CONNECT_TIMEOUT = 10.0
# For updates that fail, and for those that are only slow. Each container adds one more.
FAILING_TIMEOUT, SLOW_TIMEOUT = 5.0, 45.0
_POLL = 0.25

_Serve = Callable[[Service], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Sockets:
    """Where to look for the runtime. What is not given is as the last daemon had it, or as usual."""

    usual_nri: Path
    nri: Path | None = None
    cri: str | None = None
    update: Path | None = None


async def reset(host_root: Path, sockets: Sockets, wait: float = 0) -> Undoing:
    """Undo the host's settings and release every container. A daemon gets `wait` seconds to exit."""
    footprint, result, deadline = Footprint(host_root), Undoing(), time.monotonic() + wait

    def give_up_in_time(rival: str) -> None:
        if time.monotonic() >= deadline:
            raise HostError(f"the daemon is still running and would set it all again: stop it first; {rival}")

    try:
        if not footprint.exists():
            return result
        async with node_lock(host_root, give_up_in_time):
            last = footprint.runtime()
            footprint.mark(last)  # the notes are about to go, and this may have to be run again
            sources = Sources(None, host_root)
            kubelet = sources.kubelet()  # while kubepods still lists the CPUs of former partitions
            # The host comes first: a partition's CPUs cannot be given to other containers.
            result = await reset_host(host_root)
            ways = _ways_to_runtime(host_root, sockets, last)
            if released := await _release_containers(sources, kubelet, ways):
                result.done.append(f"{counted(released, 'container')} got back what kubelet had given")
            footprint.unmark()
    except HOST_FAULTS as error:
        result.failures.append(str(error))
    return result


async def keep_footprint(service: Service, footprint: Footprint, runtime: RuntimeAddress) -> None:
    """Mark the node while the daemon acts on it, and unmark it once a dry run has released everything."""
    view, marked = service.view, None
    while True:
        with suppress(OSError):  # the controllers report a folder that cannot be written
            if marked is not True and view.permissions.cpusets and view.container_ids():
                footprint.mark(runtime)
                marked = True
            elif marked is not False and view.permissions.release and service.settled:
                footprint.unmark()
                marked = False
        await next_tick(2 * _POLL)


async def _release_containers(
    sources: Sources, kubelet: KubeletSettings, ways: list[tuple[_Serve, bool]]
) -> int:
    """Return how many were updated. Raises HostError."""
    causes, cgroups = [], sys.platform != "win32"
    kernel = CgroupKernel(sources.host_root) if cgroups else Kernel()  # CRI-O may have forgotten our updates
    for serve, through_nri in ways:
        engine = Engine(
            sources.machine(),
            Config(dry_run=True),
            kubelet,
            abilities=Abilities(intercept=through_nri, cgroups=cgroups),
            probes=Probes(has_acted=lambda: True),
        )
        try:
            return await _dry_run(engine, kernel, serve)
        except ConnectionError as error:
            causes.append(str(error))
    raise HostError(
        f"running containers keep their CPUs, memory nodes and quotas: {'; '.join(causes)}. "
        "Run `reset` again with the runtime's --update-socket, --socket or --cri"
    )


def _ways_to_runtime(host_root: Path, sockets: Sockets, last: RuntimeAddress) -> list[tuple[_Serve, bool]]:
    """Return each way, and whether it is NRI. That comes last, as registering can hold up the node."""
    if sys.platform == "win32":
        from nri_plugin.host.job_objects import JobObjects

        endpoint = sockets.cri or last.cri or "npipe:////./pipe/containerd-containerd"
        return [(partial(serve_cri, endpoints=[Endpoint.parse(endpoint)], jobs=JobObjects()), False)]
    if sockets.cri:
        return [(partial(serve_cri, endpoints=[Endpoint.parse(sockets.cri)]), False)]

    from nri_plugin.runtime.nri.plugin import serve_nri
    from nri_plugin.runtime.nri.registration import StoppingPods

    update = UpdateSocket(host_root, sockets.update)
    endpoints = [Endpoint.parse(last.cri)] if last.cri else []
    endpoints += map(Endpoint.unix, update.found(Version()))
    nri = sockets.nri or (Path(last.socket) if os.access(last.socket, os.F_OK) else sockets.usual_nri)
    return [
        *((partial(serve_cri, endpoints=[endpoint]), False) for endpoint in endpoints),
        (lambda service: serve_nri(service, nri, lambda text: None, update, StoppingPods(service)), True),
    ]


class _Progress(Listener):
    """Keeps the runtime's last state, and counts the containers that are updated."""

    def __init__(self) -> None:
        self.runtime: Notice | None = None
        self.updates = 0

    def noticed(self, notice: Notice) -> None:
        if notice.topic is Topic.RUNTIME:
            self.runtime = notice

    def updated(self, containers: int) -> None:
        self.updates += containers


async def _dry_run(engine: Engine, kernel: Kernel, serve: _Serve) -> int:
    """Serve until every update has landed, and return their number. Raises ConnectionError or HostError."""
    progress, started = _Progress(), time.monotonic()
    service = Service(engine, Host(), DeviceLookup(), [progress], kernel)
    serving = asyncio.create_task(serve(service))
    try:
        settled_polls = 0
        while settled_polls < 2:  # the second gives the runtime time to read our last reply
            await asyncio.sleep(_POLL)
            settled_polls = settled_polls + 1 if service.settled else 0
            if not progress.runtime:
                if time.monotonic() > started + CONNECT_TIMEOUT:
                    raise ConnectionError(f"the runtime did not answer within {CONNECT_TIMEOUT:g} s")
            elif not progress.runtime.ok:
                raise ConnectionError(progress.runtime.text.rstrip(".?"))
            elif not settled_polls:
                _give_up_in_time(engine, time.monotonic() - started)
        return progress.updates
    finally:
        serving.cancel()
        await asyncio.gather(serving, service.close(), return_exceptions=True)


def _give_up_in_time(engine: Engine, waited: float) -> None:
    """Raises HostError."""
    failures = [
        f"{decision.pod}/{decision.container}: {reason.text}"
        for decision in engine.view.decisions()
        for reason in decision.reasons
        if reason.code is Code.NOT_IN_FORCE
    ]
    if waited > (FAILING_TIMEOUT if failures else SLOW_TIMEOUT) + len(engine.view.container_ids()):
        why = "; ".join(failures) or "the runtime is slow to update them"
        raise HostError(f"some containers are not released yet: {why}")
