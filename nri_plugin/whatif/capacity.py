"""Whether a pod is too large for a machine even when it is empty, which the scheduler would see first."""

from collections import Counter
from collections.abc import Iterator

from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.support.text import describe_size
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.device_manager import NotAdmitted


class Capacity:
    """The most that a node on this machine could offer to pods."""

    def __init__(self, machine: Machine, kubelet: KubeletSettings) -> None:
        self._reserved = len(kubelet.reserved_cpus & machine.online)
        self._cpus = len(machine.online) - self._reserved
        self._pages = Counter[int]()  # page size -> bytes
        for node in machine.nodes:
            self._pages.update({size: size * pages for size, pages in node.hugepages.items()})
        sizes = [node.memory_bytes for node in machine.nodes]
        self._sees_memory = bool(sizes) and None not in sizes
        self._memory = sum(filter(None, sizes)) - self._pages.total()

    def check(self, pod: PodSpec) -> None:
        """Raises NotAdmitted."""
        if lacks := list(self._lacks(pod)):
            raise NotAdmitted(*(f"its pod can never be scheduled here: it requests {lack}" for lack in lacks))

    def _lacks(self, pod: PodSpec) -> Iterator[str]:
        if (millicpu := pod.total.millicpu + pod.overhead.millicpu) > self._cpus * 1000:
            besides = f" besides the {self._reserved} that kubelet reserves" * bool(self._reserved)
            yield f"{millicpu / 1000:.10g} CPUs, and the machine has {self._cpus}{besides}"
        if not self._sees_memory:
            return
        if (memory := pod.requested_memory + pod.overhead.memory) > self._memory:
            besides = " besides its huge pages" * bool(self._pages.total())
            has = describe_size(self._memory) + besides
            yield f"{describe_size(memory)} of memory, and the machine has {has}"
        for size, amount in pod.requested_hugepages.items():
            if amount > (there := self._pages[size]):
                has = describe_size(there) if there else "none (a file for --machine can give it `hugepages`)"
                yield f"{describe_size(amount)} in {describe_size(size)} pages, and the machine has {has}"
