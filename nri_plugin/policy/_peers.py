"""Other tools' placement annotations that we do not honour. A pod that has one is told so."""

import re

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
    """`key` is in lower case."""
    return bool(_PLACEMENT.fullmatch(key)) and not _HONOURED.fullmatch(key)
