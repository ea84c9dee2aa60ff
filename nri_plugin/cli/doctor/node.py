"""Runs every check, whatever the others found."""

import sys
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path

from nri_plugin.cli.doctor.api import check_api
from nri_plugin.cli.doctor.cgroups import check_cgroups, check_locality
from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.cli.doctor.kubelet import check_devices, check_kubelet, check_reserved, check_topology_policy
from nri_plugin.cli.doctor.runtime import check_cri, check_nri
from nri_plugin.cli.options import load_config
from nri_plugin.kubelet.settings import read_kubelet
from nri_plugin.model.config import Config
from nri_plugin.runtime.cri.endpoint import UpdateSocket
from nri_plugin.support.text import BadInput
from nri_plugin.topology.detect import detect_machine
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.sysfs_files import BadTopology

WINDOWS_CRI = "npipe:////./pipe/containerd-containerd"


async def examine(
    config_file: Path | None,
    socket: Path,
    cri: str | None,
    host_root: Path,
    update_socket: Path | None = None,
) -> list[Finding]:
    on_linux = sys.platform != "win32"
    config, of_config = _check_config(config_file)
    machine, of_machine = _check_machine(host_root)
    kubelet = read_kubelet(host_root)

    findings = [of_config, of_machine]
    if on_linux and not cri:
        findings += await check_nri(socket, UpdateSocket(host_root, update_socket))
    else:
        findings += await check_cri(cri or WINDOWS_CRI)
    if on_linux:
        findings += await check_cgroups(host_root, config or Config(), kubelet)
        if config and config.locality.enabled:
            findings.append(check_locality(host_root))
    findings += check_kubelet(kubelet)
    if machine and config:
        findings += check_reserved(machine, config, kubelet)
    else:
        text = "the reserved CPUs depend on the config and the topology"
        findings.append(Finding("reserved", Status.UNCHECKED, text, "Mend those first."))
    if on_linux:
        findings.append(check_devices(host_root, kubelet))
        findings += check_topology_policy(host_root, kubelet, machine) if machine else ()
        findings += _check_irqbalance(host_root)
    return findings + await check_api(config or Config())


def _check_irqbalance(host_root: Path) -> Iterator[Finding]:
    from nri_plugin.host.controllers.quiet.irqbalance import out_of_reach

    with suppress(OSError):
        if out_of_reach(host_root):
            text = "irqbalance runs and its socket cannot be seen, so it will undo `quiet: interrupts`"
            fix = "If pods ask for that, set the chart's quiet.enabled, or stop irqbalance."
            yield Finding("quiet", Status.WARNING, text, fix)


def _check_config(path: Path | None) -> tuple[Config | None, Finding]:
    try:
        config = load_config(path)
    except BadInput as error:
        fix = "Correct the file; `nri-topology schema` lists every key. The other checks assume the defaults."
        return None, Finding("config", Status.FAULT, str(error), fix)
    if config.dry_run:
        text = "dryRun is on, so decisions are reported but nothing is changed"
        return config, Finding("config", Status.WARNING, text, "Set `dryRun: false` when you are ready.")
    return config, Finding(
        "config", Status.OK, f"{path} is valid" if path else "none given: the defaults hold"
    )


def _check_machine(host_root: Path) -> tuple[Machine | None, Finding]:
    try:
        machine = detect_machine(host_root)
    except BadTopology as error:
        return None, Finding("topology", Status.FAULT, str(error), "Mount the node's /sys under --host-root.")
    counts: dict[str, Sized] = {
        "CPUs": machine.online,
        "cores": machine.cores,
        "L3 caches": machine.l3,
        "NUMA nodes": machine.nodes,
        "sockets": machine.sockets,
    }
    return machine, Finding(
        "topology", Status.OK, ", ".join(f"{name}: {len(each)}" for name, each in counts.items())
    )
