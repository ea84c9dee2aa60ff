"""Compares containers with the kernel after a start or an update, and now and then."""

import asyncio
import logging
import time
from contextlib import suppress

from nri_plugin.model.outputs import Class, Topic
from nri_plugin.model.pod import NO_QUOTA, Container, Pod
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.service.ports import KernelError, KernelView
from nri_plugin.service.service import Service

log = logging.getLogger(__name__)

# All in seconds.
PASS_INTERVAL, _LONGEST_INTERVAL = 5.0, 60.0
_DUTY = 0.002  # a pass over many containers takes long, so it comes less often
_GATHER = 0.05  # so that one wake serves several containers, and none competes with a reply
_SLICE = 0.005  # of CPU time, between chances to answer the runtime
# Between the looks at one that differs. The first may have met someone's update half done. The next two
# are each followed by a mend, and the last by a Warning.
LOOK_AGAIN = (1.0, 2.0, 2.0)


class Audit:
    """Compares the containers that have a cpuset with the kernel. Mends what differs, or else warns."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._due: dict[str, float] = {}  # by container id: when to look
        self._misses: dict[str, int] = {}  # looks in a row at which it differed
        self._wake = asyncio.Event()
        service.updates.subscribe(self._look_soon)

    def _look_soon(self, container_id: str) -> None:
        if container_id not in self._due:
            self._due[container_id] = 0.0
            self._wake.set()

    async def run(self) -> None:
        next_pass = time.monotonic() + LOOK_AGAIN[0]
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min([next_pass, *self._due.values()]) - time.monotonic()):
                    await self._wake.wait()
            await asyncio.sleep(_GATHER)
            self._wake.clear()
            now = time.monotonic()
            ids = {id_ for id_, when in self._due.items() if when <= now}
            if now >= next_pass:
                ids |= {*self._service.view.container_ids(), *self._misses} - self._due.keys()
            took = await self._check_all(ids)
            if now >= next_pass:
                next_pass = time.monotonic() + min(max(PASS_INTERVAL, took / _DUTY), _LONGEST_INTERVAL)

    async def _check_all(self, ids: set[str]) -> float:
        """Check these containers in slices, and return the CPU time that it took."""
        took, since = 0.0, time.thread_time()
        for id_ in ids:
            self._due.pop(id_, None)
            try:
                await self._check(id_)
            except Exception:
                log.exception("a bug in the check of container %.12s", id_)
                self._service.listener.failed("background")
            if (spent := time.thread_time() - since) > _SLICE:
                await asyncio.sleep(0.001)
                took, since = took + spent, time.thread_time()
        return took + time.thread_time() - since

    async def _check(self, id_: str) -> None:
        service = self._service
        believed = service.view.container(id_)
        if not believed or not believed[1].cpus or not service.view.permissions.cpusets:
            self._clear(id_, mended=False)
        elif service.updates.is_settled(id_) and service.listener.is_ok(Topic.RUNTIME):
            try:
                difference = await self._compare(*believed)
            except KernelError as error:
                if self._class(id_) in (Class.EXCLUSIVE, Class.MIXED):
                    self._differs(id_, Reason(Code.UNKNOWN, f"its pin cannot be checked: {error}"))
                return
            if difference and self._class(id_) is not Class.UNTOUCHED:
                self._differs(id_, Reason(Code.NOT_IN_FORCE, f"its placement is not in force: {difference}"))
            else:
                self._clear(id_, mended=True)

    async def _compare(self, pod: Pod, container: Container) -> str:
        """Return what differs, in words."""
        kernel, node = self._service.kernel, self._service.view
        view = kernel.look(container.cgroup_path)
        added = node.kubelet.runtime_cpus - container.cpus  # CRI-O may add its shared_cpuset
        if view.own_cpus and view.own_cpus - added != container.cpus:
            return f"the kernel has CPUs {view.own_cpus} for it, not {container.cpus}"
        if not container.cpus & node.shared_pool:  # or else the fence may narrow it, and looks after itself
            if difference := view.other_cpus(container.cpus, added):
                return difference
            if view.mems and container.mems and view.mems != container.mems:
                return f"the kernel has memory nodes {view.mems} for it, not {container.mems}"
        return await self._compare_quotas(pod, container, view) if container.resources.quota < 0 else ""

    async def _compare_quotas(self, pod: Pod, container: Container, view: KernelView) -> str:
        service = self._service
        if view.quota > 0:
            return f"the kernel still throttles it with a CPU quota of {view.quota}"
        if view.quota == NO_QUOTA and view.scope_quota > 0:
            try:
                await service.kernel.lift_quota(container.cgroup_path)
            except KernelError as error:
                return f"crun left a CPU quota of {view.scope_quota} on its scope, which stays: {error}"
            log.info("%s/%s: lifted the CPU quota that crun left on its scope", pod, container.name)
            if container.id not in self._misses:
                service.listener.drifted(True)
        return ""

    def _differs(self, id_: str, reason: Reason) -> None:
        """Look again, resend the settings or warn, by how often in a row it has differed."""
        service, differs = self._service, reason.code is Code.NOT_IN_FORCE
        misses = self._misses[id_] = self._misses.get(id_, 0) + 1
        if misses > len(LOOK_AGAIN):
            service.background.note(id_, "kernel", reason)
            if differs and misses == len(LOOK_AGAIN) + 1:
                service.listener.drifted(False)
            return
        self._due[id_] = time.monotonic() + LOOK_AGAIN[misses - 1]
        if differs and misses > 1:
            log.info("updating container %.12s again: %s", id_, reason.text)
            service.background.call(lambda engine: engine.resend(id_))

    def _clear(self, id_: str, *, mended: bool) -> None:
        misses = self._misses.pop(id_, 0)
        if misses > len(LOOK_AGAIN):
            self._service.background.note(id_, "kernel", None)
        elif misses > 1 and mended:
            self._service.listener.drifted(True)

    def _class(self, id_: str) -> Class | None:
        decision = self._service.view.decision(id_)
        return decision.class_ if decision else None
