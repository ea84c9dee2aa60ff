"""Phrases that reasons share."""

from collections.abc import Iterable
from itertools import islice

from nri_plugin.model.pod import Pod
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import MemoryNeed
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.support.text import counted, describe_size
from nri_plugin.topology.cpuset import CpuSet, listed
from nri_plugin.topology.domains import Domains, Level

_MAX_NAMES = 4
_MAX_HOLDERS = 256


def domains_of(domains: Domains, level: Level, cpus: CpuSet) -> str:
    return listed(level.noun, CpuSet.of(domain.id for domain in domains[level].touching(cpus)))


def named(pods: Iterable[Pod], reader: Pod) -> str:
    """Name pods for `reader`. Those of other namespaces are only counted."""
    unique = {pod.uid: pod for pod in pods}.values()
    own = sorted(pod.name for pod in unique if pod.namespace == reader.namespace)
    parts = own[:_MAX_NAMES]
    if len(own) > _MAX_NAMES:
        parts.append(f"{len(own) - _MAX_NAMES} more")
    if others := len(unique) - len(own):
        parts.append(f"{counted(others, 'pod')} in other namespaces")
    return ", ".join(parts[:-1]) + " and " + parts[-1] if len(parts) > 1 else "".join(parts)


def noun_of(levels: frozenset[Level]) -> str:
    return " and ".join(level.noun for level in Level if level in levels) or "domain"


def on_offer(request: Request, cpus: CpuSet) -> str:
    if request.mode is Mode.EXCLUSIVE:
        return f"{counted(len(cpus), 'free CPU')} for the {request.count} that it needs"
    return counted(len(cpus), "shared CPU")


def holders(ledger: Ledger, cpus: CpuSet, reader: Pod) -> str:
    """Return the pods that hold or have requested some of these CPUs, in brackets."""
    grants = (grant for grant in ledger.grants() if grant.cpus.mask & cpus.mask)
    counting = (grant.request.pod for grant in grants if grant.held or grant.request.resources.millicpu)
    pods = list(islice(counting, _MAX_HOLDERS))
    more = ", among others" if len(pods) == _MAX_HOLDERS else ""
    return f" (in use by {named(pods, reader)}{more})" if pods else ""


def short_of(need: MemoryNeed, who_has: str) -> str:
    shortages = [
        f"it needs {describe_size(wanted)} of {f'{describe_size(size)} pages' if size else 'memory'} "
        f"and {who_has} {describe_size(sum(room))} unpromised"
        for (size, wanted), room in zip(need.wants.items(), need.rooms, strict=True)
        if sum(room) < wanted
    ]
    return ", ".join(shortages)
