import asyncio
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from nri_plugin.host import linux
from nri_plugin.model.outputs import DesiredHost, Topic
from nri_plugin.model.pod import Container, Pod, QoS
from nri_plugin.topology.cpuset import CpuSet

if sys.platform == "linux":
    from dbus_fast.aio import MessageBus

    from tests.support.cgroups import CGROUPFS, SYSTEMD, Files, StandInSystemd

BUS_CONFIG = """<busconfig><listen>unix:path={socket}</listen><auth>EXTERNAL</auth><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"""


class StandInEngine:
    """Keeps what the host tells the engine."""

    def __init__(self):
        self.notes = {}
        self.withheld = CpuSet()
        self.view = self
        self.running = {}  # each container's pod cgroup

    def note(self, container_id, source, reason):
        self.notes[container_id, source] = reason

    def withhold(self, cpus):
        self.withheld = cpus

    def containers(self):
        return [
            (
                Pod(cgroup, "uid", "default", "pod", QoS.GUARANTEED, cgroup_parent=cgroup),
                Container(id_, cgroup, id_),
            )
            for id_, cgroup in self.running.items()
        ]

    def warning(self, container_id):
        return "; ".join(each.text for (id_, _), each in self.notes.items() if each and id_ == container_id)


class Node:
    """A CgroupHost as the daemon runs it, and all that it says."""

    def __init__(self, files):
        self.files = files
        self.systemd = StandInSystemd(files)
        self.notices = []
        self.told = []
        self._running = self._bus_daemon = None

    async def start(self):
        engine = self.engine = StandInEngine()
        self.host = linux.CgroupHost(self.files.root, self.notices.append, lambda job: job(engine))
        self._running = asyncio.create_task(self.host.run(self.told.append))
        await asyncio.sleep(0)

    async def stop(self):
        await _cancel(self._running)

    async def restart(self):
        await self.stop()
        await self.start()

    async def start_bus(self):
        if not shutil.which("dbus-daemon"):
            pytest.skip("needs dbus-daemon")
        socket = self.files.root / "run/dbus/system_bus_socket"
        socket.parent.mkdir(parents=True, exist_ok=True)
        config = socket.with_name("bus.conf")
        config.write_text(BUS_CONFIG.format(socket=socket))
        self._bus_daemon = await asyncio.create_subprocess_exec(
            "dbus-daemon", f"--config-file={config}", "--print-address", stdout=asyncio.subprocess.PIPE
        )
        await self._bus_daemon.stdout.readline()
        self._bus = await MessageBus(f"unix:path={socket}").connect()
        self._bus.add_message_handler(self.systemd.receive)
        await self._bus.request_name("org.freedesktop.systemd1")
        self._answering = asyncio.create_task(self.systemd.answer(self._bus))

    async def stop_bus(self):
        if self._bus_daemon:
            await _cancel(self._answering)
            self._bus.disconnect()
            self._bus_daemon.terminate()
            await self._bus_daemon.wait()
            self._bus_daemon = None

    async def enforce(self, timeout=20, **parts):
        parts = {
            key: CpuSet.parse(value) if isinstance(value, str) else value for key, value in parts.items()
        }
        return await self.host.enforce(DesiredHost(self.files.hierarchy, **parts), timeout)

    @property
    def warning(self):
        """The node's standing Warning about the host's settings."""
        last = [notice for notice in self.notices if notice.topic is Topic.HOST][-1:]
        return "".join(notice.text for notice in last if not notice.ok)

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.005)

    async def idle(self):
        """Let a few repair passes go by."""
        await asyncio.sleep(linux.REPAIR_INTERVAL * 4)


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


@pytest.fixture(params=["cgroupfs", "systemd"])
async def node(request, monkeypatch):
    monkeypatch.setattr(linux, "REPAIR_INTERVAL", 0.02)
    with tempfile.TemporaryDirectory() as root:  # short enough for a socket's path
        node = Node(Files(Path(root), SYSTEMD if request.param == "systemd" else CGROUPFS))
        if request.param == "systemd":
            await node.start_bus()
        await node.start()
        yield node
        await node.stop()
        await node.stop_bus()
