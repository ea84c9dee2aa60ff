"""Can the fence and the platform cgroup work on this host?"""

from pathlib import Path

from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.host.cgroup.systemd import SystemdBus
from nri_plugin.host.cgroup.tree import HOST_FAULTS, CgroupTree
from nri_plugin.host.errors import HostError
from nri_plugin.kubelet.settings import KubeletFacts
from nri_plugin.model.config import Config, Fence

# kubelet's tree under each driver. The third is kind's.
_TREES = {
    "/kubepods.slice": "systemd",
    "/kubepods": "cgroupfs",
    "/kubelet.slice/kubelet-kubepods.slice": "systemd",
}


async def check_cgroups(host_root: Path, config: Config, kubelet: KubeletFacts) -> list[Finding]:
    tree = CgroupTree(host_root)
    try:
        version = _check_version(tree, config)
        drivers = {driver for cgroup, driver in _TREES.items() if tree.exists(cgroup)}
    except HOST_FAULTS as error:
        return [
            Finding(
                "cgroups", Status.UNCHECKED, f"{tree.root} cannot be read: {error}", "Run doctor as root."
            )
        ]

    # The tree comes first, since kubelet follows the runtime's driver where the runtime names one.
    driver = drivers.pop() if len(drivers) == 1 else kubelet.cgroup_driver
    if not driver:
        fix = "Run doctor again once kubelet has started."
        return [version, Finding("driver", Status.UNCHECKED, "kubelet's cgroup driver cannot be told", fix)]
    findings = [version, Finding("driver", Status.OK, f"kubelet uses the {driver} cgroup driver")]
    if driver == "systemd" or config.fence_host_services:
        findings.append(await _check_bus(host_root, config))
    return findings


def check_locality(host_root: Path) -> Finding:
    try:
        CgroupTree(host_root).require_v2()
        (host_root / "proc/stat").read_bytes()
    except HostError as error:
        return Finding(
            "locality", Status.WARNING, f"it is off: {error}", "Boot with cgroup v2, or disable it."
        )
    except OSError as error:
        text = f"no pod is narrowed, since {error.filename} cannot be read: {error.strerror}"
        return Finding("locality", Status.WARNING, text, "Mount the node's /proc/stat under --host-root.")
    return Finding("locality", Status.OK, "the node's CPU counters can be read")


def _check_version(tree: CgroupTree, config: Config) -> Finding:
    try:
        tree.require_v2()
    except HostError:
        if config.fence is Fence.PER_CONTAINER:
            return Finding("cgroups", Status.OK, "cgroup v1, with `fence: per-container`")
        text = "cgroup v1 has no fence, so each pinned pod updates every shared container"
        fix = "Boot with systemd.unified_cgroup_hierarchy=1, or accept that with `fence: per-container`."
        return Finding("cgroups", Status.WARNING, text, fix)
    controllers = tree.read("", "cgroup.controllers").split()
    if not controllers:
        fix = "Mount the node's /sys/fs/cgroup under --host-root."
        return Finding("cgroups", Status.UNCHECKED, f"no cgroups are to be seen at {tree.root}", fix)
    if "cpuset" not in controllers:
        fix = "Take cpuset out of cgroup_disable= on the kernel's command line, or add cgroup_enable=cpuset."
        return Finding(
            "cgroups", Status.FAULT, "cgroup v2 has no cpuset controller, so nothing can be pinned", fix
        )
    return Finding("cgroups", Status.OK, "cgroup v2, with the cpuset controller")


async def _check_bus(host_root: Path, config: Config) -> Finding:
    bus = SystemdBus(host_root)
    try:
        await bus.ping()
    except HOST_FAULTS as error:
        fix = "Start dbus on the node, and mount its /run/dbus under --host-root."
        if isinstance(error, PermissionError) or isinstance(error.__cause__, PermissionError):
            return Finding("d-bus", Status.UNCHECKED, f"D-Bus: {error}", "Run doctor as root.")
        if config.fence_host_services or config.platform.pods:
            key = "fenceHostServices" if config.fence_host_services else "platform.pods"
            text = f"without D-Bus, {key} cannot work fully: {error}"
            return Finding("d-bus", Status.FAULT, text, fix)
        text = f"without D-Bus there is no fence, and pods' own CFS quotas stay: {error}"
        return Finding("d-bus", Status.WARNING, text, fix)
    finally:
        bus.close()
    return Finding("d-bus", Status.OK, "systemd answers on the system bus")
