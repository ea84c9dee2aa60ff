"""A stand-in for kubelet's device and topology managers.

It shares no code with the extender's model, which counts devices and takes short cuts. This hands them out
one by one, merges every combination of hints, and picks at random where kubelet's pick is arbitrary. But both
come from one reading of kubelet's source, and only tests/e2e/test_kubelet_devices.py checks that reading.
"""

from collections import Counter
from functools import reduce
from itertools import product
from operator import and_


class DeviceKubelet:
    """`stock` has, for each resource, each device's NUMA node or None. A device is its index there."""

    def __init__(self, stock, numa_nodes, policy, chance, scope="container"):
        self.stock, self.policy, self.scope = stock, policy, scope
        self.pods = {}  # by UID: its Pod, and its devices by container and resource
        self.on_change = lambda: None
        self._everywhere, self._chance = (1 << numa_nodes) - 1, chance

    def admit(self, uid, pod):
        """Returns whether the Pod is admitted."""
        spec, given = pod["spec"], {}
        inits = spec.get("initContainers", [])
        containers = [(e, e in inits and not e.get("restartPolicy")) for e in (*inits, *spec["containers"])]
        free = {resource: self.free(resource) for resource in self.stock}
        reusable = {resource: set() for resource in self.stock}
        pod_mask = self._merge(self._peak(containers), free, reusable) if self.scope == "pod" else None
        for container, finishes in containers:
            asked = self._asked(container)
            mask = pod_mask if self.scope == "pod" else self._merge(asked, free, reusable)
            if mask is None:
                return False
            for resource, count in asked.items():
                aligned = self._within(resource, free[resource], mask)
                unaligned = (
                    self._within(resource, free[resource], self._everywhere) - aligned if mask else set()
                )
                groups = reusable[resource], aligned, unaligned, free[resource] - aligned - unaligned
                order = [each for group in groups for each in self._chance.sample(sorted(group), len(group))]
                if len(picked := set(order[:count])) < count:
                    return False
                given.setdefault(container["name"], {})[resource] = picked
                free[resource] -= picked
                reusable[resource] = reusable[resource] | picked if finishes else reusable[resource] - picked
        self.pods = self.pods | {uid: (pod, given)}  # anew, as another thread may be listing them
        if given:
            self.on_change()
        return True

    def release(self, uid):
        self.pods = {key: value for key, value in self.pods.items() if key != uid}

    def free(self, resource):
        return set(range(len(self.stock[resource]))).difference(
            *(self.held(uid, resource) for uid in self.pods)
        )

    def held(self, uid, resource):
        return set().union(*(each.get(resource, ()) for each in self.pods[uid][1].values()))

    def nodes_of(self, uid):
        return {self.stock[name][device] for name in self.stock for device in self.held(uid, name)} - {None}

    def _asked(self, container):
        limits = container.get("resources", {}).get("limits", {})
        return Counter({name: int(count) for name, count in limits.items() if name in self.stock})

    def _peak(self, containers):
        peak, lasting = Counter(), Counter()
        for container, finishes in containers:
            peak |= lasting + self._asked(container)
            lasting += Counter() if finishes else self._asked(container)
        return peak

    def _within(self, resource, devices, mask):
        nodes = self.stock[resource]
        return {each for each in devices if nodes[each] is not None and mask >> nodes[each] & 1}

    def _hints(self, resource, count, free, reusable):
        """Returns masks of nodes, or None for any, each with whether it is preferred."""
        everything = range(len(self.stock[resource]))
        if not self._within(resource, everything, self._everywhere):
            return [(None, True)]
        masks = range(1, self._everywhere + 1)
        roomy = [mask for mask in masks if len(self._within(resource, everything, mask)) >= count]
        least = min(map(int.bit_count, [*roomy, self._everywhere]))
        hints = [
            (mask, mask.bit_count() == least)
            for mask in masks
            if self._within(resource, reusable, mask) == self._within(resource, reusable, self._everywhere)
            and len(self._within(resource, free | reusable, mask)) >= count
        ]
        return hints or [(None, False)]

    def _merge(self, asked, free, reusable):
        """Returns the mask of the nodes to take devices from: 0 for any, and None to reject the pod."""
        if self.policy == "none" or not asked:
            return 0
        offers = [self._hints(name, count, free[name], reusable[name]) for name, count in asked.items()]
        if self.policy == "single-numa-node":
            offers = [
                [(m, good) for m, good in each if good and (m or 1).bit_count() == 1] for each in offers
            ]
        wanted = max(min((mask.bit_count() for mask, _ in each if mask), default=0) for each in offers)
        ranked = []
        for hints in product(*offers):
            masks = [mask for mask, _ in hints if mask]
            preferred = all(good for _, good in hints) and len(set(masks)) <= 1
            if merged := reduce(and_, masks, self._everywhere):
                size = merged.bit_count()
                ranked.append(
                    (not preferred, size > wanted, size if preferred else abs(size - wanted), merged)
                )
        unpreferred, *_, mask = min(ranked, default=(True, self._everywhere))
        return None if unpreferred and self.policy != "best-effort" else mask
