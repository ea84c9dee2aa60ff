"""A host root of plain files, and a stand-in for systemd that writes them."""

import asyncio
from pathlib import Path

from dbus_fast import Message

from nri_plugin.host.linux import reset_host
from nri_plugin.model.cgroup_names import Hierarchy, slice_path
from nri_plugin.topology.cpuset import CpuSet

CGROUPFS = Hierarchy(False, "/kubepods")
SYSTEMD = Hierarchy(True, "/kubepods.slice")
UNSET = 2**64 - 1


async def reset(root):
    """Undo the host's settings, which must succeed, and return what was done."""
    result = await reset_host(root)
    assert not result.failures
    return result.done


async def failures_of_reset(root):
    return "\n".join((await reset_host(root)).failures)


class Files:
    """The cgroups of an eight-CPU node."""

    def __init__(self, root: Path, hierarchy: Hierarchy):
        self.root = root
        self.hierarchy = hierarchy
        self.notes = root / "run/nri-topology/earlier-values.json"
        cpu_dir = root / "sys/devices/system/cpu"
        cpu_dir.mkdir(parents=True)
        (cpu_dir / "possible").write_text("0-7\n")
        self.write("/cgroup.controllers", "cpuset cpu memory")
        self.write(f"{hierarchy.kubepods}/cpu.weight", "313")
        for parent in hierarchy.qos_parents:
            self.path(parent).mkdir()

    def path(self, name):
        return self.root / f"sys/fs/cgroup{name}"

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_text(f"{text}\n")

    def read(self, name):
        return self.path(name).read_text().strip() if self.path(name).exists() else None

    def add_pod(self, uid, cpu_max="200000 100000"):
        pod = slice_path(f"kubepods-pod{uid}") if self.hierarchy.systemd else f"/kubepods/pod{uid}"
        self.write(f"{pod}/cpu.max", cpu_max)
        return pod

    @property
    def fence(self):
        """What both QoS parents allow. Between two writes they differ, and it names each."""
        cpus = {self.read(f"{parent}/cpuset.cpus") or "0-7" for parent in self.hierarchy.qos_parents}
        return " and ".join(sorted(cpus))


class StandInSystemd:
    """Answers in order, with the real one's traps: it revives slices, and ignores an emptied AllowedCPUs."""

    def __init__(self, files: Files):
        self.files = files
        self.calls = []
        self.properties = {}
        self.error = None
        self.kernel_refuses = False
        self.awake = asyncio.Event()
        self.awake.set()
        self._inbox = asyncio.Queue()

    def receive(self, message):
        if message.interface != "org.freedesktop.systemd1.Manager":
            return None
        self._inbox.put_nowait(message)
        return True

    async def answer(self, bus):
        while True:
            message = await self._inbox.get()
            await self.awake.wait()
            self.calls.append((message.member, message.body[0]))
            if self.error:
                await bus.send(
                    Message.new_error(message, "org.freedesktop.DBus.Error.AccessDenied", self.error)
                )
            else:
                getattr(self, message.member)(*message.body)
                await bus.send(Message.new_method_return(message))

    def GetUnit(self, unit):
        pass

    def StartUnit(self, unit, mode):
        self.files.path(slice_path(unit)).mkdir(parents=True, exist_ok=True)

    def StopUnit(self, unit, mode):
        folder = self.files.path(slice_path(unit))
        for file in folder.iterdir():
            file.unlink()
        folder.rmdir()

    def SetUnitProperties(self, unit, runtime, properties):
        assert runtime
        for name, variant in properties:
            value = self.properties[unit, name] = variant.value
            if self.kernel_refuses or value == b"":
                continue
            if name == "AllowedCPUs":
                file, text = "cpuset.cpus", CpuSet(int.from_bytes(value, "little"))
            elif name == "CPUWeight":
                file, text = "cpu.weight", 100 if value == UNSET else value
            else:
                assert name == "CPUQuotaPerSecUSec"
                file, text = "cpu.max", f"{'max' if value == UNSET else value // 10} 100000"
            [scope] = self.files.path("").rglob(unit) if unit.endswith(".scope") else [None]
            cgroup = f"/{scope.relative_to(self.files.path(''))}" if scope else slice_path(unit)
            self.files.write(f"{cgroup}/{file}", text)
