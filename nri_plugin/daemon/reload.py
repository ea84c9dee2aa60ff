"""Follows what the engine's decisions rest on: the config file, the machine and kubelet's settings.

All are polled. That sees a ConfigMap's symlink swap like any other edit, and sysfs has no inotify.
"""

import asyncio
import io
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import fields

from nri_plugin.kubelet.podresources import socket_of
from nri_plugin.kubelet.settings import KubeletFacts, follow_kubelet
from nri_plugin.model.config import MAX_CONFIG_BYTES, Config, parse_config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.service.placer import Placer
from nri_plugin.support.tasks import next_tick
from nri_plugin.support.text import BadInput, describe_size
from nri_plugin.topology.detect import detect_machine
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.sysfs_files import BadTopology

POLL_SECONDS = 0.5
_NODE_SECONDS, _MAX_NODE_SECONDS = 2.0, 30.0
_NODE_DUTY = 0.005  # reading a big machine takes long, so it is read less often


@dataclass(frozen=True)
class Sources:
    """Where the config, the machine and kubelet's settings are read from."""

    config_file: Path | None
    host_root: Path
    fixed_machine: Machine | None = None

    def config_bytes(self) -> bytes:
        """Raises OSError."""
        if not self.config_file:
            return b""
        with self.config_file.open("rb") as file:
            start = file.read(io.DEFAULT_BUFFER_SIZE)  # a read allocates all that it asks for
            return start + file.read(MAX_CONFIG_BYTES + 1 - len(start)) if file.peek() else start

    def config(self) -> Config:
        return parse_config(self.config_bytes())

    def machine(self) -> Machine:
        return self.fixed_machine or detect_machine(self.host_root)

    def kubelet(self) -> KubeletSettings:
        return self.kubelet_facts().for_placement()

    def kubelet_facts(self) -> KubeletFacts:
        return next(self._kubelet_readings)

    @cached_property
    def _kubelet_readings(self) -> Iterator[KubeletFacts]:
        return follow_kubelet(self.host_root)

    @cached_property
    def _online_file(self) -> Path:
        return self.host_root / "sys/devices/system/cpu/online"

    def online_cpus(self) -> bytes:
        """Cheap to read, and changes with every CPU that comes or goes."""
        with suppress(OSError):
            return self._online_file.read_bytes()
        return b""


class Reloader:
    """Polls the sources, and hands what has changed to the placer."""

    def __init__(self, sources: Sources, placer: Placer) -> None:
        self._sources, self._placer, self._engine = sources, placer, placer.engine
        self._rejected = self._unreadable = self._kubelet_unknown = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_node())
            if self._sources.config_file:
                tasks.create_task(self._follow_config())

    def config_from_runtime(self, text: str) -> None:
        """containerd hands a plugin that it starts its config. Raises BadInput."""
        if not self._sources.config_file:
            self._placer.reconfigure(config=parse_config(text))
            self.announce()

    def judge_again(self) -> None:
        self._placer.reconfigure()

    def announce(self) -> None:
        engine = self._engine
        if engine.view.kubelet.static_cpu_policy:
            ok, text = False, "kubelet's static CPU policy is on, so cpusets are left to kubelet"
            text += "; set cpuManagerPolicy: none to hand them over"
        elif engine.view.pools.warnings:
            ok, text = bool(engine.view.pools.allocatable), "; ".join(engine.view.pools.warnings)
        else:
            ok, text = True, f"CPUs {engine.view.pools.allocatable} can be made exclusive"
        if engine.view.kubelet.cpus:
            text += f"; the cgroup kubepods has only CPUs {engine.view.pools.for_pods}"
        prefix = "dry run, so nothing is changed: " if engine.view.config.dry_run else ""
        self._placer.notice(Notice(Topic.PLACEMENT, ok, prefix + text))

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
        """Its bytes, or why there are none."""
        try:
            return self._sources.config_bytes()
        except OSError as error:
            return f"it cannot be read: {error.strerror}"

    async def _load(self, content: bytes | str) -> None:
        try:
            if isinstance(content, str):
                raise BadInput(content)
            config = await asyncio.to_thread(parse_config, content)
        except BadInput as error:
            self._rejected = True
            self._placer.notice(
                Notice(Topic.CONFIG, False, f"config rejected, so the old one stays: {error}")
            )
            return
        old = self._engine.view.config
        changed = [
            key.encode_name for key in fields(Config) if getattr(config, key.name) != getattr(old, key.name)
        ]
        if changed:
            self._placer.reconfigure(config=config)
        if changed or self._rejected:
            self._rejected = False
            # The checksum tells one version from the next, for Events.
            text = f"config {zlib.crc32(content):08x} accepted; changed: {', '.join(changed) or 'nothing'}"
            self._placer.notice(Notice(Topic.CONFIG, True, text))
            self.announce()

    async def _follow_node(self) -> None:
        facts = await asyncio.to_thread(self._sources.kubelet_facts)
        self._report_on_kubelet(facts)
        kubelet_socket = socket_of(self._sources.host_root, facts.root_dir)

        def signs() -> tuple[bytes, int]:
            """Cheap to read. kubelet's settings change as it starts, when it makes its socket anew."""
            return self._sources.online_cpus(), _changed_at(kubelet_socket)

        seen, due = signs(), time.monotonic() + _NODE_SECONDS
        while True:
            await next_tick(POLL_SECONDS)
            before, seen = seen, signs()
            if seen != before or time.monotonic() > due:
                started = time.process_time()
                await self._read_node()
                pause = (time.process_time() - started) / _NODE_DUTY
                due = time.monotonic() + min(max(_NODE_SECONDS, pause), _MAX_NODE_SECONDS)

    async def _read_node(self) -> None:
        engine = self._engine
        try:
            machine, facts = await asyncio.to_thread(
                lambda: (self._sources.machine(), self._sources.kubelet_facts())
            )
        except BadTopology as error:
            self._unreadable = True
            self._placer.notice(
                Notice(Topic.TOPOLOGY, False, f"the last reading of the machine stays: {error}")
            )
            return
        before, kubelet = engine.view.machine, facts.for_placement()
        self._report_on_kubelet(facts)
        if (machine, kubelet) != (before, engine.view.kubelet):
            self._placer.reconfigure(machine=machine, kubelet=kubelet)
            self.announce()
        if machine != before or self._unreadable:
            self._unreadable = False
            self._placer.notice(Notice(Topic.TOPOLOGY, True, _summary(machine)))

    def _report_on_kubelet(self, facts: KubeletFacts) -> None:
        config, unknowns = self._engine.view.config, list(facts.problems)
        follows_kubelet = config.reserved_cpus is None and config.reserved_cores is None
        if facts.evident and follows_kubelet and not (facts.config_seen or facts.reserved_cpus or unknowns):
            unknowns.append("kubelet's config cannot be seen; mount it, or set reservedCPUs")
        if unknowns or self._kubelet_unknown:
            text = f"CPUs that the node has set aside may be handed out: {'; '.join(unknowns)}"
            text = text if unknowns else "kubelet's settings can be read again"
            self._placer.notice(Notice(Topic.KUBELET, not unknowns, text))
        self._kubelet_unknown = bool(unknowns)


def _changed_at(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_ctime_ns
    return 0


def _summary(machine: Machine) -> str:
    memory = sum(node.memory_bytes or 0 for node in machine.nodes)
    pages = sum(size * count for node in machine.nodes for size, count in node.hugepages.items())
    return (
        f"the machine changed: CPUs {machine.online} are online, with {describe_size(memory)} of memory, "
        f"{describe_size(pages)} of it in huge pages"
    )
