"""How much each container counts for: by its pod's spec, or else by its cgroup values and its pod's totals.

The runtime alone can mislead. Under pod-level `resources`, kubelet gives a container that asks for nothing
the whole pod's limit, and that looks like a request of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.model.pod import CAPPED_MILLICPU, Pod, QoS, Resources
from nri_plugin.model.pod_spec import ContainerSpec, PodSpec
from nri_plugin.model.reasons import Code, Reason

_NO_SPEC = "its pod's spec cannot be seen"
_OWN_REQUEST = "it has no CPU request of its own"
_OWN_LIMIT = "its CPU limit is not its request"
_AT_THE_CAP = Reason(
    Code.UNKNOWN,
    f"it counts as {CAPPED_MILLICPU // 1000} CPUs and may ask for more: its CPU shares stop there, it has no "
    f"quota, and {_NO_SPEC}",
)
_MEMORY_UNSEEN = Reason(Code.DETAIL, f"no memory is held back for it, as {_NO_SPEC} to tell its request")


class CountedSize(NamedTuple):
    """What a container counts for."""

    resources: Resources
    obstacle: str = ""  # why it cannot be pinned, if its resources alone do not show that
    notes: tuple[Reason, ...] = ()
    ephemeral: bool = False  # a debug container: nobody counted it, and its pod's annotations are not for it
    capped: bool = False

    def counts_like(self, other: "CountedSize") -> bool:
        """Return whether two sizes count the same. Quotas are left out, as we lift them."""
        mine, theirs = self.resources, other.resources
        same = (mine.millicpu, mine.counted_memory) == (theirs.millicpu, theirs.counted_memory)
        return same and (self.obstacle, self.notes) == (other.obstacle, other.notes)


def by_spec(name: str, seen: Resources, spec: PodSpec) -> CountedSize:
    """Size a container by its pod's spec.

    During a resize the runtime's figures, `seen`, are nearer the truth.
    """
    own = spec.container(name)
    if own is None:
        return _ephemeral(seen)
    lasting = [each for each in spec.containers if not each.finishes]
    if not spec.pod_level and spec.qos is QoS.GUARANTEED:
        return CountedSize(_past_the_cap(seen, own.requested_millicpu))
    if spec.qos is QoS.GUARANTEED and lasting == [own] and own.requested_millicpu in (0, spec.total.millicpu):
        return CountedSize(_past_the_cap(seen, spec.total.millicpu))  # the pod's only container is the pod

    millicpu = _past_the_cap(seen, own.requested_millicpu).millicpu if own.requested_millicpu else 0
    memory = min(own.requested_memory, seen.memory or own.requested_memory)
    obstacle = ""
    if spec.pod_level:
        more_millicpu, more_memory = _share_of_the_rest(own, lasting, spec)
        millicpu, memory = millicpu + more_millicpu, memory + more_memory
        if spec.qos is QoS.GUARANTEED and not own.fixed_cpu:
            obstacle = _OWN_LIMIT if own.requested_millicpu else _OWN_REQUEST
    return CountedSize(replace(seen, millicpu=millicpu, memory_request=memory), obstacle)


def inferred(pod: Pod, seen: Resources, total: int, others: Sequence[Resources]) -> CountedSize:
    """Size a container from its pod's `total` millicpu (0 if unknown) and its other containers."""
    guaranteed = pod.qos is QoS.GUARANTEED
    # A pod is never smaller than one of its containers, so such a total dates from before a resize.
    total = max(total, seen.millicpu) if guaranteed and total else total
    left = max(0, total - sum([each.millicpu for each in others])) if others else total
    if total and total != CAPPED_MILLICPU and seen.millicpu > left:
        return _capped(pod, seen, total, left, others)
    if not guaranteed:
        if seen.memory and pod.annotations:
            return CountedSize(replace(seen, memory_request=0), notes=(_MEMORY_UNSEEN,))
        return CountedSize(seen)
    if seen.millicpu == CAPPED_MILLICPU and not seen.quota:
        return CountedSize(seen, notes=(_AT_THE_CAP,))
    return CountedSize(seen, _OWN_LIMIT if has_room_to_burst(seen) else "")


def maybe_pod_level(pod: Pod, size: CountedSize, total: int) -> CountedSize:
    """Correct the size of an unpinned container beside others: its pod's whole size cannot be its own."""
    if pod.qos is QoS.GUARANTEED and size.resources.millicpu >= total > 0 and not size.obstacle:
        text = f"its cgroup has its whole pod's size, as happens with pod-level resources, and {_NO_SPEC}"
        return CountedSize(size.resources, "its own request is unknown", (Reason(Code.UNKNOWN, text),))
    return size


def looks_ephemeral(pod: Pod, seen: Resources) -> CountedSize | None:
    """Return a debug container's size, if it is one. No other has no limit at all in a Guaranteed pod."""
    unlimited = not (seen.millicpu or seen.memory or seen.quota > 0)
    return _ephemeral(seen) if unlimited and pod.qos is QoS.GUARANTEED else None


def has_room_to_burst(seen: Resources) -> bool:
    """Return whether it requests whole CPUs and its limit is higher."""
    whole = seen.millicpu and not seen.millicpu % 1000
    return bool(whole) and seen.limit_millicpu > seen.millicpu


def _ephemeral(seen: Resources) -> CountedSize:
    return CountedSize(replace(seen, millicpu=0, memory_request=0), "it is a debug container", ephemeral=True)


def _past_the_cap(seen: Resources, requested: int) -> Resources:
    return replace(seen, millicpu=requested) if seen.millicpu == CAPPED_MILLICPU < requested else seen


def _share_of_the_rest(
    own: ContainerSpec, lasting: Sequence[ContainerSpec], spec: PodSpec
) -> tuple[int, int]:
    """Return its even share of what the pod requests beyond its containers' own requests."""
    millicpu = memory = 0
    if not own.finishes and not own.fixed_cpu:
        rest = spec.total.millicpu - sum(each.requested_millicpu for each in lasting)
        millicpu = max(0, rest) // sum(not each.fixed_cpu for each in lasting)
    if not own.finishes and not own.requested_memory:
        rest = spec.requested_memory - sum(each.requested_memory for each in lasting)
        memory = max(0, rest) // sum(not each.requested_memory for each in lasting)
    return millicpu, memory


def _capped(pod: Pod, seen: Resources, total: int, left: int, others: Sequence[Resources]) -> CountedSize:
    memory = (
        pod.total.memory - sum(each.counted_memory for each in others) if pod.qos is QoS.GUARANTEED else 0
    )
    text = (
        f"it counts for {left}m, which is what is left of its pod's {total}m, though its cgroup says "
        f"{seen.millicpu}m: that happens with pod-level resources, and {_NO_SPEC}"
    )
    resources = replace(seen, millicpu=left, memory_request=max(0, min(memory, seen.memory)))
    obstacle = "its pod's CPUs do not cover it" if pod.qos is QoS.GUARANTEED else ""
    return CountedSize(resources, obstacle, (Reason(Code.UNKNOWN, text),), capped=True)
