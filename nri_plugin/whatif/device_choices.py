"""Judges a pod with devices by every choice of them that kubelet might make."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.model.devices import NO_NODE, is_dra_driver
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.whatif.device_manager import Choices
from nri_plugin.whatif.simulator import PodResult, Simulator
from nri_plugin.whatif.topology_manager import TopologyPolicy
from nri_plugin.whatif.verdict import FELL_BACK, Candidate, Verdict, judge

MAX_VARIANTS = 4

UNSETTLED = Verdict(0, "it depends on which devices kubelet gives to the pods before it there", "unsettled")
_RISKY = Verdict(FELL_BACK, risky=True)


class Trial(NamedTuple):
    """A pod's verdict on one node. The rest is empty if the node could not be asked."""

    verdict: Verdict
    fit: PodResult | None = None
    after: Simulator | None = None  # the node with the pod, if there is but one way that it can be
    doubt: str = ""  # what may go wrong by a choice of kubelet's that cannot be known


class Variants(NamedTuple):
    """A node as it would be if kubelet gave the pods on their way other devices than its model assumes."""

    nodes: tuple[Simulator, ...] = ()
    incomplete: bool = False  # there may be others than these

    def joined_by(self, pod: PodManifest, runtime_handler: str, assumed: Simulator) -> "Variants":
        """Start the pod on each, with one more for each other choice. It has yet to start on `assumed`."""
        if not (self.nodes or assumed.serves_devices(pod)):
            return self
        ways = [(node, each) for node in (assumed, *self.nodes) for each in node.choices(pod).allocations]
        ways = [(node, each) for node, each in ways[1:] if not each.rejection]
        nodes = tuple(node.copy() for node, _ in ways[:MAX_VARIANTS])
        for node, (_, allocation) in zip(nodes, ways, strict=False):
            node.arrive(pod, runtime_handler, allocation)
        return Variants(nodes, self.incomplete or len(ways) > MAX_VARIANTS)

    def unlike(self, assumed: Simulator) -> "Variants":
        """Return those that differ from `assumed` in who has which devices."""
        holders = assumed.engine.view.inventory.holders
        return self._replace(nodes=tuple(e for e in self.nodes if e.engine.view.inventory.holders != holders))


NO_VARIANTS = Variants()


def depends_on_others(node: Simulator, candidate: Candidate) -> bool:
    """Return whether the pod's starting depends on which devices others have, and not just on how many."""
    strict = node.device_manager and node.device_manager.policy.is_strict
    return bool(candidate.devices and (candidate.has_requirement or strict))


def try_every_choice(node: Simulator, candidate: Candidate) -> Trial:
    """Refuse the pod if no choice would do, and otherwise score it by the worst. `node` is not changed."""
    choices, trials = node.choices(candidate.manifest), []
    for allocation in choices.allocations:
        after = node.copy()
        fit = after.arrive(candidate.manifest, candidate.runtime_handler, allocation)
        trials.append(Trial(judge(fit, candidate), fit, after))
    if not (passed := [each for each in trials if not each.verdict.refusal]):
        return trials[0]
    trial, worst = passed[0], min(each.verdict for each in passed)
    if len(trials) > 1:
        trial = Trial(worst, _common_to(passed))
    if risk := _unlocated(node, candidate, choices):
        return trial._replace(verdict=_RISKY, doubt=risk)
    if refusal := next(filter(None, (each.verdict.refusal for each in trials)), ""):
        return trial._replace(
            verdict=_RISKY, doubt=_unknown(node, f"with some it would not start: {refusal}")
        )
    if candidate.has_requirement and not choices.complete:
        return trial._replace(verdict=_RISKY, doubt=_unknown(node, "there are too many ways to try them all"))
    if len({each.fit.remote for each in passed if each.fit}) > 1:
        hopeful = worst._replace(score=worst.score + 1)
        return trial._replace(verdict=hopeful, doubt=_unknown(node, "with some its CPUs would be remote"))
    return trial


def reconcile(trials: Sequence[Trial]) -> Trial:
    """Join a pod's trials on each of the states that the pods on their way may leave a node in."""
    if len(trials) == 1 or all(each.verdict.refusal for each in trials):
        return trials[0]
    if any(each.verdict.refusal for each in trials):
        return Trial(UNSETTLED)
    return min(trials, key=lambda each: (not each.verdict.risky, each.verdict.score))._replace(after=None)


def _common_to(trials: Sequence[Trial]) -> PodResult:
    """Return the first result, without its devices' nodes unless all have the same."""
    first, *others = filter(None, (each.fit for each in trials))
    return first if all(each.devices == first.devices for each in others) else replace(first, devices={})


def _unlocated(node: Simulator, candidate: Candidate, choices: Choices) -> str:
    """`align` is refused for a device of unknown node, unless the container's device files tell it."""
    view = node.engine.view
    held = {name for each in choices.allocations for name, nodes in each.held.items() if NO_NODE in nodes}
    names = {name for name in held if name in view.inventory.unlocated or is_dra_driver(name)}
    if names and len(view.domains.numa) > 1 and any(each.align for each in candidate.requests(view.config)):
        return f"no NUMA node is given for its {min(names)} devices, so it may be refused for its align"
    return ""


def _unknown(node: Simulator, risk: str) -> str:
    why = {
        "": "the node cannot see its topologyManagerPolicy",
        TopologyPolicy.NONE: "its topologyManagerPolicy is none",
    }.get(node.engine.view.kubelet.topology_policy, "it may take them from several NUMA nodes")
    return f"kubelet's choice of devices cannot be known, as {why}, and {risk}"
