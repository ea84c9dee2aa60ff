"""Which annotation keys concern us: our own, and other tools' that we do or do not honour."""

import re
from collections.abc import Mapping
from functools import lru_cache

OURS = ".topology.nri.io"
NRI_PLUGINS = ".resource-policy.nri.io"
KATALYST = "katalyst.kubewharf.io/microtopology_"

# Other tools' spellings of our keys.
PEERS = {
    "cpus": tuple(
        key + NRI_PLUGINS
        for key in ("cpu.preserve", "prefer-reserved-cpus", "prefer-shared-cpus", "prefer-isolated-cpus")
    ),
    "smt": ("hide-hyperthreads" + NRI_PLUGINS,),
    "memory": ("memory.preserve" + NRI_PLUGINS,),
    "affinity": (KATALYST + "affinity",),
    "anti-affinity": (KATALYST + "antiaffinity",),
    "quiet": ("irq-load-balancing.crio.io", "cpu-load-balancing.crio.io", "cpu-c-states.crio.io"),
}

_CHART_CHECKSUM = "topology.nri.io/config"  # on the scheduler pods of the 0.1 chart
_KUBELETS = "kubernetes.io/config."
_CRIOS = (".crio.io", ".workload.openshift.io")

_PLACEMENT = re.compile(
    r"katalyst\.kubewharf\.io/(memory_enhancement|cpu_enhancement|microtopology_.*)"
    r"|([^/]*\.)?(resource-policy\.nri\.io|cri-resource-manager\.intel\.com)(/.*)?"
    r"|scheduling\.koordinator\.sh/(resource-spec|numa-topology-spec)"
    r"|volcano\.sh/numa-topology-policy"
    r"|cpuset-scheduler"
)
_HONOURED = re.compile(
    r"katalyst\.kubewharf\.io/microtopology_(anti)?affinity"
    r"|(prefer-(shared|reserved|isolated)-cpus|hide-hyperthreads|(cpu|memory)\.preserve)"
    r"\.resource-policy\.nri\.io(/pod|/container\..*)?"
)


def is_unhonoured(key: str) -> bool:
    """Return whether a key, in lower case, is another tool's that we do not honour."""
    return bool(_PLACEMENT.fullmatch(key)) and not _HONOURED.fullmatch(key)


def concerning_us(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the few of a pod's annotations that are worth keeping in memory."""
    return {key: annotations[key] for key in annotations if is_steering_key(key) or key.startswith(_KUBELETS)}


@lru_cache(maxsize=512)  # most keys recur in every pod
def is_steering_key(key: str) -> bool:
    key = key.strip().lower()
    ours = f".{key.partition('/')[0]}".endswith((OURS, NRI_PLUGINS, *_CRIOS)) or key.startswith(KATALYST)
    return (ours and key != _CHART_CHECKSUM) or is_unhonoured(key)
