"""`plan`: starts manifests' pods on an empty node, as kubelet and a runtime would."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace as replace_field

from msgspec.structs import replace

from nri_plugin.engine.environment import Probes
from nri_plugin.formats.status import ContainerView, Snapshot
from nri_plugin.manifests.files import Manifests
from nri_plugin.model.config import Config
from nri_plugin.model.devices import DeviceCounts, DeviceInventory
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import NO_DEVICES, DeviceReport
from nri_plugin.model.pod_spec import PodManifest, requests_of
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.device_manager import DeviceManager, gpus_of
from nri_plugin.whatif.simulator import PodResult, Simulator
from nri_plugin.whatif.topology_manager import TopologyPolicy
from nri_plugin.whatif.totals import NodeTotals

_FINISHES = "an init container: it finishes, and frees its CPUs, before the next container starts"


def plan_node(
    manifests: Manifests,
    machine: Machine,
    config: Config,
    kubelet: KubeletSettings,
    devices: Mapping[str, CpuSet],
    stock: DeviceCounts,
) -> tuple[Snapshot, bool]:
    """Return the node once every pod has started, and whether there were pods and all of them fit.

    `devices` gives the NUMA nodes of extended resources that never run out, and `stock` those that do. The
    machine's own GPUs are added to the stock.
    """
    stock = {name: each for name, each in gpus_of(machine).items() if name not in devices} | dict(stock)
    given: dict[tuple[str, str], DeviceReport] = {}  # by pod UID and container name
    model = Simulator(
        machine,
        config,
        kubelet,
        probes=Probes(
            namespace_labels=manifests.namespace_labels,
            devices=lambda pod, container: given.get((pod.uid, container.name), NO_DEVICES),
        ),
    )
    totals = NodeTotals(machine, reserved=kubelet.reserved_cpus)
    policy = TopologyPolicy.named(kubelet.topology_policy, TopologyPolicy.BEST_EFFORT)  # as we advise
    manager = replace_field(DeviceManager.of(stock, machine, kubelet), policy=policy)
    model.set_devices(DeviceInventory(stock, stock), manager)
    views: list[ContainerView] = []
    together: Counter[str] = Counter()
    for number, pod in enumerate(manifests.pods):
        if lacks := list(totals.describe_lacks(requests_of(pod.spec))):
            views += refused_views(
                pod, tuple(f"its pod can never be scheduled here: it requests {each}" for each in lacks)
            )
            continue
        fixed = {
            e.name: CpuSet.union(devices.get(name, EMPTY) for name in e.devices) for e in pod.spec.containers
        }
        fixed[""] = CpuSet.union(fixed.values())
        given |= {(str(number), name): DeviceReport(Counter(nodes)) for name, nodes in fixed.items()}
        fit = model.start(replace_field(pod, uid=str(number)), manifests.runtime_handler(pod))
        if not fit.rejected:
            together += requests_of(pod.spec)
        views += views_of(fit)

    # Later pods may have changed what the earlier ones run on.
    now = {view.id: view for view in map(ContainerView.of, model.engine.view.decisions())}
    running = (view if view.class_ is Class.REFUSED else now.get(view.id, view) for view in views)
    node = model.engine.view.snapshot(running)
    del together["pods"]  # kubelet's limit on those is not known
    too_much = [
        f"kube-scheduler would leave some of these pods Pending: together they request {each}"
        for each in totals.describe_lacks(together)
    ]
    fits = bool(views) and not too_much and all(view.class_ is not Class.REFUSED for view in views)
    caveats = *_missing_namespaces(manifests, config), *_caveats(manifests, {*devices, *stock})
    return replace(node, warnings=(*node.warnings, *too_much, *caveats)), fits


def _missing_namespaces(manifests: Manifests, config: Config) -> Iterator[str]:
    """Name the profiles that were passed over only for want of a Namespace object."""
    passed_over = {
        (pod.namespace, profile.name)
        for pod in manifests.pods
        if pod.namespace not in manifests.namespaces
        for profile in config.profile_index.match(pod.namespace, pod.labels, None).undecided
        if profile.namespace_labels.keys() - manifests.namespace_labels(pod.namespace).keys()
    }
    for namespace, name in sorted(passed_over):
        yield (
            f"the profile {quote(name)} is left out: it selects by the labels of the Namespace "
            f"{quote(namespace)}, which is not in the input"
        )


def _caveats(manifests: Manifests, devices: set[str]) -> Iterator[str]:
    specs = [spec for pod in manifests.pods for spec in pod.spec.containers]
    for name in sorted({name for spec in specs for name in spec.devices} - devices):
        yield f"only a real node knows where its {name} devices are: say so with --device {name}=NODE"
    if not manifests.pods:
        yield "the input starts no pod"
    if any(spec.claims for spec in specs):
        yield "only a real node knows where the devices of a ResourceClaim are, so they are left out"
    yield from manifests.describe_skipped()


def views_of(fit: PodResult) -> list[ContainerView]:
    return [
        replace(view, finished=True, reasons=(*view.reasons, _FINISHES))
        if view.container in fit.finished
        else view
        for view in map(ContainerView.of, fit.decisions)
    ]


def refused_views(pod: PodManifest, reasons: tuple[str, ...]) -> list[ContainerView]:
    names = (spec.name for spec in pod.spec.containers)
    return [
        ContainerView(pod.namespace, pod.name, name, Class.REFUSED, reasons=reasons, warnings=reasons)
        for name in names
    ]
