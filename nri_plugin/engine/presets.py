"""Cpusets that the runtime itself gave to shared containers, as CRI-O's workload partitioning does."""

from dataclasses import replace

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.formats.record import Record
from nri_plugin.model.pod import Container
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_WORKLOAD = "target.workload.openshift.io/"


def found_preset(
    request: Request, container: Container, record: Record, ledger: Ledger, runtime: str
) -> CpuSet:
    """Return the preset of a running container.

    With no record, only on CRI-O can a cpuset be told from ours.
    """
    if record.preset:
        return record.preset_cpus
    if runtime != "cri-o" or request.mode is not Mode.SHARED or container.record:
        return EMPTY
    partitioned = any(key.startswith(_WORKLOAD) for key in request.pod.annotations)
    on_reserved = container.cpus <= ledger.pools.reserved and container.cpus != ledger.shared
    return container.cpus if partitioned or on_reserved else EMPTY


def honour_preset(running: RunningContainer, ledger: Ledger) -> None:
    """Apply a preset before its container is indexed. It binds only one that asks for no place of its own."""
    request = running.grant.request
    if not running.preset:
        return
    if request.mode is not Mode.SHARED or request.located or request.terms_unread:
        running.preset = EMPTY
    elif running.preset <= ledger.pools.reserved:
        running.grant = Grant(replace(request, mode=Mode.RESERVED, why="the runtime put it there"))
