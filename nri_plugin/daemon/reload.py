"""Follows what the engine's decisions rest on: the config file, the machine and kubelet's settings.

All are polled. That sees a ConfigMap's symlink swap like any other edit, and sysfs has no inotify.
"""

import asyncio
import logging
import signal
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import fields

from nri_plugin.kubelet.settings import KubeletFacts, KubeletReader
from nri_plugin.model.config import MAX_CONFIG_BYTES, Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.policy.allocator.settings import read_config
from nri_plugin.service.service import Service
from nri_plugin.support.tasks import next_tick
from nri_plugin.support.text import BadInput, describe_size
from nri_plugin.topology.detect import detect_machine
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.sysfs_files import BadTopology

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_NODE_SECONDS, _MAX_NODE_SECONDS = 2.0, 30.0
_NODE_DUTY = 0.005  # reading a big machine takes long, so it is read less often
_ENGINE_FAILED = "applying it failed, and the log has the error"


@dataclass(frozen=True)
class Sources:
    """Where the config, the machine and kubelet's settings are read from."""

    config_file: Path | None
    host_root: Path
    fixed_machine: Machine | None = None

    def config_bytes(self) -> bytes:
        """Return the config file's content, or enough to show that it is too large. Raises OSError."""
        if not self.config_file:
            return b""
        with self.config_file.open("rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)

    def config(self) -> Config:
        return read_config(self.config_bytes())

    def machine(self) -> Machine:
        return self.fixed_machine or detect_machine(self.host_root)

    def kubelet(self) -> KubeletSettings:
        """Return the settings to start with. This blocks for a short while if kubelet is slow to answer."""
        return self.kubelet_reader.wait().for_placement()

    @cached_property
    def kubelet_reader(self) -> KubeletReader:
        return KubeletReader(self.host_root)

    def online_cpus(self) -> bytes:
        """Return a cheap reading that changes with every CPU that comes or goes."""
        with suppress(OSError):
            return (self.host_root / "sys/devices/system/cpu/online").read_bytes()
        return b""


class Reloader:
    """Polls the sources, and hands what has changed to the placer."""

    def __init__(
        self, sources: Sources, service: Service, prepare: Callable[[Config], Awaitable[None]]
    ) -> None:
        """`prepare` fetches what a new config needs, before that is applied."""
        self._prepare = prepare
        self._sources, self._placer, self._view = sources, service.placer, service.view
        self._listener = service.listener
        self._failing: set[Topic] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_node())
            if self._sources.config_file:
                tasks.create_task(self._follow_config())

    def config_from_runtime(self, text: str) -> None:
        """Apply the config that containerd gives to a plugin that it starts. Raises BadInput."""
        if not self._sources.config_file:
            self._apply(read_config(text))
            self.announce()

    def judge_again(self) -> None:
        self._placer.reconfigure()

    def announce(self) -> None:
        """Report whether containers can be pinned, and on which CPUs."""
        view = self._view
        if view.kubelet.static_cpu_policy:
            ok, text = False, "kubelet's static CPU policy is on, so cpusets are left to kubelet"
            text += "; set cpuManagerPolicy: none to hand them over"
        elif view.pools.warnings:
            ok, text = bool(view.pools.allocatable), "; ".join(view.pools.warnings)
        else:
            ok, text = True, f"CPUs {view.pools.allocatable} can be made exclusive"
        if view.kubelet.cpus:
            text += f"; the cgroup kubepods has only CPUs {view.pools.for_pods}"
        prefix = "dry run, so nothing is changed: " if view.config.dry_run else ""
        self._report(Topic.PLACEMENT, ok, prefix + text)

    def _report(self, topic: Topic, ok: bool, text: str) -> None:
        self._failing = self._failing - {topic} if ok else self._failing | {topic}
        self._listener.noticed(Notice(topic, ok, text))

    def _apply(self, config: Config) -> None:
        if not self._placer.reconfigure(config=config):
            raise BadInput(_ENGINE_FAILED)

    async def _follow_config(self) -> None:
        loaded: bytes | str | None = None
        while True:
            await next_tick(POLL_SECONDS)
            if (seen := self._read_config()) != loaded:
                # An editor empties a file before it writes it, and an empty config is a valid one.
                await asyncio.sleep(POLL_SECONDS / 4)
                if seen == self._read_config():
                    await self._load(loaded := seen)

    def _read_config(self) -> bytes | str:
        """Return the config file's content, or as text the reason why there is none."""
        try:
            return self._sources.config_bytes()
        except OSError as error:
            return f"it cannot be read: {error.strerror}"

    async def _load(self, content: bytes | str) -> None:
        old = self._view.config
        try:
            if isinstance(content, str):
                raise BadInput(content)
            if (new := await asyncio.to_thread(read_config, content)) != old:
                await self._prepare(new)
                self._apply(new)
        except BadInput as error:
            self._report(Topic.CONFIG, False, f"config rejected, so the old one stays: {error}")
            return
        changed = [
            key.encode_name for key in fields(Config) if getattr(new, key.name) != getattr(old, key.name)
        ]
        if changed or Topic.CONFIG in self._failing:
            # The checksum tells one version from the next, for Events.
            text = f"config {zlib.crc32(content):08x} accepted; changed: {', '.join(changed) or 'nothing'}"
            self._report(Topic.CONFIG, True, text)
            self.announce()

    async def _follow_node(self) -> None:
        reader = self._sources.kubelet_reader
        first = await asyncio.to_thread(reader.read)
        self._report_on_kubelet(first)
        online, due = self._sources.online_cpus(), 0.0
        while True:
            await next_tick(POLL_SECONDS)
            before, online = online, self._sources.online_cpus()
            if online != before or reader.due or time.monotonic() > due:
                started = time.process_time()
                facts = await asyncio.to_thread(reader.read)
                if stale := set(facts.stale) - set(first.stale):
                    log.warning("restarting, to mount %s again: it was replaced on the node", min(stale))
                    signal.raise_signal(signal.SIGTERM)
                    return
                self._report_on_kubelet(facts)
                await self._update_node(facts.for_placement())
                pause = (time.process_time() - started) / _NODE_DUTY
                due = time.monotonic() + min(max(_NODE_SECONDS, pause), _MAX_NODE_SECONDS)

    async def _update_node(self, kubelet: KubeletSettings) -> None:
        machine = before = self._view.machine
        failure = ""
        try:
            machine = await asyncio.to_thread(self._sources.machine)
        except BadTopology as error:
            failure = f"the last reading of the machine stays: {error}"
        if (machine, kubelet) != (before, self._view.kubelet):
            if self._placer.reconfigure(machine=machine, kubelet=kubelet):
                self.announce()
            else:
                failure = f"the last reading of the machine and of kubelet stays: {_ENGINE_FAILED}"
        if failure or machine != before or Topic.TOPOLOGY in self._failing:
            self._report(Topic.TOPOLOGY, not failure, failure or _summary(machine))

    def _report_on_kubelet(self, facts: KubeletFacts) -> None:
        config, unknowns = self._view.config, list(facts.problems)
        follows_kubelet = config.reserved_cpus is None and config.reserved_cores is None
        if facts.evident and follows_kubelet and not (facts.config_seen or facts.reserved_cpus or unknowns):
            cause = f" (/configz: {facts.configz_failure})" if facts.configz_failure else ""
            unknowns.append(f"kubelet's config cannot be seen{cause}; mount it, or set reservedCPUs")
        if unknowns:
            text = f"CPUs that the node has set aside may be handed out: {'; '.join(unknowns)}"
            self._report(Topic.KUBELET, False, text)
        elif Topic.KUBELET in self._failing:
            self._report(Topic.KUBELET, True, "kubelet's settings can be read again")


def _summary(machine: Machine) -> str:
    memory = sum(node.memory_bytes or 0 for node in machine.nodes)
    pages = sum(size * count for node in machine.nodes for size, count in node.hugepages.items())
    return (
        f"the machine changed: CPUs {machine.online} are online, with {describe_size(memory)} of memory, "
        f"{describe_size(pages)} of it in huge pages"
    )
