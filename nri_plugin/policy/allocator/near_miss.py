"""What keeps a container from being pinned, where one small edit would change that."""

from collections.abc import Iterator
from itertools import islice

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.pod import QoS
from nri_plugin.model.pod_spec import ContainerSpec, PodSpec
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.pool import Pool
from nri_plugin.support.text import quote


def why_not_guaranteed(spec: PodSpec) -> str:
    """Return an ending for "the pod is Burstable" that names the container at fault, if only one is."""
    if len(spec.containers) < 2 or not (culprit := _sole_culprit(spec)):
        return ""
    return f", only because its {_title(culprit)} lacks equal requests and limits of CPU and memory"


def near_miss(request: Request, spec: PodSpec | None) -> Iterator[Reason]:
    """Yield the one edit that would have this shared container pinned, if there is one."""
    own = spec.container(request.name) if spec else None
    millicpu = own.requested_millicpu if own else request.resources.millicpu
    if millicpu < 1000 or Pool.of(request) == "shared" or (spec and spec.pod_level):
        return
    if request.pod.qos is QoS.GUARANTEED and millicpu % 1000:
        edit = f"request {millicpu // 1000} or {millicpu // 1000 + 1} CPUs instead of {millicpu}m"
    elif request.pod.qos is QoS.GUARANTEED:
        edit = f"annotate it with cpus{OURS}: exclusive"
    elif spec and not millicpu % 1000 and (culprit := _sole_culprit(spec)):
        edit = f"give the {_title(culprit)} equal requests and limits of CPU and memory"
    else:
        return
    yield Reason(Code.NEAR_MISS, f"to have it pinned, {edit}")


def _sole_culprit(spec: PodSpec) -> ContainerSpec | None:
    if spec.pod_level or spec.qos is not QoS.BURSTABLE:
        return None
    loose = (c for c in spec.containers if not (c.fixed_cpu and 0 < c.requested_memory == c.resources.memory))
    culprits = list(islice(loose, 2))
    return culprits[0] if len(culprits) == 1 else None


def _title(container: ContainerSpec) -> str:
    return f"{'init ' if container.init else ''}container {quote(container.name)}"
