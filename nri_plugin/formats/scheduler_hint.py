"""The scheduler's plan for a pod, which travels as an annotation. Anyone can write one, so it is a hint."""

from collections.abc import Mapping

import msgspec

from nri_plugin.topology.cpuset import EMPTY, CpuSet

HINT_KEY = "topology.nri.io/plan"
RETRY_KEY = "topology.nri.io/retry"  # the extender changes it to have a Pending pod tried again

_MAX_BYTES = 16 << 10
_decoder = msgspec.json.Decoder(dict[str, str])


def write_hint(places: Mapping[str, CpuSet]) -> str:
    """Encode each container's CPUs, or the domain that it is confined to, by its name."""
    return msgspec.json.encode({name: str(cpus) for name, cpus in places.items()}).decode()


def read_hint(text: str) -> dict[str, str]:
    """Return cpulists by container name; none if the text is no hint."""
    try:
        return _decoder.decode(text) if 0 < len(text) <= _MAX_BYTES else {}
    except ValueError:
        return {}


def hinted_cpus(plan: Mapping[str, str], container: str) -> CpuSet:
    try:
        return CpuSet.parse(plan[container]) if container in plan else EMPTY
    except ValueError:
        return EMPTY
