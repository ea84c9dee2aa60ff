"""Checks that kubelet's settings agree with ours."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.kubelet.files import under
from nri_plugin.kubelet.podresources import CHECKPOINT, list_allocations, read_checkpoint, socket_of
from nri_plugin.kubelet.settings import KubeletFacts
from nri_plugin.model.config import Config
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.pci import read_devices

ANSWER_SECONDS = 5.0
_GPU_VENDORS = ("10de", "1002")  # NVIDIA and AMD. Every server has another's display adapter

_SHOW_CONFIG = (
    "Run doctor in the plugin's pod, or as root on the node. "
    "Where /configz cannot be read, set the chart's kubelet.configFile."
)


def check_kubelet(kubelet: KubeletFacts) -> Iterator[Finding]:
    for problem in kubelet.problems:
        yield Finding("kubelet", Status.UNCHECKED, problem, f"Mend it if it is broken. {_SHOW_CONFIG}")
    for path in kubelet.stale:
        text = f"{path} was replaced on the node, and this pod still sees the old file"
        yield Finding("kubelet", Status.FAULT, text, "Run doctor again once the plugin has restarted.")
    if kubelet.static_cpu_policy:
        text = "kubelet's static CPU policy is on, so cpusets are left to kubelet and we place nothing"
        yield Finding("kubelet", Status.FAULT, text, _switch_off("cpu", "none", kubelet))
    if kubelet.static_memory_policy:
        text = "kubelet's static memory policy is on, and picks memory nodes without knowing our CPUs"
        yield Finding("kubelet", Status.FAULT, text, _switch_off("memory", "None", kubelet))
    if not (kubelet.static_cpu_policy or kubelet.static_memory_policy or kubelet.problems or kubelet.stale):
        if kubelet.policy_seen:
            yield Finding("kubelet", Status.OK, f"no static policy in {', '.join(kubelet.sources)}")
        else:
            yield Finding("kubelet", Status.UNCHECKED, "kubelet's settings cannot be seen", _SHOW_CONFIG)


def _switch_off(manager: str, none: str, kubelet: KubeletFacts) -> str:
    return (
        f"Set `{manager}ManagerPolicy: {none}` in kubelet's config, "
        f"delete {kubelet.root_dir}/{manager}_manager_state and restart kubelet."
    )


def check_reserved(machine: Machine, config: Config, kubelet: KubeletFacts) -> Iterator[Finding]:
    pools = Pools(machine, config, kubelet.for_placement())
    if kubelet.cpus:
        text = f"the cgroup kubepods has only CPUs {pools.for_pods}, so no others are handed out"
        yield Finding("kubepods", Status.OK, text)
    for warning in pools.warnings:
        fix = f"Set reservedCPUs to a few of {pools.reserved | pools.allocatable}."
        if pools.isolated and not pools.allocatable:
            fix = "Isolate fewer CPUs with the kernel's isolcpus, or have pods ask for the isolated ones."
        yield Finding("reserved", Status.WARNING if pools.allocatable else Status.FAULT, warning, fix)

    ours, theirs = pools.reserved | pools.outside, kubelet.reserved_cpus
    we_reserve = f"we reserve CPUs {ours}" if ours else "we reserve no CPUs"
    if theirs and (theirs | kubelet.runtime_cpus) & (ours | pools.allocatable) != ours:
        text = f"{we_reserve}, but kubelet's reservedSystemCPUs is {theirs}"
        fix = "Make the two equal, or leave reservedCPUs and reservedCores unset to follow kubelet."
        yield Finding("reserved", Status.FAULT, text, fix)
        return
    if not (theirs or kubelet.reserved_millicpu) and (kubelet.problems or not kubelet.config_seen):
        text = f"{we_reserve}; kubelet's reservation cannot be seen"
        text += f" (/configz: {kubelet.configz_failure})" if kubelet.configz_failure else ""
        yield Finding("reserved", Status.UNCHECKED, text, _SHOW_CONFIG)
        return

    # The scheduler knows only kubelet's figure. To kubelet, isolated CPUs are like any others.
    held_back = len(theirs) or kubelet.reserved_millicpu / 1000
    withheld = machine.online - pools.allocatable - pools.isolated if kubelet.cpus else ours
    if held_back < len(withheld):
        text = f"{len(withheld)} CPUs are reserved or outside kubepods" if kubelet.cpus else we_reserve
        text += f", but kubelet holds back only {held_back:g} CPUs"
        text += ", so the scheduler may send more than can be pinned"
        fix = f'Set `reservedSystemCPUs: "{withheld}"` for kubelet.'
        yield Finding("reserved", Status.WARNING, text, fix)
    elif not theirs and not kubelet.cpus and held_back > len(ours):
        text = f"{we_reserve}, but kubelet sets {held_back:g} CPUs aside for the system"
        yield Finding("reserved", Status.WARNING, text, "Raise reservedCores or reservedCPUs to cover them.")
    else:
        yield Finding("reserved", Status.OK, f"{we_reserve}, which agrees with kubelet's reservation")


def check_devices(host_root: Path, kubelet: KubeletFacts) -> Finding:
    socket = socket_of(host_root, kubelet.root_dir)
    try:
        socket.stat()
        list_allocations(socket, ANSWER_SECONDS)
    except PermissionError:
        return Finding(
            "devices", Status.UNCHECKED, f"only root may connect to {socket}", "Run doctor as root."
        )
    except OSError as error:
        cause = error.strerror or error
        text = f"pods may land far from their devices, as kubelet does not answer at {socket}: {cause}"
        fix = f"Start kubelet, and mount {kubelet.root_dir}/pod-resources under --host-root."
        return Finding("devices", Status.WARNING, text, fix)
    return Finding("devices", Status.OK, "kubelet's PodResources API answers")


def check_topology_policy(host_root: Path, kubelet: KubeletFacts, machine: Machine) -> Iterator[Finding]:
    """Check that kubelet keeps a pod's devices together, since we can only follow its choice."""
    if len(machine.nodes) < 2 or not _has_devices(host_root, kubelet):
        return
    policy = kubelet.topology_policy
    if not policy:
        yield Finding(
            "devices", Status.UNCHECKED, "kubelet's topologyManagerPolicy cannot be seen", _SHOW_CONFIG
        )
    elif policy == "none":
        text = (
            "kubelet's topologyManagerPolicy is none, so a pod's GPU and NIC may be on different NUMA nodes"
        )
        fix = "Set `topologyManagerPolicy: single-numa-node`, or `best-effort` if some pods span nodes."
        yield Finding("devices", Status.WARNING, text, fix)
    else:
        yield Finding(
            "devices", Status.OK, f"kubelet's topologyManagerPolicy {policy} keeps a pod's devices together"
        )


def _has_devices(host_root: Path, kubelet: KubeletFacts) -> bool:
    """Return whether the node has GPUs, a device plugin, or a pod with a device."""
    checkpoint = under(host_root, CHECKPOINT)
    with suppress(OSError):
        return (
            any(
                device.kind == "accelerator" or device.id[:4] in _GPU_VENDORS
                for device in read_devices(host_root)
            )
            or any(path.name != "kubelet.sock" for path in checkpoint.parent.glob("*.sock"))
            or bool(read_checkpoint(checkpoint))
            or any(
                each.devices
                for pod in list_allocations(socket_of(host_root, kubelet.root_dir), ANSWER_SECONDS).values()
                for each in pod.values()
            )
        )
    return False
