"""kube-scheduler's check of a node's totals: its allocatable resources, less its pods' requests."""

from collections import Counter
from collections.abc import Iterator, Mapping

from nri_plugin.formats.kinds import Object
from nri_plugin.manifests.quantity import parse_thousandths, whole
from nri_plugin.model.pod_spec import HUGEPAGES
from nri_plugin.support.text import describe_size
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

_MAX_PODS = 110  # kubelet's default


class NodeTotals:
    """One node's unrequested resources, named as by `requests_of`.

    They are its Node's `allocatable`, or else all that its machine has besides the `reserved` CPUs.
    """

    def __init__(
        self, machine: Machine | None, allocatable: Object | None = None, reserved: CpuSet = EMPTY
    ) -> None:
        self._left = Counter(pods=_MAX_PODS)
        self._has_node = bool(allocatable)
        self._reserved = len(reserved & machine.online) if machine else 0
        self._page_bytes = 0
        self._knows_memory = False
        if machine:
            self._left["cpu"] = 1000 * (len(machine.online) - self._reserved)
            self._knows_memory = {each.memory_bytes is None for each in machine.nodes} == {False}
            for node in machine.nodes:
                pages = {f"{HUGEPAGES}{size}": size * count for size, count in node.hugepages.items()}
                self._left.update(pages, memory=(node.memory_bytes or 0) - sum(pages.values()))
                self._page_bytes += sum(pages.values())
        for name, text in (allocatable or {}).items():
            if name.startswith(HUGEPAGES):
                name = f"{HUGEPAGES}{whole(parse_thousandths(name.removeprefix(HUGEPAGES)))}"
            amount = parse_thousandths(str(text))
            self._left[name] = amount if name == "cpu" else whole(amount)

    def take(self, requests: Mapping[str, int]) -> None:
        self._left.subtract(requests)

    def times(self, requests: Mapping[str, int]) -> int:
        """Return how many such pods fit."""
        return max(0, min(self._left[name] // requests[name] for name in self._known(requests)))

    def deficit(self, requests: Mapping[str, int]) -> Counter[str]:
        """Return how much is missing of each resource that is short."""
        return Counter({name: requests[name] - self._left[name] for name in self._short(requests)})

    def lack(self, requests: Mapping[str, int]) -> str:
        """Name the first resource that is short, as kube-scheduler would. Empty if the pod fits."""
        for name in self._short(requests):
            return f"insufficient {f'{_page_size(name)} huge pages' if name.startswith(HUGEPAGES) else name}"
        return ""

    def describe_lacks(self, requests: Mapping[str, int]) -> Iterator[str]:
        """Yield the figures of each resource that an empty machine has too little of."""
        for name in sorted(self._short(requests), key=lambda name: name.startswith(HUGEPAGES)):
            asked, left = requests[name], self._left[name]
            if name == "cpu":
                besides = f" besides the {self._reserved} that kubelet reserves" if self._reserved else ""
                yield f"{asked / 1000:.10g} CPUs, and the machine has {left // 1000}{besides}"
            elif name == "memory":
                besides = " besides its huge pages" if self._page_bytes else ""
                yield f"{describe_size(asked)} of memory, and the machine has {describe_size(left)}{besides}"
            else:
                has = describe_size(left) if left else "none (a file for --machine can give it `hugepages`)"
                yield f"{describe_size(asked)} in {_page_size(name)} pages, and the machine has {has}"

    def _short(self, requests: Mapping[str, int]) -> list[str]:
        return [name for name in self._known(requests) if requests[name] > self._left[name]]

    def _known(self, requests: Mapping[str, int]) -> list[str]:
        """Only a Node counts devices, and a machine may not show its memory."""
        return [
            name
            for name in requests
            if self._has_node or name in ("cpu", "pods") or (self._knows_memory and "/" not in name)
        ]


def _page_size(resource: str) -> str:
    return describe_size(int(resource.removeprefix(HUGEPAGES)))
