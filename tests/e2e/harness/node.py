"""The guest, and what its kernel says."""

import shlex
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import yaml

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness.process import eventually, lab

KUBELET_CONFIG = "/etc/kubernetes/kubelet.yaml"
ALL_CPUS = CpuSet.parse("0-15")
ALL_NODES = CpuSet.parse("0-1")
RESERVED = CpuSet.parse("0-1")  # the first core, by default
NUMA_NODES = [CpuSet.parse(cpus) for cpus in ("0-7", "8-15")]
L3S = [CpuSet.parse(cpus) for cpus in ("0-3", "4-7", "8-11", "12-15")]
STATIC_MEMORY = {
    "memoryManagerPolicy": "Static",
    "systemReserved": {"memory": "256Mi"},
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "256Mi"}}],
}


@dataclass(frozen=True)
class Running:
    """A container's first process, as /proc and the cgroup files show it."""

    namespace: str
    pod: str
    name: str  # "-" for the pause container
    id: str
    pid: int
    cpus: CpuSet  # Cpus_allowed_list
    mems: CpuSet  # Mems_allowed_list
    cgroup: str = field(repr=False)
    quota: str  # the first word of cpu.max
    pod_quota: str  # the same, of the parent cgroup

    @classmethod
    def parse(cls, line):
        *names, pid, cpus, mems, cgroup, quota, pod_quota = line.split("\t")
        return cls(*names, int(pid), CpuSet.parse(cpus), CpuSet.parse(mems), cgroup, quota, pod_quota)

    @property
    def pod_cgroup(self):
        return str(PurePosixPath(self.cgroup).parent)

    @property
    def numa_nodes(self):
        return CpuSet.of(id_ for id_, cpus in enumerate(NUMA_NODES) if cpus & self.cpus)

    @property
    def l3s(self):
        return CpuSet.of(id_ for id_, cpus in enumerate(L3S) if cpus & self.cpus)


class Node:
    def __init__(self):
        self.containerd = self.run("containerd --version").split()[2].lstrip("v")
        self.driver = self.run("sed -n 's/^cgroupDriver: //p' /etc/kubernetes/kubelet.yaml").strip()

    def run(self, command, **options):
        """A root shell command's output. Takes `input`, `timeout` and `check`."""
        return lab("run", command, **options)

    def put(self, source, destination):
        lab("put", source, destination)

    def read(self, path):
        return self.run(f"cat {shlex.quote(path)}").strip()

    def write(self, path, text):
        """Replaces the file in one step."""
        path = shlex.quote(path)
        self.run(f'mkdir -p "$(dirname {path})" && cat >/var/tmp/new && mv /var/tmp/new {path}', input=text)

    def containers(self, pause=False):
        found = map(Running.parse, self.run("containers").splitlines())
        return {(each.pod, each.name): each for each in found if pause or each.name != "-"}

    def container(self, pod, name="main"):
        """Waits for it to run."""
        return eventually(lambda: self.containers(pause=True).get((pod, name)))

    def show(self, moment):
        """`containers`, printed as well."""
        running = self.containers()
        print(f"# {moment}")
        for each in sorted(running.values(), key=lambda each: each.pod):
            print(
                f"{each.pod:<8} pid {each.pid:<6} Cpus_allowed_list {each.cpus!s:<10} "
                f"Mems_allowed_list {each.mems!s:<4} cpu.max {each.quota}"
            )
        return running

    def cgroup_file(self, cgroup, name):
        return self.read(f"/sys/fs/cgroup{cgroup}/{name}")

    def cpu_stat(self, cgroup):
        lines = self.cgroup_file(cgroup, "cpu.stat").splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}

    def top_level(self, name):
        return f"/{name}.slice" if self.driver == "systemd" else f"/{name}"

    @property
    def qos_parents(self):
        child = "/kubepods-{}.slice" if self.driver == "systemd" else "/{}"
        return [self.top_level("kubepods") + child.format(qos) for qos in ("burstable", "besteffort")]

    def fence(self):
        """The CPUs of the two QoS parents."""
        return [CpuSet.parse(self.cgroup_file(each, "cpuset.cpus.effective")) for each in self.qos_parents]

    def main_pid(self, unit):
        return int(self.run(f"systemctl show --value -p MainPID {unit}"))

    def service_cpus(self, unit):
        line = self.run(f"grep Cpus_allowed_list /proc/{self.main_pid(unit)}/status")
        return CpuSet.parse(line.split()[1])

    @contextmanager
    def without_dbus(self):
        self.run("systemctl stop dbus.socket dbus.service")
        try:
            yield
        finally:
            self.run("systemctl reset-failed; systemctl start dbus.socket dbus.service")

    def restart(self, unit):
        self.run(f"systemctl reset-failed {unit}; systemctl restart {unit}")

    def configure_kubelet(self, config):
        """Restarts it without its managers' checkpoints, as a change of their policies needs."""
        self.write(KUBELET_CONFIG, yaml.safe_dump(config))
        self.run("systemctl stop kubelet; rm -f /var/lib/kubelet/{cpu,memory}_manager_state")
        self.restart("kubelet")
        eventually(lambda: self.read("/var/lib/kubelet/cpu_manager_state"))

    @contextmanager
    def kubelet_with(self, **settings):
        usual = yaml.safe_load(self.read(KUBELET_CONFIG))
        self.configure_kubelet(usual | settings)
        try:
            yield
        finally:
            self.configure_kubelet(usual)

    def static_policies(self, **more):
        return self.kubelet_with(
            cpuManagerPolicy="static",
            cpuManagerPolicyOptions={"prefer-align-cpus-by-uncorecache": "true"},
            reservedSystemCPUs=str(RESERVED),
            **more,
        )

    def switch_nri(self, on):
        disable = "false" if on else "true"
        self.run(f"sed -i 's/^  disable = .*/  disable = {disable}/' /etc/containerd/config.toml")
        self.run("rm -f /var/run/nri/nri.sock")
        self.restart("containerd")

    def reboot(self):
        boot_id = "/proc/sys/kernel/random/boot_id"
        before = self.read(boot_id)
        self.run("sync; systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot --force")
        eventually(lambda: self.read(boot_id) != before, every=3)
